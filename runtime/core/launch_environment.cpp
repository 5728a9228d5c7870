#include "runtime/core/launch_environment.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <climits>
#include <cstdlib>
#include <cstring>

#include "runtime/core/processes.h"
#include "support/environment.h"

namespace halay {
namespace {

std::optional<int> slurm_local_size() {
  const std::vector<int> tasks = slurm_counts("SLURM_STEP_TASKS_PER_NODE");
  const int node = number_in("SLURM_NODEID").value_or(-1);
  if (node < 0 || node >= std::ssize(tasks)) return std::nullopt;
  return tasks[node];
}

}  // namespace

std::optional<int> number_in(const char* name) {
  const std::string text = variable(name);
  int value = 0;
  if (std::from_chars(text.data(), text.data() + text.size(), value).ec != std::errc{})
    return std::nullopt;
  return value;
}

bool any_is_set(std::initializer_list<const char*> variables) {
  return std::ranges::any_of(variables, [](const char* name) { return !variable(name).empty(); });
}

std::vector<int> slurm_counts(const char* name) {
  std::vector<int> counts;
  const std::string text = variable(name);
  for (const char* list = text.c_str(); *list != '\0';) {
    char* rest = nullptr;
    const long count = std::strtol(list, &rest, 10);
    const std::size_t nodes =
        std::strncmp(rest, "(x", 2) == 0 ? std::strtoul(rest + 2, &rest, 10) : 1;
    if (rest == list || count < 0 || count > INT_MAX || nodes > kMostNodes - counts.size())
      return {};
    counts.insert(counts.end(), nodes, static_cast<int>(count));
    list = rest + std::strspn(rest, "),");
  }
  return counts;
}

std::string machine_name() {
  std::array<char, 256> name{};
  return gethostname(name.data(), name.size() - 1) == 0 ? name.data() : "unknown";
}

bool has_mpi_singleton() {
  return variable("OMPI_MCA_ess") == "singleton" && !any_is_set({"OMPI_COMM_WORLD_SIZE"});
}

std::string pmix_variable(const char* name) {
  return has_mpi_singleton() ? "" : variable(name);
}

// halayrun takes these variables out of a direct job's environment. So if one is set, a rank has
// run a launcher of its own, and that is the nearer one.
bool is_in_direct_job() {
  return any_is_set({kDirectJobVariable}) && pmix_variable("PMIX_NAMESPACE").empty() &&
         !any_is_set({"PMI_FD", "PMI_PORT"}) && number_in("SLURM_STEP_NUM_TASKS").value_or(1) == 1;
}

const char* rank_variable() {
  if (is_in_direct_job()) return kRankVariable;
  for (const char* name : {"OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"}) {
    if (any_is_set({name})) return name;
  }
  return "PMIX_RANK";
}

std::optional<int> launched_rank() {
  const char* name = rank_variable();
  if (has_mpi_singleton() && std::strcmp(name, "PMIX_RANK") == 0) return std::nullopt;
  return number_in(name);
}

pid_t find_launcher() {
  const bool is_slurms =
      !is_in_direct_job() && !any_is_set({"OMPI_COMM_WORLD_RANK", "MPI_LOCALNRANKS"});
  const char* name = is_slurms ? "SLURM_LOCALID" : rank_variable();
  for (const pid_t pid : ancestors_of(getpid())) {
    if (process_variable(pid, name).empty()) return pid;
  }
  return getppid();
}

std::optional<Job> detect_job() {
  if (is_in_direct_job()) {
    return Job{kSizeVariable, number_in(kSizeVariable), number_in(kLocalRankVariable),
               number_in(kLocalSizeVariable), /*is_direct=*/true};
  }
  // mpirun comes before Slurm: inside an allocation it starts its daemons as a job step of their
  // own.
  if (const auto size = number_in("OMPI_COMM_WORLD_SIZE")) {
    return Job{"OMPI_COMM_WORLD_SIZE", size, number_in("OMPI_COMM_WORLD_LOCAL_RANK"),
               number_in("OMPI_COMM_WORLD_LOCAL_SIZE")};
  }
  if (number_in("MPI_LOCALNRANKS")) {
    return Job{"PMI_SIZE", number_in("PMI_SIZE"), number_in("MPI_LOCALRANKID"),
               number_in("MPI_LOCALNRANKS")};
  }
  if (const auto size = number_in("SLURM_STEP_NUM_TASKS")) {
    if (*size == 1) return std::nullopt;  // Such as the shell of `srun --pty bash`.
    return Job{"SLURM_STEP_NUM_TASKS", size, number_in("SLURM_LOCALID"), slurm_local_size()};
  }
  if (number_in("PMI_RANK") || !pmix_variable("PMIX_RANK").empty() || number_in("PMI_SIZE")) {
    return Job{"PMI_SIZE", number_in("PMI_SIZE"), std::nullopt, std::nullopt};
  }
  return std::nullopt;
}

void keep_local_job_off_network(const Job& job) {
  if (!job.size || job.size != job.local_size) return;
  if (!any_is_set({"OMPI_MCA_pml"})) {
    setenv("OMPI_MCA_pml", "ob1", 0);
    // UCX is then unused, but would spend 0.4 s on its memory hooks when a wrapped program loads.
    setenv("UCX_MEM_EVENTS", "no", 0);
  }
  // By exclusion, as the shared-memory transport is "vader" in Open MPI 4 and "sm" in 5.
  setenv("OMPI_MCA_btl", "^tcp,openib,uct,ofi,usnic,ugni,portals4,smcuda", 0);
  setenv("OMPI_MCA_osc", "^ucx", 0);
  setenv("OMPI_MCA_coll", "^ucc,hcoll", 0);
}

}  // namespace halay
