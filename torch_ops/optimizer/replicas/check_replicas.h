#pragma once

#include <halay/torch/replicas.h>

namespace halay::detail {

/// Of the dtype, the shape and the values, whatever their layout. 0 if it is undefined.
std::uint64_t checksum_of(const at::Tensor& tensor);

/// That of halay/torch/replicas.h, on `runtime`.
void check_replicas(Runtime& runtime, const NamedTensors& tensors, const ReplicaOptions& options);

}  // namespace halay::detail
