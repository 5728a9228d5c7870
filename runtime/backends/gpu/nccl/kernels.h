#pragma once

#include <cuda_runtime_api.h>

#include <span>

#include "runtime/backends/adasum/level.h"
#include "runtime/backends/gpu/nccl/device_code.h"

namespace halay::cuda {

/// Queues any number of copies on `stream`, one launch for each CopyList::kMost. Floats are
/// multiplied by `factor`; for other types it must be 1.
cudaError_t launch_copies(std::span<const Copy> copies, DataType dtype, double factor,
                          cudaStream_t stream);

/// Queues the reduction of `ranks` rows of `row_bytes` each into the first row.
cudaError_t launch_reduce_rows(const Reduction& reduction, std::byte* rows, int ranks,
                               std::size_t row_bytes, cudaStream_t stream);

/// Queues one tensor's part of adasum::Processor::compute().
cudaError_t launch_adasum(const adasum::Level& level, cudaStream_t stream);

/// Loads every kernel. CUDA would do so at the first launch, and could then wait for a running
/// NCCL kernel, which waits for a rank that is doing the same.
cudaError_t load_kernels();

}  // namespace halay::cuda
