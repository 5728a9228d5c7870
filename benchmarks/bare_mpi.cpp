#include "benchmarks/bare_mpi.h"

#include <dlfcn.h>
#include <halay/runtime.h>
#include <halay/traits.h>

#include <climits>
#include <stdexcept>

#include "benchmarks/bare_mpi_module.h"
#include "support/shared_library.h"

namespace bench::mpi {
namespace {

// The module finds MPI's symbols in the library that the runtime has loaded.
const Calls& load_calls() {
  const halay::SharedLibrary module = halay::open_module("libhalay_bench_mpi.so");
  void* entry = module.handle != nullptr ? dlsym(module.handle, "halay_bench_mpi_calls") : nullptr;
  if (entry == nullptr)
    throw std::runtime_error("cannot load the calls of MPI to measure against: " + module.problem);
  return *reinterpret_cast<decltype(&halay_bench_mpi_calls)>(entry)();
}

const Calls& calls() {
  static const Calls& loaded = load_calls();
  return loaded;
}

}  // namespace

bool is_running() {
  return halay::runtime().transport() == "mpi";
}

bool can_run(halay::Collective collective, halay::DataType dtype, std::size_t bytes) {
  return is_running() && bytes <= INT_MAX &&
         (!halay::traits_of(collective).reduces || calls().can_sum(dtype));
}

void barrier() {
  calls().barrier();
}

void sum(void* data, std::size_t bytes, halay::DataType dtype) {
  run(halay::Collective::Allreduce, dtype, data, data, bytes);
}

void run(halay::Collective collective, halay::DataType dtype, const void* input, void* output,
         std::size_t bytes) {
  const auto count = static_cast<int>(bytes / halay::size_of(dtype));
  calls().run(collective, {dtype, static_cast<int>(bytes), count}, input, output);
}

}  // namespace bench::mpi
