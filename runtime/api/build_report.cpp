// What is built, as `halayrun --check-build` prints it.

#include <halay/runtime.h>

#include <iostream>

#include "runtime/backends/gpu/cuda/choice.h"
#include "runtime/backends/gpu/gpu.h"
#include "runtime/backends/gpu/nccl/nccl_backend.h"
#include "runtime/backends/reduce/reducer.h"
#include "runtime/transport/mpi/job.h"
#include "runtime/transport/ucx/ucx_endpoint.h"
#include "support/text.h"

namespace halay {
namespace {

// Built if there is anything to say about it.
std::string item(std::string_view name, std::string_view details) {
  return concat("    [", details.empty() ? ' ' : 'X', "] ", name, details.empty() ? "" : " ",
                details, '\n');
}

std::string item(std::string_view name, const LibraryReport& library) {
  return concat("    [", library.is_usable ? 'X' : ' ', "] ", name, " (", library.text, ")\n");
}

std::string describe_build(const std::filesystem::path& mpirun) {
  const CudaInventory cuda = take_cuda_inventory();
  // UCX comes first, since a job that uses it has not loaded MPI, which may bring its own.
  const LibraryReport ucx = ucx::describe_library();
  std::string text = concat(
      "Halay " HALAY_VERSION "\n\nFrameworks:\n", item("LibTorch", HALAY_TORCH_VERSION),
      "\nCPU operations:\n",
      item("Shared memory", concat('(', Reducer(Simd::Auto).instruction_set(), " kernels)")),
      item("MPI", mpi::describe_library(mpirun)), item("UCX", ucx), "\nGPU operations:\n",
      item("NCCL", nccl_built() ? cuda::format_nccl_version(cuda::nccl_version()) +
                                      " (kernels for " HALAY_CUDA_ARCHITECTURES ")"
                                : ""),
      item("CUDA", cuda_built() ? cuda.version + " (through pinned host memory)" : ""), "\nGPUs",
      cuda.driver.empty() ? "" : " (the driver supports CUDA " + cuda.driver + ')', ":\n");
  for (std::size_t index = 0; index < cuda.gpus.size(); ++index) {
    text += concat("    ", index, ": ", cuda.gpus[index], '\n');
  }
  if (!cuda.problem.empty())
    text += concat(cuda.gpus.empty() ? "    none: " : "    ", cuda.problem, '\n');
  return text;
}

}  // namespace

int nccl_version() {
  return cuda::nccl_version();
}

}  // namespace halay

// halayrun looks this up by name, since linking NCCL would slow the start of every rank.
// `mpirun` is the one that it would launch through, or empty.
extern "C" void halay_print_build(const char* mpirun) {
  std::cout << halay::describe_build(mpirun);
}
