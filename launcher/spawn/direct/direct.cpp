#include "launcher/spawn/direct/direct.h"

#include <algorithm>
#include <filesystem>
#include <utility>

#include "launcher/hosts/network.h"
#include "launcher/hosts/probe.h"
#include "launcher/spawn/direct/daemon.h"
#include "launcher/spawn/direct/rank_variables.h"
#include "runtime/core/resources.h"
#include "support/text.h"

namespace halay::launcher {
namespace {

Plan plan_without_mpi(const Options& options) {
  Plan plan;
  plan.has_mpi = false;
  choose_hosts(options, plan);
  plan.folder = std::filesystem::current_path();
  plan.ssh = remote_shell(options);
  plan.settings = options.settings;
  plan.output = options.output;
  return plan;
}

// A step with all that the allocation has on its host, even if other steps use that too.
Login login_for(const Plan& plan) {
  if (plan.method != Plan::Method::Slurm) return {.shell = plan.ssh, .stays = true};
  return {.shell = {"srun", "--nodes=1", "--ntasks=1", "--ntasks-per-node=1", "--overlap",
                    "--whole", "--mpi=none", "--cpu-bind=none", "--export=ALL", "--chdir=/",
                    "--input=all", "--quiet"},
          .is_srun = true,
          .stays = true};
}

Command supervisor_command(const Options& options) {
  Command words{own_path(), "--rank"};
  if (!options.bind) words.emplace_back("--no-bind");
  // No shell reads these, so only a word that the supervisor would misread is encoded.
  for (const std::string& word : options.command) {
    const bool is_program = &word == options.command.data();
    words.push_back(is_program || word.starts_with('+') ? encode(word) : word);
  }
  return words;
}

StringList forwarded_variables() {
  StringList entries;
  for (const auto& [name, value] : environment()) {
    if (is_forwarded(name)) entries.push_back(concat(name, '=', value));
  }
  return entries;
}

// halayrun's end of one host's daemon.
struct HostDaemon {
  std::string host;
  std::vector<int> ranks;
  std::unique_ptr<CapturedProcess> process;
  bool has_ended = false;

  SpawnerMessage read_line(const std::string& line) const {
    StringList fact = find_fact(line);
    if (fact.empty()) return {concat(host, ": ", line, '\n')};
    fact.resize(3);
    SpawnerMessage message{.text = "", .was_terminated = fact[0] == "terminated"};
    if (const std::optional<int> rank = whole_number(fact[1]); rank && fact[0] == "exited")
      message.exited = {*rank, whole_number(fact[2]).value_or(1)};
    return message;
  }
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
      if (!daemon.process) {
        daemon.process = std::make_unique<CapturedProcess>(
            Command{own_path(), "--daemon", host.name}, CapturedProcess::Kind::Lasting);
        daemon.process->send("");
      } else if (!login_.is_srun) {
        order.variables = forwarded_variables();
      }
      // srun has taken the environment along before this one was set.
      append(order.variables, {concat(kTerminalVariable, '=', variable(kTerminalVariable)),
                               concat(SupervisorConfig::kVariable, '=', config.write())});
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
        messages.push_back(daemon.read_line(line));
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
