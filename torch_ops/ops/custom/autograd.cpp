// The custom ops' kernels for autograd.

#include <ATen/core/LegacyTypeDispatch.h>

#include "torch_ops/ops/core/autograd_node.h"
#include "torch_ops/ops/custom/adjoint.h"

namespace halay {
namespace {

using detail::Call;
using detail::needs_gradient;
using detail::SavedForward;
using dispatch::Op;
using dispatch::Tensors;

// One of torch.compile's stand-ins, which have no values and perhaps no known sizes.
bool is_traced(const at::Tensor& tensor) {
  return tensor.key_set().has(c10::DispatchKey::Python) ||
         tensor.key_set().has(c10::DispatchKey::Functionalize);
}

Tensors record_gradient(const Op& op, Call& call, const Tensors& inputs) {
  const bool traced = std::ranges::any_of(inputs, is_traced);
  // The backward op is named after the forward op, so an unnamed one needs its number now. A graph
  // runs many times, so there the backward ops share a name, and pair in call order.
  if (call.name.empty() && !inputs.front().is_meta() && !traced) {
    Call described = call;
    describe(inputs, described);
    Runtime& runtime = halay::runtime();
    runtime.check(described);
    call.name = runtime.automatic_name(call.signature.process_set);
  }
  const auto saved = std::make_shared<SavedForward>(SavedForward{op, call, traced});
  std::vector<std::size_t> floats;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (!inputs[i].is_floating_point() && !inputs[i].is_complex()) continue;
    floats.push_back(i);
    saved->rows.push_back(inputs[i].dim() == 0 ? c10::SymInt(0) : inputs[i].sym_size(0));
  }

  const detail::TensorFunction forward = [&](const Tensors& tensors) {
    Tensors outputs = op(call, tensors);
    // The caller may change its own.
    if (op.collective == Collective::Alltoall) saved->received = outputs.back().clone();
    return outputs;
  };
  const detail::TensorFunction backward = [saved, floats,
                                           count = inputs.size()](const Tensors& gradients) {
    Tensors chosen, results(count);
    for (const std::size_t i : floats) chosen.push_back(gradients[i]);
    chosen = saved->adjoint_of(chosen);
    for (std::size_t k = 0; k < floats.size(); ++k) results[floats[k]] = chosen[k];
    return results;
  };
  const bool has_backward = detail::is_linear(call) || traced;
  return detail::apply_with_backward(
      inputs, forward, has_backward ? backward : detail::refusing_backward(call.label()));
}

c10::IValue autograd_kernel(const Op& op, Call& call, const Tensors& inputs) {
  for (const at::Tensor& input : inputs) refuse_forward_mode(input, call);
  if (!op.in_place && needs_gradient(inputs)) return record_gradient(op, call, inputs);
  Tensors outputs;
  {
    const at::AutoDispatchBelowAutograd below;
    outputs = op(call, inputs);
  }
  for (const at::Tensor& input : inputs) {
    if (needs_gradient(input)) detail::forbid_backward(input, input, call.label());
  }
  return outputs;
}

}  // namespace

TORCH_LIBRARY_IMPL(halay, Autograd, m) {
  for (const Op& op : dispatch::all_ops()) {
    if (!op.async) m.impl(op.name().c_str(), make_kernel(op, autograd_kernel));
  }
}

}  // namespace halay
