#include "runtime/job/launcher_choice.h"

#include <unistd.h>

#include <cstdlib>

#include "runtime/core/launch_environment.h"
#include "runtime/core/local_ranks.h"
#include "runtime/core/process.h"
#include "runtime/core/processes.h"
#include "runtime/core/supervisor_link.h"
#include "runtime/transport/mpi/job.h"
#include "support/environment.h"
#include "support/text.h"

namespace halay {
namespace {

constexpr const char* kTorchrunVariable = "TORCHELASTIC_RUN_ID";

// In `mpirun torchrun` or `halayrun -np N torchrun`, the launcher's rank is torchrun's agent. But a
// worker of torchrun may also run mpirun, and its ranks have the same variables.
bool is_torchrun_under_launcher() {
  if (!any_is_set({kTorchrunVariable})) return false;
  for (const pid_t pid : ancestors_of(getpid())) {
    if (process_variable(pid, kTorchrunVariable).empty())
      return !process_variable(pid, rank_variable()).empty();
  }
  return true;
}

// A direct job comes first, since asking about MPI may load it.
bool can_join(const Job& job) {
  return job.is_direct || mpi::suits_launcher();
}

}  // namespace

std::optional<AnnouncedJob> find_announced_job() {
  const std::optional<int> rank = number_in("RANK"), size = number_in("WORLD_SIZE");
  if (!rank || !size) return std::nullopt;
  const std::optional<Job> job = detect_job();
  if (!job || !is_torchrun_under_launcher()) {
    if (*size <= 1 || (job && job->size != 1 && can_join(*job))) return std::nullopt;
  }
  return AnnouncedJob{*rank, *size,
                      concat(*rank, ' ', *size, ' ', variable("MASTER_ADDR"), ' ',
                             variable("MASTER_PORT"), ' ', variable(kTorchrunVariable))};
}

std::optional<ForgottenRank> find_forgotten_rank() {
  // Whoever has taken out only the job's name wants to run alone.
  if (any_is_set({kRankVariable})) return std::nullopt;
  const pid_t supervisor = find_supervisor();
  if (supervisor == 0) return std::nullopt;
  const auto number = [&](const char* of_mpirun, const char* of_halayrun) {
    std::string text = process_variable(supervisor, of_mpirun);
    if (text.empty()) text = process_variable(supervisor, of_halayrun);
    return static_cast<int>(std::strtol(text.c_str(), nullptr, 10));
  };
  const int size = number("OMPI_COMM_WORLD_SIZE", kSizeVariable);
  if (size <= 1) return std::nullopt;
  // A supervisor adopts orphans too, but only the rank's program leads a process group.
  const bool is_program = supervisor == getppid() && getpgrp() == getpid() && getsid(0) != getpid();
  return ForgottenRank{number("OMPI_COMM_WORLD_RANK", kRankVariable), size, is_program};
}

std::string name_launched_job(int rank, int size) {
  const std::optional<Job> job = detect_job();
  if (!job || job->size != size || launched_rank() != rank || is_forked_child() ||
      status_of(getpid()).is_fork || is_started_by_a_rank() || is_torchrun_under_launcher()) {
    return {};
  }
  if (job->is_direct) return "halayrun " + variable(kDirectJobVariable);
  if (mpi::is_finalized() || !can_join(*job)) return {};
  if (const std::string name = pmix_variable("PMIX_NAMESPACE"); !name.empty())
    return "pmix " + name;
  if (job->size_variable.starts_with("SLURM"))
    return concat("slurm ", variable("SLURM_JOB_ID"), '.', variable("SLURM_STEP_ID"));
  return "pmi " + variable("PMI_KVSNAME");
}

}  // namespace halay
