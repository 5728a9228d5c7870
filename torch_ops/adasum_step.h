#pragma once

#include <halay/torch/collectives.h>

namespace halay::detail {

/// Runs `step`, and replaces what it does to each of `parameters` by the Adasum of what it does on
/// all ranks. If anything throws, they get their old values back.
at::Tensor step_with_adasum(const std::function<at::Tensor()>& step, at::TensorList parameters,
                            const AllreduceOptions& options);

}  // namespace halay::detail
