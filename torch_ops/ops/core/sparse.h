#pragma once

#include <halay/torch/collectives.h>

namespace halay::detail {

/// sparse_allreduce_async(), on `runtime`. The op gets the origin, the timeout and the `follows` of
/// `like`.
HandleOf<at::Tensor> launch_sparse_allreduce(Runtime& runtime, const at::Tensor& tensor,
                                             const SparseAllreduceOptions& options,
                                             const Request& like = {});

}  // namespace halay::detail
