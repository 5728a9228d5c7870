#include "runtime/transport/mpi/loader.h"

#include <dlfcn.h>
#include <halay/error.h>

#include <atomic>

#include "runtime/core/launch_environment.h"
#include "runtime/core/process.h"
#include "runtime/core/supervisor_link.h"
#include "runtime/transport/mpi/library.h"
#include "runtime/transport/ucx_defaults.h"
#include "support/text.h"

namespace halay::mpi {
namespace {

// No mutex guards the loading, since the child of a fork could find it locked. Two threads that
// load at once get the same module.
std::atomic<Module*> the_module = nullptr;

void throw_cause_of_failure() {
  static const Clock::time_point first_break = Clock::now();
  await_cause_of_break(first_break);
  if (const auto cause = failure_of_job()) throw Error(ErrorCode::Aborted, *cause);
}

// MPI does not tell when a rank has died, but halayrun does.
constexpr Callbacks kCallbacks{.on_failure = throw_cause_of_failure, .check_job = require_live_job};

}  // namespace

Module* loaded_module() {
  return the_module;
}

std::string load_module(const std::filesystem::path& mpirun) {
  if (the_module != nullptr) return {};
  // Many builds of MPI link UCX, which may need its hooks between hosts.
  const std::optional<Job> job = detect_job();
  const bool may_use_ucx = job && (job->size != job->local_size || any_is_set({"OMPI_MCA_pml"}));
  const SharedLibrary library = load_library(mpirun, ucx_defaults(may_use_ucx));
  if (library.handle == nullptr) return library.problem;

  const SharedLibrary module = open_module(HALAY_MPI_MODULE);
  void* const entry = module.handle != nullptr ? dlsym(module.handle, "halay_mpi_module") : nullptr;
  if (entry == nullptr) {
    throw Error(ErrorCode::Aborted,
                concat("Halay's " HALAY_MPI_MODULE " cannot be loaded with ",
                       library_file(library.handle), ": ", module.problem, '.', kNewLine,
                       "Install Halay again, or name another MPI in HALAY_MPI_LIBRARY."));
  }
  renew_exit_handler();
  the_module = reinterpret_cast<decltype(&halay_mpi_module)>(entry)(&kCallbacks);
  return {};
}

}  // namespace halay::mpi
