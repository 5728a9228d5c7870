#include "launcher/wrap.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <iostream>
#include <sstream>

#include "launcher/placement.h"
#include "runtime/common/job.h"

namespace halay::launcher {
namespace {

// Left alone, mpirun binds each of two ranks to a single core, however many there are. Open MPI 5
// tells a rank nothing about who chose a binding, so this reads mpirun's own command line. It
// cannot on mpirun's other hosts.
bool is_mpiruns_default_binding(pid_t launcher) {
  if (any_is_set({"OMPI_MCA_hwloc_base_binding_policy", "OMPI_MCA_hwloc_base_cpu_set",
                  "OMPI_MCA_rmaps_base_mapping_policy", "PRTE_MCA_hwloc_default_binding_policy",
                  "PRTE_MCA_hwloc_default_cpu_list", "PRTE_MCA_rmaps_default_mapping_policy"})) {
    return false;
  }
  std::istringstream words(process_file(launcher, "cmdline"));
  std::string word;
  std::getline(words, word, '\0');
  const std::string parent = std::filesystem::path(word).stem();
  if (parent != "mpirun" && parent != "mpiexec" && parent != "prterun" && parent != "orterun") {
    return false;
  }
  while (std::getline(words, word, '\0') && !word.ends_with("halayrun")) {
    for (const char* sign : {"-bind-to", "-map-by", "-cpu-", "-cpus-per", "-rankfile", "-rf",
                             "-app", "binding_policy", "mapping_policy"}) {
      if (word.find(sign) != std::string::npos) return false;
    }
  }
  return true;
}

std::size_t threads_asked_for() {
  std::size_t most = 0;
  for (const char* variable : {"OMP_NUM_THREADS", "MKL_NUM_THREADS"}) {
    if (const char* value = std::getenv(variable))
      most = std::max(most, std::strtoul(value, nullptr, 10));
  }
  return most;
}

// Returns how many cores are this rank's.
std::size_t take_share(int local_rank, int local_size, bool bind) {
  const std::vector<Core> own = allowed_cores(0);
  const pid_t launcher = find_launcher();
  std::vector<Core> pool = allowed_cores(launcher);
  if (pool.empty()) pool = own;
  if (own != pool && !(bind && launcher == getppid() && is_mpiruns_default_binding(launcher))) {
    // Somebody chose these cores, perhaps in a script, though other ranks may have been given the
    // same.
    const std::size_t fair = pool.size() / local_size;
    if (local_rank == 0 && own.size() == 1 && fair > 1 && any_is_set({"OMPI_COMM_WORLD_SIZE"})) {
      std::cerr << "halayrun: mpirun has bound each rank to one core of " << pool.size()
                << ". With mpirun --bind-to none, halayrun shares them all out.\n";
    }
    return std::min(own.size(), std::max<std::size_t>(fair, 1));
  }

  const std::vector<Core> share = share_of(pool, local_rank, local_size);
  const bool confine = bind && !share.empty() && threads_asked_for() <= share.size() &&
                       !any_is_set({"GOMP_CPU_AFFINITY", "KMP_AFFINITY", "OMP_PLACES"});
  if (const std::vector<Core>& wanted = confine ? share : pool; wanted != own) bind_to(wanted);
  return share.size();
}

}  // namespace

void wrap_rank(Command command, bool bind) {
  const Job job = detect_job().value_or(Job{});
  keep_local_job_off_network(job);
  // Without a launcher, or with one that does not count local ranks, there is nothing to share.
  if (job.local_rank && job.local_size && *job.local_rank >= 0 &&
      *job.local_rank < *job.local_size) {
    const std::size_t cores = take_share(*job.local_rank, *job.local_size, bind);
    if (!any_is_set({"OMP_NUM_THREADS"})) {
      setenv("OMP_NUM_THREADS", std::to_string(std::max<std::size_t>(cores, 1)).c_str(), 1);
    }
  }
  execute(std::move(command));
}

}  // namespace halay::launcher
