#include "torch_ops/optimizer/exchange/bucket.h"

#include <ATen/ScalarOps.h>
#include <ATen/ops/mul.h>
#include <ATen/ops/zeros.h>
#include <c10/util/ScopeExit.h>

#include "support/text.h"
#include "torch_ops/ops/core/launch.h"
#include "torch_ops/optimizer/exchange/gradient_values.h"
#include "torch_ops/optimizer/exchange/share_op.h"

namespace halay::detail {
namespace {

// A GPU copies this much at once, from and to addresses that are multiples of it.
constexpr std::int64_t kSlotAlignment = 16;

// A bucket no longer waits for a gradient that this rank has not had for so many steps.
constexpr int kMaxMissed = 2;

bool is_awaited(const Bucket::Slot& slot) {
  return slot.missed < kMaxMissed;
}

// A float16 would lose its small values. The runtime adds that type in float32.
bool can_divide_first(at::ScalarType type) {
  return type == at::kFloat || type == at::kDouble || type == at::kBFloat16;
}

}  // namespace

// What the timeline lists. An op that is left behind may outlive the bucket.
struct Bucket::Contents {
  std::vector<std::string> names;
  std::vector<at::DimVector> shapes;
};

Bucket::Bucket(const OptimizerContext& context, const Layout& layout, std::size_t number,
               std::span<const Parameter> parameters, at::ScalarType wire_type,
               const GradientShares& targets)
    : context_(context),
      device_(parameters[layout.buckets[number].front()].value().device()),
      wire_type_(wire_type),
      call_(targets.empty() ? Collective::Allreduce : Collective::ReducescatterBlocks,
            context.reduction({})) {
  const std::vector<std::size_t>& positions = layout.buckets[number];
  const auto unit = kSlotAlignment / static_cast<std::int64_t>(c10::elementSize(wire_type));
  auto contents = std::make_shared<Contents>();
  std::int64_t count = 0;
  for (const std::size_t position : positions) {
    const Parameter& parameter = parameters[position];
    const std::int64_t offset = (count + unit - 1) / unit * unit;
    count = offset + parameter.value().numel();
    slots_.push_back({position, parameter.watcher, layout.strides_of(position, parameter.value()),
                      offset, targets.empty() ? nullptr : targets[position]});
    slots_.back().missed = parameter.own.arrival != 0 ? 0 : kMaxMissed;
    contents->names.push_back(parameter.op_name);
    contents->shapes.emplace_back(parameter.value().sizes());
  }
  contents_ = std::move(contents);

  const std::string& first = parameters[positions.front()].name;
  call_.name =
      context.op_name(positions.size() == 1 ? concat("grad.", first)
                                            : concat("grad.", first, '+', positions.size() - 1));
  if (scatters()) return;
  for (std::size_t i = 0; i < slots_.size(); ++i) {
    call_.parts.push_back({contents_->names[i], contents_->shapes[i], nullptr, nullptr});
  }
  Signature& signature = call_.signature;
  signature.dtype = *data_type_of(wire_type);
  signature.shape = {count};
  set_device(device_, call_);
  // On CPUs the division costs nothing inside the sum. On a GPU it would be a pass of its own.
  signature.unfused = is_on_gpu();
  if (is_on_gpu() && signature.op == Average && signature.prescale == 1 &&
      can_divide_first(wire_type)) {
    signature.op = Sum;
    scale_ = at::native::wrapped_scalar_tensor(1.0 / context.ranks);
  }
}

void Bucket::allocate() {
  if (buffer_.defined() || scatters()) return;
  buffer_ = at::zeros(call_.signature.shape, at::device(device_).dtype(wire_type_));
  for (std::size_t i = 0; i < slots_.size(); ++i) {
    slots_[i].view = buffer_.as_strided(contents_->shapes[i], slots_[i].strides, slots_[i].offset);
  }
}

void Bucket::release() {
  if (!buffer_.defined()) return;
  buffer_.reset();
  for (Slot& slot : slots_) slot.view.reset();
}

// Hooks and the optimizer may run on different streams, and all use the one buffer.
void Bucket::follow_last_stream() {
  if (!is_on_gpu()) return;
  const c10::Stream stream = current_torch_stream(device_);
  const std::optional<c10::Stream> last = std::exchange(last_stream_, stream);
  if (!last || *last == stream) return;
  wait_for_stream(*last);
  if (buffer_.defined()) use_on_current_stream(buffer_.storage());
}

void Bucket::offer(Slot& slot, const at::Tensor& gradient, std::uint64_t revision) {
  const bool is_new = !std::exchange(slot.arrived, true);
  if (is_sent() || !is_dense(gradient) || gradient.device() != device_ ||
      context_.wire_type(gradient.scalar_type()) != wire_type_ ||
      gradient.sizes() != at::IntArrayRef(contents_->shapes[&slot - slots_.data()])) {
    return;
  }
  fill(slot, gradient, revision);
  if (is_new && is_awaited(slot) && --awaited_ == 0) send(/*early=*/true);
}

void Bucket::fill(Slot& slot, const at::Tensor& gradient, std::uint64_t revision) {
  if (slot.revision == revision) return;
  allocate();
  follow_last_stream();
  if (scatters()) {
    slot.view = gradient_in_order(gradient, slot.target->division, wire_type_, device_);
  } else if (scale_.defined() && gradient.defined()) {
    at::mul_out(slot.view, is_dense(gradient) ? gradient : gradient.to_dense(), scale_);
  } else {
    copy_gradient(gradient, slot.view);
  }
  slot.revision = revision;
}

// A later pass may add to a gradient while the op reads it. The vote then calls its slot stale.
void Bucket::scatter(bool early) {
  ShareOp op(call_, context_.ranks, wire_type_, device_);
  for (std::size_t i = 0; i < slots_.size(); ++i) {
    GradientShare& target = *slots_[i].target;
    const at::Tensor values = std::exchange(slots_[i].view, {});
    op.add_gradient(contents_->names[i],
                    gradient_in_order(values, target.division, wire_type_, device_), target);
  }
  work_ = op.submit(context_.runtime, early);
}

void Bucket::send(bool early) {
  allocate();
  follow_last_stream();
  if (scatters()) {
    scatter(early);
    return;
  }
  for (const Slot& slot : slots_) {
    if (slot.revision == 0) slot.view.zero_();
  }
  call_.input = call_.output = buffer_.mutable_data_ptr();
  call_.stream = current_stream(device_);
  call_.speculative = early;
  // The call only borrows the owner, so that it keeps no memory once the op is over.
  const auto give_back = c10::make_scope_exit([this] { call_.owner.reset(); });
  call_.owner = std::make_shared<std::pair<c10::Storage, std::shared_ptr<const Contents>>>(
      buffer_.storage(), contents_);
  work_ = context_.runtime.submit(call_);
}

// If some rank has sent the bucket, the negotiation rejects the op as a mismatch.
void Bucket::cancel() {
  if (is_sent()) return;
  work_ = context_.runtime.submit(
      {.name = call_.name,
       .signature = {.collective = Collective::Barrier, .process_set = context_.set().id()},
       .speculative = true});
}

void Bucket::wait() {
  if (buffer_.defined()) follow_last_stream();
  work_->wait(current_stream(device_));
}

void Bucket::reset() {
  work_.reset();
  for (Slot& slot : slots_) {
    const bool arrived = std::exchange(slot.arrived, false);
    slot.missed = arrived ? 0 : std::min(slot.missed + 1, kMaxMissed);
    slot.revision = 0;
    if (scatters()) slot.view.reset();
  }
  if (std::ranges::none_of(slots_, is_awaited)) {
    for (Slot& slot : slots_) slot.missed = 0;
  }
  awaited_ = std::ranges::count_if(slots_, is_awaited);
}

}  // namespace halay::detail
