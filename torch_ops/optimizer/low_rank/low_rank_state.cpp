#include "torch_ops/optimizer/low_rank/low_rank_state.h"

#include <ATen/ops/from_blob.h>
#include <ATen/ops/scalar_tensor.h>
#include <c10/core/StreamGuard.h>

#include <charconv>
#include <sstream>
#include <unordered_set>

#include "support/text.h"
#include "torch_ops/ops/core/objects.h"
#include "torch_ops/ops/core/stream.h"

namespace halay::detail {
namespace {

constexpr std::uint64_t kIsWarm = 1, kHasChanged = 2, kHasLoaded = 4, kIsHidden = 8;
constexpr std::uint64_t kIsScaled = 16, kWasScaled = 32, kWasNotScaled = 64;

// A rank that saves asks for about this much at once.
constexpr std::size_t kFetchedBytes = std::size_t{256} << 20;

[[noreturn]] void refuse_entry(const std::string& key) {
  throw Error(ErrorCode::InvalidArgument,
              concat("the checkpoint of PowerSGD has a damaged or unknown entry ", quote(key)));
}

std::optional<std::size_t> position_after(std::string_view prefix, std::string_view key) {
  if (!key.starts_with(prefix)) return std::nullopt;
  std::size_t position = 0;
  const char* const end = std::to_address(key.end());
  const auto [stop, error] = std::from_chars(key.data() + prefix.size(), end, position);
  return error == std::errc() && stop == end ? std::optional(position) : std::nullopt;
}

struct Parsed {
  std::int64_t steps = 0;
  bool was_scaled = false;
  LowRankState::Memories memories;
};

Parsed parse(const LowRankState::Checkpoint& checkpoint) {
  Parsed parsed;
  for (const auto& [key, tensor] : checkpoint) {
    if (key == "step" && tensor.numel() == 1) {
      parsed.steps = tensor.item<std::int64_t>();
      continue;
    }
    if (key == "scaled" && tensor.numel() == 1) {
      parsed.was_scaled = tensor.item<bool>();
      continue;
    }
    const auto error = position_after("error.", key), factor = position_after("factor.", key);
    if (!(error || factor) || tensor.dim() != 2 || !tensor.is_floating_point()) refuse_entry(key);
    const at::Tensor copy = tensor.detach().to(at::kCPU).clone(at::MemoryFormat::Contiguous);
    if (!copy.isfinite().all().item<bool>()) refuse_entry(key);
    if (error) parsed.memories[*error].error = copy;
    if (factor) parsed.memories[*factor].factor = copy;
  }
  return parsed;
}

}  // namespace

void refuse_elastic_low_rank() {
  throw Error(
      ErrorCode::InvalidArgument,
      concat("elastic training cannot use power_sgd, since the gradients that a rank has "
             "held back would be lost with it.",
             kNewLine, "Compress to 16 bits instead, or restart the job from a checkpoint."));
}

c10::IValue to_ivalue(const LowRankState::Checkpoint& checkpoint) {
  c10::Dict<std::string, at::Tensor> entries;
  for (const auto& [key, tensor] : checkpoint) entries.insert(key, tensor);
  return entries;
}

LowRankState::Checkpoint to_checkpoint(const c10::IValue& value) {
  LowRankState::Checkpoint checkpoint;
  for (const auto& entry : value.toGenericDict()) {
    checkpoint[entry.key().toStringRef()] = entry.value().toTensor();
  }
  return checkpoint;
}

// The question has a position, and whether the asking rank is in a vote, as its signal handler may
// be. This rank may then be past that vote, and hold the lock until the other goes on.
std::string LowRankState::Shared::answer(std::string_view question) {
  std::size_t position = 0;
  bool is_voting = false;
  std::istringstream(std::string(question)) >> position >> is_voting;
  std::unique_lock lock(mutex, std::defer_lock);
  if (!is_voting) {
    lock.lock();
  } else if (!lock.try_lock_for(std::chrono::seconds(1))) {
    throw Error(ErrorCode::InvalidUsage, "another rank is in the middle of a step");
  }
  const auto found = memories.find(position);
  if (found == memories.end() || !found->second.error.defined()) return "";
  const c10::OptionalStreamGuard after_last_step(stream);
  const at::Tensor error = found->second.error.cpu();
  return {static_cast<const char*>(error.const_data_ptr()), error.nbytes()};
}

// A rank that has joined may lack the matrix, or have it in an earlier shape.
at::Tensor LowRankState::reduce_error(const std::string& question, const Memory& own) const {
  at::Tensor sum;
  const auto add = [&sum](const at::Tensor& error) {
    if (!sum.defined()) {
      sum = error.to(at::kCPU, error.scalar_type(), /*non_blocking=*/false, /*copy=*/true);
    } else if (sum.sizes() == error.sizes()) {
      sum.add_(error);
    }
  };
  if (own.error.defined()) add(own.error);
  const at::Tensor& like = own.error.defined() ? own.error : own.factor;
  const std::int64_t columns = own.error.defined() ? own.error.size(1) : own.factor.size(0);
  const std::size_t row_bytes = columns * like.itemsize();
  for (std::span<const int> left = peers_; !left.empty() && exposed_;) {
    const std::size_t fitting = sum.defined() ? kFetchedBytes / sum.nbytes() : 1;
    const std::size_t count = std::clamp<std::size_t>(fitting, 1, left.size());
    for (std::string& bytes : exposed_->fetch(left.first(count), question)) {
      if (bytes.empty() || bytes.size() % row_bytes != 0) continue;
      const auto rows = static_cast<std::int64_t>(bytes.size() / row_bytes);
      add(at::from_blob(bytes.data(), {rows, columns}, like.options().device(at::kCPU)));
    }
    left = left.subspan(count);
  }
  return sum.defined() ? sum.div_(divisor_) : sum;
}

LowRankState::Checkpoint LowRankState::checkpoint_of(const Memories& memories) const {
  Checkpoint checkpoint;
  if (steps_ == 0 && memories.empty()) return checkpoint;
  checkpoint["step"] = at::scalar_tensor(steps_, at::kLong);
  checkpoint["scaled"] = at::scalar_tensor(loss_scale_.was_used(), at::kBool);
  for (const auto& [position, memory] : memories) {
    if (memory.error.defined()) checkpoint[concat("error.", position)] = memory.error;
    if (memory.factor.defined()) checkpoint[concat("factor.", position)] = memory.factor;
  }
  return checkpoint;
}

LowRankState::Memories LowRankState::at_positions_of(
    std::span<const std::shared_ptr<GradientWatcher>> watchers, Memories memories) const {
  if (watchers_.empty()) return memories;
  std::unordered_map<const GradientWatcher*, std::size_t> positions;
  for (std::size_t i = 0; i < watchers.size(); ++i) positions[watchers[i].get()] = i;
  Memories moved;
  for (std::size_t i = 0; i < watchers_.size(); ++i) {
    const auto position = positions.find(watchers_[i].get());
    if (position != positions.end() && memories.contains(i)) moved[position->second] = memories[i];
  }
  return moved;
}

void LowRankState::follow(std::span<const Parameter> parameters) {
  std::vector<std::shared_ptr<GradientWatcher>> watchers;
  for (const Parameter& parameter : parameters) watchers.push_back(parameter.watcher);
  memories() = at_positions_of(watchers, memories());
  watchers_ = std::move(watchers);
}

LowRankState::Checkpoint LowRankState::save(std::span<const at::Tensor> parameters) const {
  std::vector<std::shared_ptr<GradientWatcher>> watchers;
  std::unordered_set<const void*> seen;  // Tied parameters count once.
  for (const at::Tensor& each : parameters) {
    if (seen.insert(each.unsafeGetTensorImpl()).second)
      watchers.push_back(GradientWatcher::existing(each));
  }
  std::unique_lock lock(mutex());
  if (loaded_) {
    Checkpoint checkpoint = checkpoint_of(*loaded_);
    for (auto& [key, tensor] : checkpoint) tensor = tensor.clone();
    return checkpoint;
  }
  Memories memories = shared_->memories;
  const int is_voting = is_voting_ ? 1 : 0;
  const double correction = loss_scale_.correction();
  lock.unlock();  // The other ranks may be saving too.
  for (auto& [position, memory] : memories) {
    if (memory.factor.defined()) memory.factor = memory.factor.cpu().clone();
  }
  try {
    for (auto& [position, memory] : memories) {
      memory.error = reduce_error(concat(position, ' ', is_voting), memory);
      if (memory.error.defined()) memory.error.mul_(correction);
    }
  } catch (const Error& error) {
    // Training gets over the loss, so the rest of the checkpoint is worth more than an exception.
    TORCH_WARN("halay: the checkpoint lacks the error memory of PowerSGD: ", error.reason());
    for (auto& [position, memory] : memories) memory.error.reset();
  }
  lock.lock();
  return checkpoint_of(at_positions_of(watchers, std::move(memories)));
}

void LowRankState::load(const Checkpoint& checkpoint) {
  auto [steps, was_scaled, memories] = parse(checkpoint);
  const std::scoped_lock lock(mutex());
  steps_ = std::clamp<std::int64_t>(steps, 0, warm_up_steps_);
  loss_scale_.note_use(was_scaled);
  loaded_ = std::move(memories);
  has_changed_ = true;
}

void LowRankState::broadcast(Runtime& runtime, int root, const BroadcastOptions& options) {
  c10::IValue own;
  if (runtime.place().rank == root) {
    const std::scoped_lock lock(mutex());
    Memories factors;
    for (const auto& [position, memory] : shared_->memories) {
      factors[position].factor = memory.factor;
    }
    own = c10::ivalue::Tuple::create({to_ivalue(checkpoint_of(loaded_.value_or(factors))),
                                      loaded_.has_value(), loads_, exposed_ && misses_peers()});
  }
  const c10::IValue received = synchronize(broadcast_pickled(runtime, own, root, options));
  const auto& parts = received.toTupleRef().elements();
  if (runtime.place().rank != root) {
    load(to_checkpoint(parts[0]));
    if (!parts[1].toBool()) keep_errors(parts[2].toInt());
  }
  // No rank may fetch errors that another is about to drop.
  runtime.run(
      {.name = options.name.empty() ? "" : options.name + ".taken",
       .signature = {.collective = Collective::Barrier, .process_set = options.process_set.id()}});
  // A rank that joined before its first step may be the one that saves next.
  if (parts[3].toBool() && context_ && context_->set_id == options.process_set.id()) expose();
}

// Of what the root has sent, only the factors count. A load that this rank has missed in join()
// has replaced its errors too.
void LowRankState::keep_errors(std::int64_t roots_loads) {
  const std::scoped_lock lock(mutex());
  if (std::exchange(loads_, roots_loads) != roots_loads) memories().clear();
  for (const auto& [position, memory] : std::exchange(loaded_, std::nullopt).value_or(Memories())) {
    if (memory.factor.defined()) memories()[position].factor = memory.factor;
  }
}

void LowRankState::set_loss_scale(const at::Tensor& scalar, bool is_in_own_gradients) {
  const std::scoped_lock lock(mutex());
  has_changed_ |= loss_scale_.set(scalar, is_in_own_gradients);
}

void LowRankState::reveal_loss_scale(const at::Tensor& scalar) {
  const std::scoped_lock lock(mutex());
  loss_scale_.reveal(scalar);
  has_changed_ |= loss_scale_.correction() != 1;
}

bool LowRankState::was_scaled() const {
  const std::scoped_lock lock(mutex());
  return loss_scale_.was_used();
}

void LowRankState::begin(const OptimizerContext& context) {
  exposed_.reset();
  peers_.clear();
  const std::scoped_lock lock(mutex());
  memories().clear();
  watchers_.clear();
  loads_ = 0;
  is_voting_ = false;
  context_.reset();
  if (context.ranks == 1 || !context.is_member()) return;
  context_.emplace(context);
  context_->low_rank.reset();  // Which would keep this object alive.
  divisor_ = context.options.op == Sum ? 1 : context.ranks;
}

void LowRankState::note_stream(at::Device device) {
  if (device.is_cuda()) shared_->stream = current_torch_stream(device);
}

std::uint64_t LowRankState::flags(const OptimizerContext& context) {
  is_voting_ = true;
  const bool after_join = joins_ != context.runtime.joins();
  const bool is_hidden = !exposed_ || (after_join && misses_peers());
  return (is_warm() ? kIsWarm : 0) | (has_changed_ || after_join ? kHasChanged : 0) |
         (loaded_ ? kHasLoaded : 0) | (is_hidden ? kIsHidden : 0) |
         (loss_scale_.is_in_own_gradients() ? kIsScaled : 0) |
         (loss_scale_.was_used() ? kWasScaled : kWasNotScaled);
}

void LowRankState::scale_errors(double factor) {
  for (auto& [position, memory] : memories()) {
    if (memory.error.defined()) memory.error.mul_(factor);
  }
}

void LowRankState::expose() {
  exposed_.emplace(*context_, "optimizer.errors", [shared = shared_](std::string_view question) {
    return shared->answer(question);
  });
  peers_ = exposed_->ranks();
  std::erase(peers_, context_->rank());
}

LowRankState::Settled LowRankState::settle(const OptimizerContext& context, std::uint64_t flags,
                                           std::span<const int> absent, bool has_new_gradients) {
  is_voting_ = false;
  if (const double correction = loss_scale_.take_correction(); correction != 1)
    scale_errors(correction);
  if ((flags & kIsWarm) != 0) steps_ = warm_up_steps_;
  if ((flags & kHasLoaded) != 0) {
    memories() = std::exchange(loaded_, std::nullopt).value_or(Memories());
    ++loads_;
    scale_errors(divisor_ / static_cast<double>(context.ranks - std::ssize(absent)));
  }
  if ((flags & kIsHidden) != 0) expose();
  joins_ = context.runtime.joins();
  has_changed_ = false;
  const bool is_scaled = (flags & kIsScaled) != 0;
  if (has_new_gradients) loss_scale_.note_use(is_scaled);
  const bool was_mistaken = (flags & (is_scaled ? kWasNotScaled : kWasScaled)) != 0;
  return {(flags & kHasChanged) != 0 || (has_new_gradients && was_mistaken),
          loss_scale_.if_used(is_scaled)};
}

}  // namespace halay::detail
