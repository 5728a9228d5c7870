#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

namespace halay {

/// halayrun gives each rank its place in these, whatever has started the supervisors.
inline constexpr const char* kRankVariable = "HALAYRUN_RANK";
inline constexpr const char* kSizeVariable = "HALAYRUN_SIZE";
inline constexpr const char* kLocalRankVariable = "HALAYRUN_LOCAL_RANK";
inline constexpr const char* kLocalSizeVariable = "HALAYRUN_LOCAL_SIZE";

/// The name of a direct job: one that halayrun has started itself, and that runs without MPI.
inline constexpr const char* kDirectJobVariable = "HALAYRUN_JOB";

/// What a launcher's environment says about this process, before MPI has started.
struct Job {
  std::string size_variable;  ///< Where `size` was read.
  std::optional<int> size;
  std::optional<int> local_rank;
  std::optional<int> local_size;
  bool is_direct = false;
};

/// The number that an environment variable starts with, if any.
std::optional<int> number_in(const char* name);

bool any_is_set(std::initializer_list<const char*> variables);

/// The most hosts that a list of Slurm's may have.
inline constexpr std::size_t kMostNodes = 100'000;

/// The number for each node in a variable of Slurm's, which folds repeats: "4(x2),3". Empty if it
/// is not such a list.
std::vector<int> slurm_counts(const char* name);

std::string machine_name();

/// Whether this process, or one above it, has started Open MPI 4 without a launcher. That leaves
/// variables of PMIx in the environment, as a launcher would.
bool has_mpi_singleton();

/// A variable of PMIx, if a launcher has set it.
std::string pmix_variable(const char* name);

/// The variable in which the launcher gives each rank its number, and that number.
const char* rank_variable();
std::optional<int> launched_rank();

/// The process that started this rank: the nearest ancestor that is not the rank's own script.
pid_t find_launcher();

/// Empty unless halayrun, mpirun, srun or another PMI launcher started this process. A batch script
/// is no launcher: only a job step counts.
std::optional<Job> detect_job();

/// Whether that job is a direct one.
bool is_in_direct_job();

/// If all ranks are on this host, tells Open MPI to use only shared memory, which keeps the job off
/// the network and silences transports that find no peer. Variables that are set stay as they are.
void keep_local_job_off_network(const Job& job);

}  // namespace halay
