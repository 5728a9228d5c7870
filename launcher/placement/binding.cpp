#include "launcher/placement/binding.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <sstream>

#include "launcher/base/failure.h"
#include "launcher/base/strings.h"
#include "launcher/placement/core_share.h"
#include "runtime/core/launch_environment.h"
#include "runtime/core/processes.h"
#include "runtime/core/resources.h"
#include "support/text.h"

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

struct Share {
  std::size_t cores;
  std::string detail{}, warning{};
};

Share take_share(int local_rank, int local_size, bool bind) {
  const std::vector<Core> own = allowed_cores(0);
  const pid_t launcher = find_launcher();
  std::vector<Core> pool = allowed_cores(launcher);
  if (pool.empty()) pool = own;
  if (own != pool && !(bind && launcher == getppid() && is_mpiruns_default_binding(launcher))) {
    // Somebody chose these cores, perhaps in a script, though other ranks may have been given the
    // same.
    const std::size_t fair = pool.size() / local_size;
    Share share{std::min(own.size(), std::max<std::size_t>(fair, 1)), ", as it was bound"};
    if (local_rank == 0 && own.size() == 1 && fair > 1 && any_is_set({"OMPI_COMM_WORLD_SIZE"})) {
      share.warning = concat("mpirun has bound each rank to one core of ", pool.size(),
                             ". With mpirun --bind-to none, halayrun shares them all out.");
    }
    return share;
  }

  const std::vector<Gpu> gpus = visible_gpus();
  const std::vector<Core> share = share_of(pool, local_rank, local_size, gpus);
  const bool confine = bind && !share.empty() && threads_asked_for() <= share.size() &&
                       !any_is_set({"GOMP_CPU_AFFINITY", "KMP_AFFINITY", "OMP_PLACES"});
  if (const std::vector<Core>& wanted = confine ? share : pool; wanted != own) bind_to(wanted);
  if (!confine || std::ssize(gpus) < local_size) return {share.size()};
  return {share.size(), concat(", chosen for GPU ", local_rank, " at ", gpus[local_rank].bus)};
}

std::string own_cpus() {
  const StringList words = split(process_file(getpid(), "status"), "\t\n");
  const auto label = std::ranges::find(words, "Cpus_allowed_list:");
  return label == words.end() ? "unknown" : *std::next(label);
}

}  // namespace

Binding bind_rank(bool bind) {
  const Job job = detect_job().value_or(Job{});
  if (job.size && !job.is_direct) {
    keep_local_job_off_network(job);
    place_mpis_shared_memory(job);
  }
  // Without a launcher, or with one that does not count local ranks, there is nothing to share.
  if (!job.local_rank || !job.local_size || *job.local_rank < 0 ||
      *job.local_rank >= *job.local_size)
    return {"CPUs " + own_cpus(), {}};

  Share share = take_share(*job.local_rank, *job.local_size, bind);
  std::string cause = " by OMP_NUM_THREADS";
  if (!any_is_set({"OMP_NUM_THREADS"})) {
    const std::optional<double> limit = cpu_limit();
    const auto quota = limit ? static_cast<std::size_t>(*limit / *job.local_size) : share.cores;
    cause = quota < share.cores ? concat(" under the cgroup's limit of ", *limit, " cores") : "";
    const std::size_t threads = std::max<std::size_t>(std::min(share.cores, quota), 1);
    setenv("OMP_NUM_THREADS", std::to_string(threads).c_str(), 1);
  }
  return {concat("CPUs ", own_cpus(), share.detail, "; ",
                 counted(number_in("OMP_NUM_THREADS").value_or(1), "thread"), cause),
          share.warning};
}

void wrap_rank(Command command, bool bind, bool verbose) {
  const Binding binding = bind_rank(bind);
  if (!binding.warning.empty()) tell_user(binding.warning);
  if (verbose) {
    tell_user(concat("local rank ", detect_job().value_or(Job{}).local_rank.value_or(0), " (",
                     machine_name(), "): ", binding.description));
  }
  execute(std::move(command));
}

}  // namespace halay::launcher
