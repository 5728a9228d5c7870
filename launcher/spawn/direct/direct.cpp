#include "launcher/spawn/direct/direct.h"

#include <algorithm>
#include <utility>

#include "launcher/hosts/network.h"
#include "launcher/hosts/probe.h"
#include "launcher/spawn/direct/daemon.h"
#include "launcher/spawn/direct/daemon_start.h"
#include "launcher/spawn/direct/rank_variables.h"
#include "runtime/core/resources.h"
#include "support/text.h"

namespace halay::launcher {
namespace {

// halayrun's end of one host's daemon.
struct HostDaemon {
  std::string host;
  std::vector<int> ranks;
  std::unique_ptr<CapturedProcess> process;
  bool has_ended = false;
};

class Direct final : public Spawner {
 public:
  explicit Direct(const Options& options)
      : plan_(plan_without_mpi(options)),
        login_(login_for(plan_)),
        program_(options.command),
        supervisor_(supervisor_command(options)) {}

  const Plan& plan() const override { return plan_; }

  std::string describe() const override {
    StringList lines{"without MPI, each rank runs: " + with_settings(plan_, program_)};
    for (const Host& host : plan_.hosts) {
      if (!is_this_host(host.name)) lines.push_back(for_shell(login_.daemon_command(host.name)));
    }
    return join(lines, "\n");
  }

  std::optional<std::string> find_shortage(bool /*after_failure*/) const override {
    return lack_of_descriptors(
        static_cast<int>(16 + plan_.host_of_rank.size() + 2 * plan_.hosts.size()));
  }

  StringList check_hosts(const StringList& interfaces, Duration limit) override {
    if (plan_.method == Plan::Method::Local) return {};
    probed_ = probe_hosts(plan_.hosts, login_, interfaces, limit);
    return probed_.network;
  }

  void start(SupervisorConfig config) override {
    // One that fits may be meant for the ranks' scripts.
    if (variable("WORLD_SIZE") != std::to_string(plan_.host_of_rank.size()))
      config.variables.emplace_back("WORLD_SIZE");
    const std::vector<StringList> variables = variables_of_ranks(config.ticket.job, plan_.hosts);
    int next_rank = 0;
    for (const Host& host : plan_.hosts) {
      HostDaemon& daemon =
          daemons_.emplace_back(HostDaemon{host.name, {}, std::move(probed_.daemons[host.name])});
      HostOrder order{supervisor_, {}, {}};
      const bool is_remote = daemon.process != nullptr;
      if (!is_remote) {
        daemon.process = start_local_daemon(host.name);
      }
      order.variables = variables_for_daemon(config, is_remote && !login_.is_srun);
      for (int slot = 0; slot < host.slots; ++slot, ++next_rank) {
        daemon.ranks.push_back(next_rank);
        order.ranks.push_back({next_rank, variables[next_rank]});
      }
      daemon.process->send(order.write());
    }
  }

  void watch(Poller& poller) const override {
    for (const HostDaemon& daemon : daemons_) daemon.process->watch(poller);
  }

  std::vector<SpawnerMessage> receive() override {
    // A daemon on a lost host would never answer.
    const bool is_overdue = told_to_end_ && Clock::now() - *told_to_end_ > std::chrono::seconds(1);
    std::vector<SpawnerMessage> messages;
    for (HostDaemon& daemon : daemons_) {
      if (daemon.has_ended) continue;
      if (is_overdue) daemon.process->kill();
      const std::optional<int> code = daemon.process->advance();
      for (const std::string& line : daemon.process->take_lines())
        messages.push_back(read_daemons_line(daemon.host, line));
      daemon.has_ended = code.has_value();
      if (code.value_or(0) != 0 && !is_overdue)
        messages.push_back({.text = "", .without_daemon = daemon.ranks});
    }
    return messages;
  }

  std::optional<int> status() const override {
    if (std::ranges::all_of(daemons_, &HostDaemon::has_ended)) return 0;
    return std::nullopt;
  }

  void end() override {
    if (told_to_end_) return;
    told_to_end_ = Clock::now();
    for (const HostDaemon& daemon : daemons_) daemon.process->send("end");
  }

 private:
  Plan plan_;
  Login login_;
  Command program_, supervisor_;
  ProbedHosts probed_;
  std::vector<HostDaemon> daemons_;
  std::optional<Clock::time_point> told_to_end_;
};

}  // namespace

std::unique_ptr<Spawner> make_direct(const Options& options) {
  return std::make_unique<Direct>(options);
}

}  // namespace halay::launcher
