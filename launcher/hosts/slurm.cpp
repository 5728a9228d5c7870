// The hosts of a Slurm allocation.

#include <algorithm>
#include <utility>

#include "launcher/base/failure.h"
#include "launcher/base/strings.h"
#include "launcher/hosts/host_list.h"
#include "runtime/core/launch_environment.h"
#include "support/environment.h"
#include "support/text.h"

namespace halay::launcher {
namespace {

void limit_nodes(std::size_t count) {
  if (count > kMostNodes) throw Failure(kUsage, concat("it has more than ", kMostNodes, " hosts"));
}

// "01-03,7"
StringList expand_numbers(std::string_view ranges) {
  StringList numbers;
  for (const std::string& range : split(ranges, ",")) {
    const std::size_t dash = range.find('-');
    const std::string first = range.substr(0, dash);
    const auto low = whole_number(first), high = whole_number(range.substr(dash + 1));
    if (!low || !high || *low > *high) throw Failure(kUsage, quote(range) + " is no range");
    limit_nodes(numbers.size() + (*high - *low) + 1);
    for (long number = *low; number <= *high; ++number) {
      const std::string digits = std::to_string(number);
      numbers.push_back(std::string(first.size() - std::min(first.size(), digits.size()), '0') +
                        digits);
    }
  }
  return numbers;
}

}  // namespace

StringList expand_node_list(std::string_view list) {
  StringList names, stems{""};
  while (true) {
    const std::size_t stop = std::min(list.find_first_of(",["), list.size());
    for (std::string& stem : stems) stem += list.substr(0, stop);
    list.remove_prefix(stop);
    if (list.starts_with('[')) {
      const std::size_t close = list.find(']');
      if (close == std::string::npos) throw Failure(kUsage, "a '[' is not closed");
      const StringList numbers = expand_numbers(list.substr(1, close - 1));
      limit_nodes(names.size() + stems.size() * numbers.size());
      for (const std::string& stem : std::exchange(stems, {})) {
        for (const std::string& number : numbers) stems.push_back(stem + number);
      }
      list.remove_prefix(close + 1);
      continue;
    }
    for (const std::string& stem : std::exchange(stems, {""})) names.push_back(host_name(stem));
    if (list.empty()) return names;
    list.remove_prefix(1);
  }
}

std::vector<Host> slurm_hosts() {
  const char* source = any_is_set({"SLURM_JOB_NODELIST"}) ? "SLURM_JOB_NODELIST" : "SLURM_NODELIST";
  if (!any_is_set({source})) return {};
  StringList names;
  try {
    names = expand_node_list(variable(source));
  } catch (const Failure& failure) {
    throw Failure(kUsage, concat(source, ": ", failure.what()));
  }
  const char* counts =
      any_is_set({"SLURM_TASKS_PER_NODE"}) ? "SLURM_TASKS_PER_NODE" : "SLURM_JOB_CPUS_PER_NODE";
  const std::vector<int> tasks = slurm_counts(counts);
  if (tasks.size() != names.size()) {
    throw Failure(kUsage,
                  concat(source, " has ", counted(std::ssize(names), "host"), ", but ", counts,
                         " is ", quote(variable(counts)), "; give the hosts with -H"));
  }
  std::vector<Host> hosts;
  hosts.reserve(names.size());
  for (std::string& name : names) hosts.push_back({std::move(name), tasks[hosts.size()]});
  return hosts;
}

}  // namespace halay::launcher
