#include "torch_ops/adasum_step.h"

#include <ATen/ops/view_as_real.h>

namespace halay::detail {

at::Tensor step_with_adasum(const std::function<at::Tensor()>& step, at::TensorList parameters,
                            const AllreduceOptions& options) {
  std::vector<at::Tensor> weights, before;
  for (const at::Tensor& parameter : parameters) {
    weights.push_back(parameter.is_complex() ? at::view_as_real(parameter.detach())
                                             : parameter.detach());
    before.push_back(weights.back().clone());
  }
  try {
    at::Tensor loss = step();
    // The weights hold their own changes for a moment, which saves another copy of the model.
    for (std::size_t i = 0; i < weights.size(); ++i) weights[i].sub_(before[i]);
    grouped_allreduce_(weights, options);
    for (std::size_t i = 0; i < weights.size(); ++i) weights[i].add_(before[i]);
    return loss;
  } catch (...) {
    for (std::size_t i = 0; i < weights.size(); ++i) weights[i].copy_(before[i]);
    throw;
  }
}

}  // namespace halay::detail
