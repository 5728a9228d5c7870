#pragma once

// Which launcher's rank this process is, where the environment speaks of a launcher and of
// torch.distributed. None of this starts MPI.

#include <optional>
#include <string>

namespace halay {

/// A job that RANK and WORLD_SIZE describe, as torchrun starts one.
struct AnnouncedJob {
  int rank;
  int size;
  std::string identity;  ///< Differs between any two ranks that may live at once.
};

/// That job, if init() is to join it and not that of halayrun, mpirun or srun.
std::optional<AnnouncedJob> find_announced_job();

/// A rank of halayrun, in a job of several, whose variables have not reached this process.
struct ForgottenRank {
  int rank;
  int size;
  bool is_this_process;  ///< Otherwise the rank's program has started this one.
};

/// For a process whose environment speaks of no launcher, as after `env -i`.
std::optional<ForgottenRank> find_forgotten_rank();

/// A name for the job of halayrun, mpirun or srun in which this very process is rank `rank` of
/// `size`, and which it can join. Empty if there is none.
std::string name_launched_job(int rank, int size);

}  // namespace halay
