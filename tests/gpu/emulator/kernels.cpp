// The product's kernels, compiled for the host and run one thread after another.

#include "runtime/backends/gpu/nccl/kernels.h"

#include <tuple>

#include "tests/gpu/emulator/machine.h"
#include "tests/gpu/emulator/memory.h"
#include "tests/gpu/emulator/stream.h"

namespace {

using halay::cuda::CopyList;
using halay::emulator::reach;
using Held = std::vector<std::shared_ptr<std::byte>>;

thread_local uint3 blockIdx, threadIdx;

template <typename T>
void translate(T*& address, std::size_t bytes, Held& held) {
  address = reinterpret_cast<T*>(held.emplace_back(reach(address, bytes, "a kernel")).get());
}

// Each kernel's addresses become those where the bytes lie, at the moment when it runs.
void translate_arguments(Held& held, CopyList& list) {
  for (halay::cuda::Copy& copy : std::span(list.copies, list.count)) {
    translate(copy.from, copy.bytes, held);
    translate(copy.to, copy.bytes, held);
  }
}

template <typename T>
void translate_arguments(Held& held, halay::Reduction& /*reduction*/, T*& rows, int ranks,
                         std::size_t count) {
  translate(rows, ranks * count * sizeof(T), held);
}

void translate_arguments(Held& held, halay::adasum::Level& level, std::size_t /*threads*/ = 0) {
  constexpr std::size_t kDots = sizeof(halay::adasum::Dots);
  translate(level.rows, level.ranks * level.stride, held);
  translate(level.weights, level.ranks * sizeof(double), held);
  if (!level.is_root()) translate(level.dots, level.pairs() * level.buckets * kDots, held);
  if (level.width == 1) return;
  const int pairs_below = (level.ranks + level.width - 1) / level.width;
  translate(level.below, pairs_below * level.buckets * kDots, held);
}

void atomicAdd(double* sum, double value) {
  *sum += value;
}

template <typename... Parameters, typename... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... given) {
  static_assert((sizeof(Parameters) + ...) <= 4096, "the limit of a kernel's arguments");
  const auto grid = [=, shape = *config](Parameters... arguments) {
    Held held;
    translate_arguments(held, arguments...);
    // Backwards, since no kernel may count on an order.
    for (blockIdx.x = shape.gridDim.x; blockIdx.x-- > 0;) {
      for (threadIdx.x = shape.blockDim.x; threadIdx.x-- > 0;) kernel(arguments...);
    }
  };
  return halay::emulator::launch(*config, reinterpret_cast<const void*>(kernel),
                                 [=] { grid(given...); });
}

}  // namespace

#undef __global__
#undef __grid_constant__
#define __global__                               // NOLINT(bugprone-reserved-identifier)
#define __grid_constant__                        // NOLINT(bugprone-reserved-identifier)
#include "runtime/backends/gpu/nccl/kernels.cu"  // NOLINT(bugprone-suspicious-include)
