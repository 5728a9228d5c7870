#include "launcher/placement/machine.h"

#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <map>
#include <set>
#include <sstream>

#include "launcher/base/strings.h"
#include "support/environment.h"

namespace halay::launcher {
namespace {

using Path = std::filesystem::path;

std::string content_of(const Path& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

bool has_cpu(const std::string& controllers) {
  return std::ranges::count(split(controllers, ","), "cpu") > 0;
}

// cgroup 2 has "200000 100000" or "max 100000" in one file, and cgroup 1 has -1 for no limit.
std::optional<double> own_limit(const Path& group) {
  std::istringstream numbers(content_of(group / "cpu.max") +
                             content_of(group / "cpu.cfs_quota_us") +
                             content_of(group / "cpu.cfs_period_us"));
  double quota = 0, period = 0;
  if (numbers >> quota >> period && quota > 0 && period > 0) return quota / period;
  return std::nullopt;
}

// The folders from where a hierarchy with CPU limits is mounted down to this process's group.
std::vector<Path> own_groups(const Path& root) {
  std::map<std::string, Path> by_type;
  for (const std::string& line : split(content_of(root / "proc/self/cgroup"), "\n")) {
    const std::size_t first = line.find(':'), second = line.find(':', first + 1);
    const std::string controllers = line.substr(first + 1, second - first - 1);
    if (controllers.empty() || has_cpu(controllers))
      by_type[controllers.empty() ? "cgroup2" : "cgroup"] = line.substr(second + 1);
  }
  std::vector<Path> groups;
  for (const std::string& line : split(content_of(root / "proc/self/mountinfo"), "\n")) {
    const StringList fields = split(line, " ");
    if (fields.size() < 10) continue;
    const auto own = by_type.find(fields[fields.size() - 3]);
    if (own == by_type.end() || (own->first == "cgroup" && !has_cpu(fields.back()))) continue;
    groups.push_back(root / Path(fields[4]).relative_path());
    for (const Path& step : own->second.lexically_relative(fields[3])) {
      if (step == "..") break;
      groups.push_back(groups.back() / step);
    }
  }
  return groups;
}

// "0-3,8"
std::vector<int> parse_cpus(const std::string& list) {
  std::vector<int> cpus;
  for (const std::string& range : split(list, ",\n")) {
    const std::size_t dash = range.find('-');
    const int last = whole_number(range.substr(dash + 1)).value_or(-1);
    for (int cpu = whole_number(range.substr(0, dash)).value_or(0); cpu <= last; ++cpu)
      cpus.push_back(cpu);
  }
  return cpus;
}

std::string field_of(const std::string& information, const std::string& name) {
  for (const std::string& line : split(information, "\n")) {
    if (line.starts_with(name + ':')) return join(split(line.substr(name.size() + 1), " \t"), " ");
  }
  return {};
}

}  // namespace

std::optional<double> cpu_limit(const Path& root) {
  std::optional<double> least;
  for (const Path& group : own_groups(root)) {
    if (const auto limit = own_limit(group)) least = std::min(*limit, least.value_or(*limit));
  }
  return least;
}

std::vector<Gpu> visible_gpus(const Path& root) {
  std::error_code ignored;
  std::set<Path> folders;
  for (const auto& entry :
       std::filesystem::directory_iterator(root / "proc/driver/nvidia/gpus", ignored))
    folders.insert(entry.path());
  std::vector<Gpu> usable;
  StringList uuids;
  std::set<std::string> models;
  for (const Path& folder : folders) {
    const std::string information = content_of(folder / "information"), bus = folder.filename();
    // A container or a Slurm job may be kept from some.
    const Path device = root / ("dev/nvidia" + field_of(information, "Device Minor"));
    if (access(device.c_str(), R_OK | W_OK) != 0) continue;
    usable.push_back(
        {bus, parse_cpus(content_of(root / "sys/bus/pci/devices" / bus / "local_cpulist"))});
    uuids.push_back(field_of(information, "GPU UUID"));
    models.insert(field_of(information, "Model"));
  }
  // Otherwise CUDA puts first what it takes to be the fastest.
  const bool is_in_order = models.size() == 1 || variable("CUDA_DEVICE_ORDER") == "PCI_BUS_ID";
  const char* list = std::getenv("CUDA_VISIBLE_DEVICES");
  if (list == nullptr) return is_in_order ? usable : std::vector<Gpu>();

  std::vector<Gpu> visible;
  for (const std::string& entry : split(list, ", ")) {
    const auto named =
        std::ranges::find_if(uuids, [&](const auto& uuid) { return uuid.starts_with(entry); });
    const auto number = whole_number(entry);
    const std::ptrdiff_t index = number ? *number : named - uuids.begin();
    if (index >= std::ssize(usable) || (number && !is_in_order)) return {};
    visible.push_back(usable[index]);
  }
  return visible;
}

}  // namespace halay::launcher
