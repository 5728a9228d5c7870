// Launches avoid the <<<>>> syntax, so that the tests can compile this file for the host too.

#include <algorithm>

#include "runtime/backends/gpu/nccl/kernels.h"

namespace halay::cuda {
namespace {

template <typename T>
__global__ void copy_kernel(const __grid_constant__ CopyList list) {
  copy_tile<T>(list, blockIdx.x, static_cast<int>(threadIdx.x));
}

__device__ std::size_t thread_index() {
  return std::size_t{blockIdx.x} * kThreadsPerBlock + threadIdx.x;
}

template <typename T>
__global__ void reduce_rows_kernel(Reduction reduction, T* rows, int ranks, std::size_t count) {
  const std::size_t index = thread_index();
  if (index < count) reduce_rows(reduction, rows, ranks, count, index);
}

__global__ void weigh_kernel(adasum::Level level) {
  const auto row = static_cast<int>(thread_index());
  if (row < level.ranks) adasum::weigh(level, row);
}

// The weighted sum of one side's rows.
template <typename T>
__device__ double mix(const adasum::Level& level, int side, std::size_t index) {
  double sum = 0;
  for (int row = level.first_row(side); row < level.first_row(side + 1); ++row) {
    const T value = reinterpret_cast<const T*>(level.rows + row * level.stride)[index];
    sum += level.weights[row] * static_cast<Arithmetic<T>>(value);
  }
  return sum;
}

// A thread takes every `threads`-th element.
template <typename T>
__global__ void adasum_kernel(adasum::Level level, std::size_t threads) {
  const std::size_t first = thread_index();
  if (first >= level.count) return;
  if (level.is_root()) {
    for (std::size_t i = first; i < level.count; i += threads) {
      reinterpret_cast<T*>(level.rows)[i] =
          static_cast<T>(static_cast<Arithmetic<T>>(mix<T>(level, 0, i) * level.postscale));
    }
    return;
  }
  for (int pair = 0; pair < level.pairs(); ++pair) {
    adasum::Dots own;
    for (std::size_t i = first; i < level.count; i += threads) {
      const double a = mix<T>(level, 2 * pair, i), b = mix<T>(level, 2 * pair + 1, i);
      own = {own.ab + a * b, own.aa + a * a, own.bb + b * b};
    }
    adasum::Dots& all = level.dots[pair * level.buckets + first % level.buckets];
    atomicAdd(&all.ab, own.ab);
    atomicAdd(&all.aa, own.aa);
    atomicAdd(&all.bb, own.bb);
  }
}

using AdasumKernel = void (*)(adasum::Level, std::size_t);

template <typename T>
AdasumKernel adasum_kernel_for() {
  return adasum_kernel<std::conditional_t<kIsFloat<T>, T, float>>;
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

cudaError_t launch_adasum(const adasum::Level& level, cudaStream_t stream) {
  // Enough elements for each thread to make up for its atomic adds.
  constexpr std::size_t kPerBlock = 16 * kThreadsPerBlock, kMostBlocks = 256;
  cudaLaunchConfig_t config = grid_of((level.ranks - 1) / kThreadsPerBlock + 1, stream);
  const cudaError_t code = cudaLaunchKernelEx(&config, weigh_kernel, level);
  if (code != cudaSuccess || level.count == 0) return code;
  AdasumKernel kernel = nullptr;
  with_type(level.dtype, [&](auto value) { kernel = adasum_kernel_for<decltype(value)>(); });
  const std::size_t blocks = std::min((level.count - 1) / kPerBlock + 1, kMostBlocks);
  config = grid_of(blocks, stream);
  return cudaLaunchKernelEx(&config, kernel, level, blocks * kThreadsPerBlock);
}

cudaError_t load_kernels() {
  cudaError_t code = cudaSuccess;
  const auto load = [&code](auto* kernel) {
    cudaFuncAttributes attributes;
    if (code == cudaSuccess) {
      code = cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(kernel));
    }
  };
  load(&weigh_kernel);
  for (int number = 0; number <= static_cast<int>(DataType::Complex128); ++number) {
    const auto dtype = static_cast<DataType>(number);
    if (dtype == DataType::Bool || dtype == DataType::Complex32) continue;  // See Reduction::of.
    with_type(dtype, [&](auto value) {
      load(copy_kernel_for<decltype(value)>());
      load(&reduce_rows_kernel<decltype(value)>);
      load(adasum_kernel_for<decltype(value)>());
    });
  }
  return code;
}

}  // namespace halay::cuda
