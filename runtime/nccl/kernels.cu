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

}  // namespace

cudaError_t launch_copies(std::span<const Copy> copies, DataType dtype, double factor,
                          cudaStream_t stream) {
  CopyKernel kernel = nullptr;
  with_type(dtype, [&](auto value) { kernel = copy_kernel_for<decltype(value)>(); });
  for (std::size_t next = 0; next < copies.size();) {
    CopyList list;
    list.factor = factor;
    while (next < copies.size() && list.count < CopyList::kMost) list.add(copies[next++]);
    kernel<<<list.tiles(), kThreadsPerBlock, 0, stream>>>(list);
  }
  return cudaGetLastError();
}

cudaError_t launch_reduce_rows(const Reduction& reduction, std::byte* rows, int ranks,
                               std::size_t row_bytes, cudaStream_t stream) {
  with_type(reduction.dtype, [&](auto value) {
    using T = decltype(value);
    const std::size_t count = row_bytes / sizeof(T);
    const auto blocks = static_cast<unsigned>((count + kThreadsPerBlock - 1) / kThreadsPerBlock);
    reduce_rows_kernel<<<blocks, kThreadsPerBlock, 0, stream>>>(
        reduction, reinterpret_cast<T*>(rows), ranks, count);
  });
  return cudaGetLastError();
}

cudaError_t load_kernels() {
  for (int code = 0; code <= static_cast<int>(DataType::Complex128); ++code) {
    const auto dtype = static_cast<DataType>(code);
    if (dtype == DataType::Bool || dtype == DataType::Complex32) continue;  // See Reduction::of.
    with_type(dtype, [](auto value) {
      cudaFuncAttributes attributes;
      cudaFuncGetAttributes(&attributes, copy_kernel_for<decltype(value)>());
      cudaFuncGetAttributes(&attributes, reduce_rows_kernel<decltype(value)>);
    });
  }
  return cudaGetLastError();
}

}  // namespace halay::cuda
