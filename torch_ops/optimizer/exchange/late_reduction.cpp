#include "torch_ops/optimizer/exchange/late_reduction.h"

#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>

#include "torch_ops/ops/core/launch.h"
#include "torch_ops/ops/core/sparse.h"
#include "torch_ops/optimizer/exchange/gradient_values.h"

namespace halay::detail {
namespace {

at::Tensor sparse_zeros(const Parameter& parameter) {
  const at::Tensor& value = parameter.value();
  // Ranks that differ in it get a Mismatch.
  const std::int64_t sparse_dim = std::min(parameter.status.sparse_dim(), value.dim());
  at::DimVector sizes{0};
  sizes.append(value.sizes().begin() + sparse_dim, value.sizes().end());
  const auto dense = at::device(value.device()).dtype(parameter.status.dtype());
  return at::_sparse_coo_tensor_unsafe(at::empty({sparse_dim, 0}, dense.dtype(at::kLong)),
                                       at::empty(sizes, dense), value.sizes(),
                                       dense.layout(at::kSparse));
}

}  // namespace

LateReduction::LateReduction(const OptimizerContext& context, const Layout& layout,
                             std::span<const Parameter> parameters, FirstError& error)
    : context_(context), layout_(layout), parameters_(parameters), error_(error) {}

void LateReduction::add(std::size_t position) {
  const Parameter& parameter = parameters_[position];
  error_.attempt([&] {
    if (parameter.status.has(GradientStatus::kDense) || context_.options.sparse_as_dense) {
      add_dense(position);
    } else {
      add_sparse(parameter);
    }
  });
}

// Gradients can share memory, as those of `a` and `b` do after (a.view(n) + b.view(n)).backward().
// Averaging one in place would then change the other's input.
bool LateReduction::shares_memory(const at::Tensor& gradient) {
  if (gradient.use_count() == 1 && gradient.storage().use_count() == 1) return false;
  if (!ranges_) {
    ranges_.emplace();
    for (const Parameter& each : parameters_) {
      if (each.status.is_due() && is_dense(each.gradient()) && has_memory(each.gradient())) {
        ranges_->push_back(memory_of(each.gradient()));
      }
    }
    std::ranges::sort(*ranges_);
    // Each end becomes the farthest one so far.
    for (std::size_t i = 1; i < ranges_->size(); ++i) {
      (*ranges_)[i].second = std::max((*ranges_)[i].second, (*ranges_)[i - 1].second);
    }
  }
  const auto [begin, end] = memory_of(gradient);
  const auto own =
      std::ranges::lower_bound(*ranges_, begin, {}, [](auto range) { return range.first; });
  return (own != ranges_->begin() && std::prev(own)->second > begin) ||
         (ranges_->end() - own > 1 && std::next(own)->first < end);
}

void LateReduction::add_dense(std::size_t position) {
  const Parameter& parameter = parameters_[position];
  const at::Tensor &value = parameter.value(), &gradient = parameter.gradient();
  const at::ScalarType wire_type = context_.wire_type(parameter.status.dtype());
  const auto options = at::device(value.device()).dtype(wire_type);
  if (layout_.orders[position] == Layout::Order::Mismatched) {
    // Under its own name, so that the negotiation words the error.
    Call call(Collective::Allreduce, context_.reduction("grad." + parameter.name));
    mismatched_.push_back(launch_async(context_.runtime, std::move(call),
                                       at::empty(value.sizes(), options), /*in_place=*/true));
    return;
  }
  const at::DimVector strides = layout_.strides_of(position, value);
  if (takes_result_in_place(parameter) && gradient.scalar_type() == wire_type &&
      has_memory(gradient) && lies_in_order(gradient, strides) && !shares_memory(gradient)) {
    add_part(parameter, gradient);
    return;
  }
  const at::Tensor copy = at::empty_strided(value.sizes(), strides, options);
  copy_gradient(gradient, copy);
  add_part(parameter, copies_.emplace_back(&parameter, copy).second);
}

// No op holds a gradient, since finish() orders the caller after it. So a host that runs ahead of
// its GPU keeps no old gradients alive.
void LateReduction::add_part(const Parameter& parameter, const at::Tensor& values) {
  const DataType dtype = *data_type_of(values.scalar_type());
  auto op = std::ranges::find_if(pending_, [&](const PendingOp& each) {
    return each.call.signature.dtype == dtype &&
           (each.call.signature.device == DeviceKind::Cuda) == values.is_cuda() &&
           (values.is_cpu() || each.call.device_index == values.get_device());
  });
  if (op == pending_.end()) {
    op = pending_.insert(op, {Call(Collective::Allreduce, context_.reduction({}))});
    op->call.signature.dtype = dtype;
    op->call.signature.unfused = values.is_cuda();
    op->call.stream = current_stream(values.device());
    set_device(values.device(), op->call);
  }
  if (values.numel() == 0) return;
  if (op->bytes + values.nbytes() > context_.runtime.settings().fusion_threshold) submit(*op);

  Call& call = op->call;
  void* data = values.mutable_data_ptr();
  const bool is_first = std::exchange(op->bytes, op->bytes + values.nbytes()) == 0;
  if (values.is_cpu()) {
    call.parts.push_back({parameter.op_name, values.sizes(), data, data});
    call.signature.shape = {static_cast<std::int64_t>(op->bytes / values.itemsize())};
  } else if (is_first) {
    call.input = call.output = data;
    call.signature.shape = {values.numel()};
  } else {
    call.group.push_back({data, data});
    call.signature.group.push_back({dtype, {values.numel()}});
  }
}

void LateReduction::add_sparse(const Parameter& parameter) {
  const at::Tensor& gradient = parameter.gradient();
  // Coalesced, or else the entries of a gradient that is kept would multiply in each step.
  const at::Tensor own = gradient.defined() ? gradient.coalesce() : sparse_zeros(parameter);
  sparse_.emplace_back(&parameter, launch_sparse_allreduce(context_.runtime, own,
                                                           {parameter.op_name + ".sparse",
                                                            context_.options.op, context_.set()}));
}

void LateReduction::submit(PendingOp& op) {
  if (std::exchange(op.bytes, 0) == 0) return;
  Call& call = op.call;
  call.name = context_.op_name("optimizer.gradients." + std::to_string(works_.size()));
  call.more_follows = call.signature.device == DeviceKind::Cpu;  // This thread waits next.
  error_.attempt([&] { works_.emplace_back(context_.runtime.submit(call), call.stream); });
  call.parts.clear();
  call.group.clear();
  call.signature.group.clear();
}

void LateReduction::send() {
  for (PendingOp& op : pending_) submit(op);
}

void LateReduction::finish() {
  for (auto& each : works_) error_.attempt([&] { each.first.wait(each.second); });
  for (const Handle& handle : mismatched_) error_.attempt([&] { synchronize(handle); });
  for (const auto& each : sparse_) {
    error_.attempt([&] { each.first->value().mutable_grad() = synchronize(each.second); });
  }
  if (error_) return;
  for (const auto& [parameter, copy] : copies_) {
    write_result(*parameter, copy, /*may_keep_values=*/true);
  }
}

}  // namespace halay::detail
