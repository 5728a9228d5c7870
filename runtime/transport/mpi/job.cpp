#include "runtime/transport/mpi/job.h"

#include <dlfcn.h>
#include <halay/error.h>

#include <csignal>

#include "runtime/core/launch_environment.h"
#include "runtime/core/resources.h"
#include "runtime/transport/mpi/library.h"
#include "runtime/transport/mpi/loader.h"
#include "runtime/transport/rank_list.h"
#include "support/text.h"

namespace halay::mpi {
namespace {

// For MPI_Initialized and MPI_Finalized, which are the same in every MPI and so need no module.
bool ask_any_mpi(const char* query) {
  void* const library = find_loaded_library();
  void* const function = library != nullptr ? dlsym(library, query) : nullptr;
  int answer = 0;
  if (function != nullptr) reinterpret_cast<int (*)(int*)>(function)(&answer);
  return answer != 0;
}

bool is_under_open_mpis_mpirun() {
  return any_is_set({"OMPI_COMM_WORLD_RANK"});
}

bool is_under_mpichs_mpirun() {
  return !is_under_open_mpis_mpirun() && any_is_set({"MPI_LOCALNRANKS"});
}

// The program of mpirun or of its daemon. Slurm's says nothing about MPI.
std::filesystem::path find_mpirun() {
  if (!is_under_open_mpis_mpirun() && !is_under_mpichs_mpirun()) return {};
  std::error_code error;
  return std::filesystem::read_symlink(concat("/proc/", find_launcher(), "/exe"), error);
}

// Returns why this process cannot use MPI, or nothing.
std::string load_for_launcher() {
  // MPI would make each rank a world of its own, or abort.
  const bool is_foreign =
      is_built_for_open_mpi() ? is_under_mpichs_mpirun() : is_under_open_mpis_mpirun();
  if (is_foreign && !is_running()) {
    return concat("its mpirun is that of ", is_built_for_open_mpi() ? "MPICH" : "Open MPI",
                  ", while Halay was built for ", family_name());
  }
  return load_module(find_mpirun());
}

[[noreturn]] void refuse_job(const std::optional<Job>& job, const std::string& problem) {
  const std::string who = job && job->size ? concat("the launcher started ", *job->size, " ranks (",
                                                    job->size_variable, ')')
                                           : "this job needs MPI";
  throw Error(ErrorCode::InvalidSetting,
              concat(who, ", but ", problem, '.', kNewLine, "Install ", family_name(),
                     " on every host (", install_commands(),
                     "), and use its mpirun and no other MPI. Or start the job without MPI: "
                     "halayrun --gloo -np N PROGRAM."));
}

// Open MPI does not guard its writes to the socket of a rank that has died. Unlike SIG_IGN, a
// handler is not passed on to the programs that this process starts.
void survive_closed_sockets() {
  struct sigaction action{};
  if (sigaction(SIGPIPE, nullptr, &action) != 0 || action.sa_handler != SIG_DFL) return;
  action.sa_handler = [](int) {};
  action.sa_flags = SA_RESTART;
  sigaction(SIGPIPE, &action, nullptr);
}

void require_descriptors() {
  if (const auto problem = lack_of_descriptors(16)) throw Error(ErrorCode::Aborted, *problem);
}

}  // namespace

void prepare(const Members& members) {
  if (is_finalized()) throw Error(ErrorCode::InvalidUsage, "init() was called after MPI_Finalize");
  const std::optional<Job> job = detect_job();
  const bool has_started = is_running();
  if (!has_started && members.communicator) {
    throw Error(ErrorCode::InvalidArgument,
                "init_among: MPI has not started, so it has no communicator");
  }
  if (!has_started && !job) return;
  const std::string problem = load_for_launcher();
  const bool is_alone = (!job || job->size == 1) && !members.communicator;
  if (problem.empty() || is_alone) return;
  require_descriptors();  // Their lack also keeps a library from loading.
  refuse_job(job, problem);
}

std::optional<JobConnection> connect(const Members& members, void (*before_finalize)(),
                                     const Awaited& awaited) {
  const std::optional<Job> job = detect_job();
  Module* const module = loaded_module();
  const bool has_started = module != nullptr && is_running();
  if (module == nullptr || (!has_started && !job)) {
    check_rank_list(members.ranks, 0, 1);
    return std::nullopt;
  }
  module->enter_start_thread();
  if (!has_started) {
    require_descriptors();
    keep_local_job_off_network(*job);
    const SegmentClaim claim = place_mpis_shared_memory(*job);
    module->start();
  }
  module->attach(before_finalize);
  reserve_mpis_shared_memory();
  const bool spans_hosts = job && job->size != job->local_size;
  if (spans_hosts) survive_closed_sockets();

  if (job && job->size && *job->size > 1 && module->world_size() == 1) {
    throw Error(ErrorCode::InvalidSetting,
                concat("the launcher started ", *job->size, " ranks (", job->size_variable,
                       "), but MPI sees 1, so each would train alone. Use the mpirun of ",
                       library_file(find_loaded_library()), ", or srun --mpi=pmix."));
  }
  return module->connect(members, spans_hosts, awaited);
}

bool is_finalized() {
  return ask_any_mpi("MPI_Finalized");
}

bool suits_launcher() {
  const bool has_protocol = is_built_for_open_mpi() ? !pmix_variable("PMIX_RANK").empty()
                                                    : any_is_set({"PMI_RANK", "PMI_ID"});
  return has_protocol && load_for_launcher().empty();
}

bool is_running() {
  return ask_any_mpi("MPI_Initialized") && !is_finalized();
}

LibraryReport describe_library(const std::filesystem::path& mpirun) try {
  const std::string problem = load_module(mpirun);
  if (!problem.empty()) return {false, concat(problem, ". To install it: ", install_commands())};
  return {true, concat(loaded_module()->version(), ", ", library_file(find_loaded_library()))};
} catch (const Error& error) {
  return {false, error.reason()};
}

}  // namespace halay::mpi
