#include "support/cores.h"

#include <sched.h>

#include <cerrno>
#include <filesystem>
#include <fstream>
#include <map>
#include <sstream>
#include <string>
#include <system_error>
#include <tuple>

namespace halay {
namespace {

// Room for 8,192 hardware threads, the most that Linux can be built for.
class Mask {
 public:
  static constexpr int kCpus = 8192;
  static constexpr std::size_t kBytes = kCpus / 8;
  cpu_set_t* get() { return sets_.data(); }

 private:
  std::vector<cpu_set_t> sets_{kBytes / sizeof(cpu_set_t)};
};

int first_number_in(const std::string& path, int otherwise) {
  std::ifstream in(path);
  int value = 0;
  return in >> value ? value : otherwise;
}

// A CPU's folder has a link such as "node1", unless the kernel knows of no memory nodes.
int memory_node_in(const std::string& folder) {
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator(folder, ignored)) {
    const std::string name = entry.path().filename();
    int node = 0;
    if (name.starts_with("node") && std::istringstream(name.substr(4)) >> node) return node;
  }
  return 0;
}

}  // namespace

std::vector<int> allowed_cpus(pid_t pid) {
  Mask mask;
  if (sched_getaffinity(pid, Mask::kBytes, mask.get()) != 0) return {};
  std::vector<int> cpus;
  for (int cpu = 0; cpu < Mask::kCpus; ++cpu) {
    if (CPU_ISSET_S(cpu, Mask::kBytes, mask.get())) cpus.push_back(cpu);
  }
  return cpus;
}

std::vector<Core> cores_of(const std::vector<int>& cpus, const std::string& root) {
  std::map<std::tuple<int, int, int>, Core> by_place;
  for (const int cpu : cpus) {
    const std::string folder = root + "/sys/devices/system/cpu/cpu" + std::to_string(cpu);
    const int socket = first_number_in(folder + "/topology/physical_package_id", 0);
    const int core = first_number_in(folder + "/topology/thread_siblings_list", cpu);
    by_place[{socket, memory_node_in(folder), core}].push_back(cpu);
  }
  std::vector<Core> cores;
  cores.reserve(by_place.size());
  for (auto& [place, core] : by_place) cores.push_back(std::move(core));
  return cores;
}

void bind_to(const std::vector<Core>& cores) {
  Mask mask;
  for (const Core& core : cores) {
    for (const int cpu : core) CPU_SET_S(cpu, Mask::kBytes, mask.get());
  }
  if (sched_setaffinity(0, Mask::kBytes, mask.get()) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot set the affinity");
  }
}

}  // namespace halay
