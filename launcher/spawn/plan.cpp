#include "launcher/spawn/plan.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

#include "launcher/base/failure.h"
#include "launcher/hosts/network.h"
#include "launcher/hosts/ssh.h"
#include "support/text.h"

namespace halay::launcher {
namespace {

std::string identity_of(const Host& host) {
  return lower_case(name_for_mpirun(host.name));
}

// Ranks fill the hosts in order, and all mentions of a host count at its first.
void place_ranks(std::vector<Host> entries, int wanted, const std::string& whose, Plan& plan) {
  const long slots = std::transform_reduce(entries.begin(), entries.end(), 0L, std::plus{},
                                           [](const Host& host) { return host.slots; });
  if (wanted > slots) {
    throw Failure(kUsage, concat("-np asks for ", counted(wanted, "rank"), ", but ", whose,
                                 " only ", counted(slots, "slot")));
  }
  const long ranks = wanted > 0 ? wanted : slots;
  if (ranks > kMostRanks)
    throw Failure(kUsage, concat(slots, " slots are more than ", kMostRanks, " ranks; give -np"));

  std::map<std::string, std::size_t> order;
  std::vector<std::vector<Host>> mentions;
  for (Host& entry : entries) {
    const auto [known, is_new] = order.emplace(identity_of(entry), order.size());
    if (is_new) mentions.emplace_back();
    mentions[known->second].push_back(std::move(entry));
  }
  for (const std::vector<Host>& same : mentions) {
    Host host{same.front().name, 0};
    for (const Host& entry : same) {
      const long count = std::min<long>(entry.slots, ranks - std::ssize(plan.host_of_rank));
      plan.host_of_rank.insert(plan.host_of_rank.end(), count, entry.name);
      host.slots += static_cast<int>(count);
    }
    if (host.slots > 0) plan.hosts.push_back(std::move(host));
  }
}

}  // namespace

void choose_hosts(const Options& options, Plan& plan) {
  const auto is_local = [](const Host& host) { return is_this_host(host.name); };
  std::vector<Host> allocation;
  if (!options.hosts.empty()) {
    place_ranks(options.hosts, options.ranks, "the hosts have", plan);
    try {
      allocation = slurm_hosts();
    } catch (const Failure&) {  // NOLINT(bugprone-empty-catch): ssh reaches the hosts then.
    }
  } else {
    allocation = slurm_hosts();
    if (std::ranges::all_of(allocation, is_local)) {
      // An allocation of only this host sets no limit, since it often has one task for all its
      // GPUs.
      place_ranks({{"localhost", options.ranks}}, options.ranks, "", plan);
    } else {
      place_ranks(allocation, options.ranks, "the Slurm allocation has", plan);
    }
  }

  std::set<std::string> allocated;
  for (const Host& host : allocation) allocated.insert(identity_of(host));
  const auto is_allocated = [&](const Host& host) { return allocated.contains(identity_of(host)); };
  if (std::ranges::all_of(plan.hosts, is_local)) return;
  plan.method =
      std::ranges::all_of(plan.hosts, is_allocated) ? Plan::Method::Slurm : Plan::Method::Ssh;
}

Command remote_shell(const Options& options, std::string agent, std::string arguments) {
  for (const char* stem : {"PRTE_MCA_plm_ssh_", "OMPI_MCA_plm_rsh_"}) {
    if (agent.empty()) agent = variable(concat(stem, "agent").c_str());
    if (arguments.empty()) arguments = variable(concat(stem, "args").c_str());
  }
  Command ssh = split(agent.substr(0, agent.find(':')), " ");  // Open MPI's "ssh : rsh".
  if (ssh.empty()) ssh = {"ssh"};
  append(ssh, options.ssh_options);
  append(ssh, split(arguments, " "));
  // Last, since ssh takes the first value of each option. A terminal would echo a daemon's input.
  if (ssh[0] == "ssh" || ssh[0].ends_with("/ssh")) append(ssh, {"-x", "-T", "-o", "BatchMode=yes"});
  return ssh;
}

bool is_forwarded(const std::string& name) {
  for (const char* start : {"BASH_FUNC_", "SLURM_", "SLURMD_", "SSH_"}) {
    if (name.starts_with(start)) return false;
  }
  for (const char* whole : {"_", "HOSTNAME", "OLDPWD", "HALAY_HOST_ID", "HOROVOD_HOST_ID"}) {
    if (name == whole) return false;
  }
  return !name.ends_with("CUDA_VISIBLE_DEVICES");
}

std::string with_settings(const Plan& plan, const Command& command) {
  std::string line;
  for (const auto& [name, value] : plan.settings)
    line += concat(name, '=', for_shell({value}), ' ');
  return line + for_shell(command);
}

std::string describe_ranks(const Plan& plan) {
  std::string text;
  if (plan.moves_ranks)
    text += "Your options for mpirun may place the ranks otherwise than this:\n";
  for (std::size_t rank = 0; rank < plan.host_of_rank.size(); ++rank)
    text += concat("rank ", rank, ": ", plan.host_of_rank[rank], '\n');
  return text;
}

}  // namespace halay::launcher
