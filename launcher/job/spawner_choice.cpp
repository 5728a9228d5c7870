#include "launcher/job/spawner_choice.h"

#include <unistd.h>

#include <cstdlib>

#include "launcher/base/failure.h"
#include "launcher/spawn/direct/direct.h"
#include "launcher/spawn/direct/rank_variables.h"
#include "launcher/spawn/mpirun/mpirun.h"
#include "runtime/core/launch_environment.h"
#include "runtime/core/processes.h"
#include "runtime/core/supervisor_link.h"
#include "support/environment.h"
#include "support/text.h"

namespace halay::launcher {
namespace {

// Each rank of `mpirun -np 4 halayrun -np 4` would start a job of its own. Of the tasks of
// `srun --pty`, only one has a user.
void refuse_second_launcher() {
  const std::optional<Job> job = detect_job();
  if (!job || job->is_direct || job->size.value_or(1) <= 1) return;
  if (job->size_variable.starts_with("SLURM") && any_is_set({"SLURM_PTY_PORT"})) return;
  throw Failure(kUsage,
                concat("this is already one of the ranks that mpirun or srun started (",
                       job->size_variable, " is ", job->size.value_or(0), "); leave out -np"));
}

void forget_enclosing_job(pid_t supervisor) {
  for (const char* name :
       {"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"}) {
    unsetenv(name);
  }
  // That file is the other job's.
  for (const char* name : {"HALAY_TIMELINE", "HOROVOD_TIMELINE"}) {
    if (variable(name) == process_variable(supervisor, name)) unsetenv(name);
  }
}

// With these, mpirun would fail, and ranks that start MPI would take themselves for that process.
void forget_mpi_singleton() {
  if (!has_mpi_singleton()) return;
  for (const auto& [name, value] : environment()) {
    if (name.starts_with("PMIX_") && !name.starts_with("PMIX_MCA_")) unsetenv(name.c_str());
  }
  for (const char* name : {"OMPI_APP_CTX_NUM_PROCS", "OMPI_MCA_ess", "OMPI_MCA_orte_ess_num_procs",
                           "OMPI_MCA_orte_launch", "OMPI_MCA_orte_precondition_transports",
                           "OMPI_MCA_pmix", "ORTE_SCHIZO_DETECTION"}) {
    unsetenv(name);
  }
}

// "--mpi-args", or nothing.
std::string name_flags_for_mpirun(const Options& options) {
  StringList flags;
  if (!options.mpi_args.empty()) flags.emplace_back("--mpi-args");
  if (!options.binding_args.empty()) flags.emplace_back("--binding-args");
  return join(flags, " and ");
}

}  // namespace

bool leave_enclosing_job() {
  forget_mpi_singleton();
  const pid_t supervisor = any_is_set({kSupervisorSocket}) ? find_supervisor() : 0;
  const bool is_in_rank_of_mpirun = supervisor != 0 && !is_in_direct_job();
  if (supervisor == 0) {
    refuse_second_launcher();
  } else {
    forget_enclosing_job(supervisor);
  }
  forget_variables_of_rank();
  return is_in_rank_of_mpirun;
}

std::unique_ptr<Spawner> choose_spawner(const Options& options) {
  const bool is_in_rank_of_mpirun = leave_enclosing_job();
  const std::string flags = name_flags_for_mpirun(options);
  if (options.controller == Controller::Direct) {
    if (!flags.empty())
      tell_user(concat("with --gloo there is no mpirun, so ", flags, " will have no effect."));
    return make_direct(options);
  }
  const MpiSearch search = is_in_rank_of_mpirun
                               ? MpiSearch{std::nullopt,
                                           {"mpirun cannot run inside a rank of another"},
                                           "Start the outer job with --gloo"}
                               : find_mpi(options.start_timeout);
  const std::string problems = join(search.problems, "; ");
  if (search.found) {
    if (!problems.empty())
      tell_user(concat("using ", search.found->mpirun, ", since ", problems, '.'));
    return make_mpirun(options, *search.found);
  }
  if (options.controller == Controller::Mpi || !flags.empty()) {
    throw Failure(kUsage, concat("MPI is needed for ",
                                 options.controller == Controller::Mpi ? "--mpi" : flags, ", but ",
                                 problems.empty() ? "there is no mpirun" : problems,
                                 ".\nWith --gloo, the job runs without MPI. ", search.remedy));
  }
  if (!problems.empty()) tell_user(concat("starting the ranks without MPI, since ", problems, '.'));
  return make_direct(options);
}

}  // namespace halay::launcher
