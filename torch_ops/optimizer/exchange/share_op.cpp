#include "torch_ops/optimizer/exchange/share_op.h"

#include <deque>

#include "support/text.h"
#include "torch_ops/ops/core/first_error.h"
#include "torch_ops/ops/core/stream.h"

namespace halay::detail {

struct ShareOp::Held {
  std::vector<c10::Storage> memory;
  std::deque<std::pair<std::string, at::DimVector>> labels;  // For the timeline.
};

ShareOp::ShareOp(Call call, int members, at::ScalarType type, at::Device device)
    : call_(std::move(call)), type_(type), device_(device), held_(std::make_shared<Held>()) {
  Signature& signature = call_.signature;
  signature.dtype = *data_type_of(type);
  signature.shape = {0};
  signature.counts.assign(members, 0);
  signature.unfused = device.is_cuda();
  set_device(device, call_);
}

std::span<Block> ShareOp::add(const std::string& name, const at::Tensor& whole,
                              const Division& division) {
  held_->memory.push_back(whole.storage());
  const auto& label = held_->labels.emplace_back(name, division.sizes);
  call_.parts.push_back({label.first, label.second, nullptr, nullptr});
  call_.signature.shape[0] += whole.numel();
  const std::size_t members = division.counts.size();
  for (std::size_t member = 0; member < members; ++member) {
    call_.signature.counts[member] += division.counts[member];
    call_.block_counts.push_back(division.counts[member]);
  }
  call_.blocks.resize(call_.blocks.size() + members);
  return std::span(call_.blocks).last(members);
}

void ShareOp::add_gradient(const std::string& name, const at::Tensor& whole, GradientShare& share) {
  const Division& division = share.division;
  const std::span<Block> blocks = add(name, whole, division);
  const auto* data = static_cast<const std::byte*>(whole.const_data_ptr());
  for (std::size_t member = 0; member < blocks.size(); ++member) {
    blocks[member].input = data;
    data += division.counts[member] * whole.itemsize();
  }
  const at::Tensor& room = share.room(type_, device_);
  held_->memory.push_back(room.storage());
  blocks[division.own].output = room.mutable_data_ptr();
}

void ShareOp::add_weights(const std::string& name, const at::Tensor& whole,
                          const Division& division) {
  const std::span<Block> blocks = add(name, whole, division);
  auto* data = static_cast<std::byte*>(whole.mutable_data_ptr());
  for (std::size_t member = 0; member < blocks.size(); ++member) {
    blocks[member] = {data, data};
    data += division.counts[member] * whole.itemsize();
  }
}

Work ShareOp::submit(Runtime& runtime, bool early) {
  call_.stream = current_stream(device_);
  call_.speculative = early;
  call_.more_follows = !early && device_.is_cpu();  // This thread waits next.
  call_.owner = std::move(held_);
  return runtime.submit(call_);
}

ShareOp& ShareOps::op_for(const at::Tensor& whole) {
  for (ShareOp& op : ops_) {
    if (op.takes(whole.scalar_type(), whole.device())) return op;
  }
  Call call = call_;
  call.name = context_.op_name(concat(call_.name, '.', ops_.size()));
  return ops_.emplace_back(std::move(call), context_.ranks, whole.scalar_type(), whole.device());
}

void ShareOps::run() {
  FirstError error;
  std::vector<std::pair<Work, void*>> works;
  for (ShareOp& op : ops_) {
    error.attempt([&] {
      works.emplace_back(op.submit(context_.runtime, /*early=*/false), current_stream(op.device()));
    });
  }
  for (auto& each : works) error.attempt([&] { each.first.wait(each.second); });
  error.rethrow();
}

at::Tensor gradient_in_order(const at::Tensor& gradient, const Division& division,
                             at::ScalarType type, at::Device device) {
  if (gradient.defined()) return division.in_order(gradient, type);
  return division.allocate_whole(at::device(device).dtype(type)).zero_();
}

}  // namespace halay::detail
