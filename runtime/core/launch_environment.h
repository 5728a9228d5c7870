#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

namespace halay {

/// What a launcher's environment says about this process, before MPI has started.
struct Job {
  std::string size_variable;  ///< Where `size` was read.
  std::optional<int> size;
  std::optional<int> local_rank;
  std::optional<int> local_size;
};

/// The number that an environment variable starts with, if any.
std::optional<int> number_in(const char* variable);

bool any_is_set(std::initializer_list<const char*> variables);

/// The most hosts that a list of Slurm's may have.
inline constexpr std::size_t kMostNodes = 100'000;

/// The number for each node in a variable of Slurm's, which folds repeats: "4(x2),3". Empty if it
/// is not such a list.
std::vector<int> slurm_counts(const char* variable);

std::string machine_name();

/// The file /proc/PID/NAME, or nothing.
std::string process_file(pid_t pid, const char* name);

/// The process that started this rank: the nearest ancestor that is not the rank's own script.
pid_t find_launcher();

/// Empty unless mpirun, srun or another PMI launcher started this process. A batch script is no
/// launcher: only a job step counts.
std::optional<Job> detect_job();

/// If all ranks are on this host, tells Open MPI to use only shared memory, which keeps the job off
/// the network and silences transports that find no peer. Variables that are set stay as they are.
void keep_local_job_off_network(const Job& job);

/// Names the abstract socket on which halayrun listens to its rank.
inline constexpr const char* kLauncherSocket = "HALAYRUN_SOCKET";

/// Tells halayrun, if it has launched this rank, of a stage that the runtime cannot watch itself,
/// or that it is "broken": its failure may then be only the effect of another rank's.
void tell_launcher(std::string_view stage) noexcept;

/// Lives while this rank is in init().
struct StartNotice {
  StartNotice() { tell_launcher("init"); }
  StartNotice(const StartNotice&) = delete;
  StartNotice& operator=(const StartNotice&) = delete;
  ~StartNotice() { tell_launcher("ready"); }
};

}  // namespace halay
