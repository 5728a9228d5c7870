#pragma once

#include "torch_ops/optimizer/low_rank/matrix.h"

namespace halay::detail {

struct DueMatrix {
  const Parameter* parameter;
  Matrix* matrix;
};

/// Once the left factors are reduced: reduces the right ones, writes the products into the
/// gradients, and updates the memories. Those stay as they are if a factor or
/// one of the step's other results, `whole`, is not finite. All ranks that have voted call it.
void run_second_round(const OptimizerContext& context, std::span<const DueMatrix> matrices,
                      std::vector<at::Tensor> whole, const at::Tensor& loss_scale);

}  // namespace halay::detail
