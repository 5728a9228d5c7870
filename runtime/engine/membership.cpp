#include "runtime/engine/membership.h"

#include <sched.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <map>

#include "runtime/backends/reduce/reducer.h"
#include "runtime/core/launch_environment.h"
#include "runtime/core/settings_table.h"
#include "runtime/core/wire.h"
#include "support/text.h"

namespace halay {
namespace {

std::vector<int> ranks_with(const std::vector<std::string>& values, const std::string& value) {
  std::vector<int> ranks;
  for (std::size_t rank = 0; rank < values.size(); ++rank) {
    if (values[rank] == value) ranks.push_back(static_cast<int>(rank));
  }
  return ranks;
}

Settings read_settings(const mpi::Communicator& world, const std::optional<Settings>& given) {
  Settings settings;
  std::string problem;
  try {
    settings = given ? *given : Settings::from_environment();
    check_settings(settings);
    static_cast<void>(Reducer(settings.simd));
  } catch (const Error& error) {
    problem = error.reason();
  }
  problem = first_problem(world, problem);
  if (!problem.empty()) throw Error(ErrorCode::InvalidSetting, problem);
  return settings;
}

void require_same(const std::string& what, const std::vector<std::string>& values,
                  std::string_view advice) {
  const auto other = std::ranges::find_if(values, [&](const auto& v) { return v != values[0]; });
  if (other == values.end()) return;
  throw Error(ErrorCode::InvalidSetting,
              concat(what, " is ", quote(values[0]), " on ",
                     format_ranks(ranks_with(values, values[0])), ", but ", quote(*other), " on ",
                     format_ranks(ranks_with(values, *other)), ". ", advice));
}

void require_same_settings(const mpi::Communicator& world, const Settings& settings) {
  const auto shared = shared_settings(settings);
  Writer own;
  for (const auto& setting : shared) own.put(setting.second);
  const std::vector<std::string> all = world.allgather(own.take());
  std::vector<Reader> readers(all.begin(), all.end());
  for (const auto& setting : shared) {
    std::vector<std::string> values;
    values.reserve(readers.size());
    for (Reader& reader : readers) values.push_back(reader.get<std::string>());
    require_same(setting.first, values,
                 "All ranks need the same value; mpirun passes a variable to other hosts with -x.");
  }
}

Tree find_hosts(const mpi::Communicator& world, int machine, const std::string& host_name,
                const std::string& host_id) {
  const std::string own = Writer().put(machine, host_id, host_name).take();
  std::map<std::pair<int, std::string>, int> hosts;
  std::vector<int> host_of;
  std::vector<std::string> names;
  for (const std::string& bytes : world.allgather(own)) {
    std::pair<int, std::string> key;
    std::string name;
    Reader(bytes).fill(key.first, key.second, name);
    const auto [host, is_new] = hosts.emplace(key, names.size());
    if (is_new) names.push_back(name);
    host_of.push_back(host->second);
  }
  return {std::move(host_of), std::move(names)};
}

double count_cores(const mpi::Communicator& machine) {
  std::array<cpu_set_t, 8> mask{};  // 8,192 hardware threads, the most that Linux can have.
  if (sched_getaffinity(0, sizeof(mask), mask.data()) != 0) CPU_SET(0, mask.data());
  std::string own(8 * sizeof(mask), 0);
  for (std::size_t cpu = 0; cpu < own.size(); ++cpu)
    own[cpu] = CPU_ISSET_S(cpu, sizeof(mask), mask.data()) ? 1 : 0;
  const std::vector<std::string> all = machine.allgather(own);
  double cores = 0;
  for (std::size_t cpu = 0; cpu < own.size(); ++cpu) {
    if (own[cpu] == 0) continue;
    cores += 1.0 / static_cast<double>(std::ranges::count(all, 1, [&](auto& m) { return m[cpu]; }));
  }
  return std::round(cores * 1024) / 1024;  // Three thirds are one.
}

Place find_place(const Tree& tree, int rank) {
  const std::vector<int>& local = tree.ranks_of(tree.host_of(rank));
  const auto local_rank = static_cast<std::size_t>(std::ranges::find(local, rank) - local.begin());
  Place place{rank, tree.size(), static_cast<int>(local_rank), static_cast<int>(local.size()), 0,
              0};
  for (int host = 0; host < tree.host_count(); ++host) {
    const std::vector<int>& ranks = tree.ranks_of(host);
    if (local_rank >= ranks.size()) continue;
    ++place.cross_size;
    if (ranks[local_rank] < rank) ++place.cross_rank;
  }
  return place;
}

}  // namespace

std::string first_problem(const mpi::Communicator& world, const std::string& problem) {
  const std::vector<std::string> problems = world.allgather(problem);
  const auto first = std::ranges::find_if_not(problems, &std::string::empty);
  if (first == problems.end()) return {};
  return concat(format_ranks(ranks_with(problems, *first)), ": ", *first);
}

Membership agree_on_membership(const mpi::Communicator& world,
                               const std::optional<Settings>& given) {
  // First, since another version may go on with other calls.
  require_same("Halay's version", world.allgather(HALAY_VERSION),
               "Install one version everywhere.");
  Settings settings = read_settings(world, given);
  require_same_settings(world, settings);
  std::string host_name = settings.host_id.empty() ? machine_name() : settings.host_id;
  const int machine = std::stoi(world.machine().allgather(std::to_string(world.rank())).front());
  Tree tree = find_hosts(world, machine, host_name, settings.host_id);
  const double cores = count_cores(world.machine());
  const JobShape job{.ranks = tree.size(),
                     .hosts = tree.host_count(),
                     .crowded = world.any(cores < 1),
                     .skylake_xeon = !world.any(!is_on_skylake_xeon())};
  const ChunkSizes chunks = choose_chunk_sizes(settings, job);
  settings.chunk_bytes = chunks.largest;
  const Place place = find_place(tree, world.rank());
  return {
      std::move(settings), std::move(tree), place, std::move(host_name), machine, cores, chunks};
}

}  // namespace halay
