#include "runtime/job/startup.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "runtime/backends/chunk_size.h"
#include "runtime/backends/reduce/reducer.h"
#include "runtime/core/launch_environment.h"
#include "runtime/core/settings_table.h"
#include "runtime/core/wire.h"
#include "runtime/transport/allgather.h"
#include "runtime/transport/fabric.h"
#include "support/cores.h"
#include "support/text.h"

namespace halay {
namespace {

Settings read_settings(Bootstrap& world, const std::optional<Settings>& given) {
  Settings settings;
  std::string problem;
  try {
    settings = given ? *given : settings_at_start();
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

void require_same_settings(Bootstrap& world, const Settings& settings) {
  const auto shared = shared_settings(settings);
  Writer own;
  for (const auto& setting : shared) own.put(setting.second);
  const std::vector<std::string> all = allgather(world, own.take());
  std::vector<Reader> readers(all.begin(), all.end());
  for (const auto& setting : shared) {
    std::vector<std::string> values;
    values.reserve(readers.size());
    for (Reader& reader : readers) values.push_back(reader.get<std::string>());
    require_same(setting.first, values,
                 "All ranks need the same value; mpirun passes a variable to other hosts with -x.");
  }
}

struct Whereabouts {
  Tree tree;
  std::vector<int> machine;  // The ranks on this machine, whichever hosts they claim.
};

Whereabouts find_hosts(const JobConnection& job, const std::string& host_name,
                       const std::string& host_id) {
  const std::string own = Writer().put(job.machine, host_id, host_name).take();
  std::map<std::pair<std::string, std::string>, int> hosts;
  std::vector<int> host_of;
  std::vector<std::string> machines, names;
  for (const std::string& bytes : allgather(*job.bootstrap, own)) {
    std::string machine, id, name;
    Reader(bytes).fill(machine, id, name);
    const auto [host, is_new] = hosts.emplace(std::pair(machine, id), names.size());
    if (is_new) names.push_back(name);
    host_of.push_back(host->second);
    machines.push_back(machine);
  }
  return {{std::move(host_of), std::move(names)}, ranks_with(machines, job.machine)};
}

// A hardware thread that several ranks of the machine may use counts in part for each.
double count_cores(Bootstrap& machine) {
  std::vector<int> cpus = allowed_cpus(0);
  if (cpus.empty()) cpus = {0};  // The system does not tell, but this rank runs somewhere.
  Writer own;
  for (const int cpu : cpus) own.put(cpu);
  std::map<int, int> users;
  for (const std::string& bytes : allgather(machine, own.take())) {
    for (Reader in(bytes); !in.empty();) ++users[in.get<int>()];
  }
  double cores = 0;
  for (const int cpu : cpus) cores += 1.0 / users[cpu];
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

Membership agree_on_membership(const JobConnection& job, const std::optional<Settings>& given) {
  Bootstrap& world = *job.bootstrap;
  // First, since another version may go on with other calls.
  require_same("Halay's version", allgather(world, HALAY_VERSION),
               "Install one version everywhere.");
  Settings settings = read_settings(world, given);
  world.limit_waits(settings);
  require_same_settings(world, settings);
  std::string host_name = settings.host_id.empty() ? machine_name() : settings.host_id;
  auto [tree, machine] = find_hosts(job, host_name, settings.host_id);
  const Channel all(job.transport, *Group::world(world.rank(), world.size()), Traffic::Setup);
  ChannelBootstrap neighbours(all.among(machine), settings, [&] { job.transport->check_peers(); });
  const double cores = count_cores(neighbours);
  const JobShape shape{
      .ranks = tree.size(), .hosts = tree.host_count(), .crowded = any_rank(world, cores < 1)};
  settings.chunk_bytes = choose_chunk_bytes(settings, shape);
  const Place place = find_place(tree, world.rank());
  const bool uses_network = job.kind == TransportKind::Ucx || std::ssize(machine) < world.size();
  const bool is_over_tcp = uses_network && any_rank(world, !has_fast_fabric());
  return {std::move(settings), std::move(tree), place,    std::move(host_name),
          machine.front(),     cores,           job.kind, is_over_tcp};
}

Membership membership_among(const Membership& job, const std::vector<int>& ranks) {
  Membership part = job;
  part.settings.timeline.clear();
  part.tree = job.tree.among(ranks);
  part.place = find_place(
      part.tree, static_cast<int>(std::ranges::find(ranks, job.place.rank) - ranks.begin()));
  part.is_guest = part.is_subgroup = true;
  return part;
}

}  // namespace halay
