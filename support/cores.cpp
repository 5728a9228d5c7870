#include "support/cores.h"

#include <sched.h>

#include <cerrno>
#include <fstream>
#include <map>
#include <string>
#include <system_error>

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

int first_number_in(int cpu, const char* file, int otherwise) {
  std::ifstream in("/sys/devices/system/cpu/cpu" + std::to_string(cpu) + "/topology/" + file);
  int value = 0;
  return in >> value ? value : otherwise;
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

std::vector<Core> allowed_cores(pid_t pid) {
  std::map<std::pair<int, int>, Core> by_place;
  for (const int cpu : allowed_cpus(pid)) {
    const int socket = first_number_in(cpu, "physical_package_id", 0);
    by_place[{socket, first_number_in(cpu, "thread_siblings_list", cpu)}].push_back(cpu);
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
