// Launches avoid the <<<>>> syntax, so that the tests can compile this file for the host too.

#include "runtime/nccl/kernels.h"

namespace halay::cuda {
namespace {

template <typename T>
__global__ void copy_kernel(const __grid_constant__ CopyList list) {
  copy_tile<T>(list, blockIdx.x, static_cast<int>(threadIdx.x));
}

template <typename T>
__global__ void reduce_rows_kernel(Reduction reduction, T* rows, int ranks, std::size_t count) {
  const std::size_t index = std::size_t{blockIdx.x} * kThreadsPerBlock + threadIdx.x;
  if (index < count) reduce_rows(reduction, rows, ranks, count, index);
}

using CopyKernel = void (*)(CopyList);

template <typename T>
CopyKernel copy_kernel_for() {
  if constexpr (kIsFloat<T>) {
    return copy_kernel<T>;
  } else {
    return sizeof(T) >= 4 ? copy_kernel<std::uint32_t> : copy_kernel<std::uint8_t>;
  }
}

cudaLaunchConfig_t grid_of(std::size_t blocks, cudaStream_t stream) {
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(blocks));
  config.blockDim = dim3(kThreadsPerBlock);
  config.stream = stream;
  return config;
}

}  // namespace

cudaError_t launch_copies(std::span<const Copy> copies, DataType dtype, double factor,
                          cudaStream_t stream) {
  CopyKernel kernel = nullptr;
  with_type(dtype, [&](auto value) { kernel = copy_kernel_for<decltype(value)>(); });
  cudaError_t code = cudaSuccess;
  for (std::size_t next = 0; next < copies.size() && code == cudaSuccess;) {
    CopyList list;
    list.factor = factor;
    while (next < copies.size() && list.count < CopyList::kMost) list.add(copies[next++]);
    const cudaLaunchConfig_t config = grid_of(list.tiles(), stream);
    code = cudaLaunchKernelEx(&config, kernel, list);
  }
  return code;
}

cudaError_t launch_reduce_rows(const Reduction& reduction, std::byte* rows, int ranks,
                               std::size_t row_bytes, cudaStream_t stream) {
  cudaError_t code = cudaSuccess;
  with_type(reduction.dtype, [&](auto value) {
    using T = decltype(value);
    const std::size_t count = row_bytes / sizeof(T);
    const cudaLaunchConfig_t config =
        grid_of((count + kThreadsPerBlock - 1) / kThreadsPerBlock, stream);
    code = cudaLaunchKernelEx(&config, reduce_rows_kernel<T>, reduction, reinterpret_cast<T*>(rows),
                              ranks, count);
  });
  return code;
}

cudaError_t load_kernels() {
  cudaError_t code = cudaSuccess;
  const auto load = [&code](auto* kernel) {
    cudaFuncAttributes attributes;
    if (code == cudaSuccess) {
      code = cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(kernel));
    }
  };
  for (int number = 0; number <= static_cast<int>(DataType::Complex128); ++number) {
    const auto dtype = static_cast<DataType>(number);
    if (dtype == DataType::Bool || dtype == DataType::Complex32) continue;  // See Reduction::of.
    with_type(dtype, [&](auto value) {
      load(copy_kernel_for<decltype(value)>());
      load(&reduce_rows_kernel<decltype(value)>);
    });
  }
  return code;
}

}  // namespace halay::cuda
