#include "launcher/elastic/loop/launch_elastic.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <iostream>

#include "launcher/elastic/loop/elastic_job.h"
#include "launcher/hosts/network.h"
#include "launcher/job/preparation.h"
#include "launcher/job/spawner_choice.h"
#include "launcher/spawn/direct/daemon_start.h"
#include "runtime/core/resources.h"
#include "support/text.h"

namespace halay::launcher {
namespace {

Rules rules_of(const Options& options) {
  Rules rules{*options.elastic, options.ranks, options.start_timeout, options.grace_period,
              options.verbose};
  // Without --max-np, further slots of a fixed list are spares.
  if (rules.has_fixed_hosts() && rules.max_np == kMostRanks) rules.max_np = rules.np;
  return rules;
}

// Its ranks are those that -np asks for, and its hosts have all of their slots.
Plan plan_of(Options options, const Rules& rules) {
  if (!rules.has_fixed_hosts()) options.hosts = {{"localhost", rules.np}};
  Plan plan = plan_without_mpi(options);
  if (!rules.has_fixed_hosts()) {
    plan.method = Plan::Method::Ssh;
    plan.hosts.clear();
  } else if (options.hosts.empty() && plan.method == Plan::Method::Local) {
    plan.hosts.front().slots = rules.max_np;
  } else {
    options.ranks = 0;
    const Plan whole = plan_without_mpi(options);
    plan.method = whole.method;
    plan.hosts = whole.hosts;
  }
  return plan;
}

std::string describe(const Options& options, const Rules& rules, const Plan& plan) {
  const std::string most = rules.max_np == kMostRanks ? "or more" : concat("to ", rules.max_np);
  StringList lines{concat("an elastic job of ", rules.min_np, ' ', most,
                          " ranks, which starts once it has ", counted(rules.np, "slot"))};
  if (!rules.has_fixed_hosts()) lines.push_back("the hosts come from: " + rules.discovery_script);
  for (const Host& host : plan.hosts)
    lines.push_back(host.name + ": " + counted(host.slots, "slot"));
  lines.push_back("without MPI, each rank runs: " + with_settings(plan, options.command));
  const Login login = login_for(plan);
  for (const Host& host : plan.hosts) {
    if (!is_this_host(host.name)) lines.push_back(for_shell(login.daemon_command(host.name)));
  }
  if (!rules.has_fixed_hosts()) lines.push_back(for_shell(login.daemon_command("HOST")));
  return join(lines, "\n");
}

}  // namespace

int launch_elastic_job(const Options& options) {
  const long open_files = tidy_inheritance();
  leave_enclosing_job();
  const Rules rules = rules_of(options);
  const Plan plan = plan_of(options, rules);
  for (const auto& [name, value] : plan.settings) setenv(name.c_str(), value.c_str(), 1);
  const Settings settings = read_settings();
  if (options.dry_run) {
    std::cout << describe(options, rules, plan) << '\n';
    return EXIT_SUCCESS;
  }
  if (std::ranges::any_of(plan.hosts, is_this_host, &Host::name))
    find_program(options.command.front());
  const int for_each_rank = plan.output.folder.empty() ? 1 : 3;
  const auto hosts = static_cast<int>(plan.hosts.size());
  if (const auto problem = lack_of_descriptors(24 + for_each_rank * rules.np + 2 * hosts))
    throw Failure(EXIT_FAILURE, *problem);
  if (options.verbose) tell_user(describe(options, rules, plan));

  Hub hub(/*ranks=*/0, plan.method != Plan::Method::Local);
  setenv(kTerminalVariable, isatty(STDOUT_FILENO) != 0 ? "1" : "0", 1);
  const SupervisorConfig config{.version = HALAY_VERSION,
                                .ticket = ticket_of(hub),
                                .folder = plan.folder,
                                .network = {},
                                .liveness = {rules.silence_timeout},
                                .start_timeout = options.start_timeout,
                                .grace_period = options.grace_period,
                                .window = Relay::window_for(plan.host_of_rank.size()),
                                .open_files = open_files,
                                .has_caller = options.has_caller,
                                .variables = {"WORLD_SIZE"},  // No value would stay true.
                                .defaults = {}};
  return ElasticJob(rules, plan, hub,
                    {login_for(plan), supervisor_command(options), config, options.interfaces,
                     options.verbose},
                    settings.timeline, options.has_caller)
      .run();
}

}  // namespace halay::launcher
