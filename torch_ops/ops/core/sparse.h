#pragma once

#include <halay/torch/collectives.h>

namespace halay::detail {

/// sparse_allreduce_async(), on `runtime`.
HandleOf<at::Tensor> launch_sparse_allreduce(Runtime& runtime, const at::Tensor& tensor,
                                             const SparseAllreduceOptions& options);

}  // namespace halay::detail
