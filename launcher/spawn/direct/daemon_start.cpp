#include "launcher/spawn/direct/daemon_start.h"

#include <filesystem>

#include "support/environment.h"
#include "support/text.h"

namespace halay::launcher {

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

std::unique_ptr<CapturedProcess> start_local_daemon(const std::string& host) {
  auto daemon = std::make_unique<CapturedProcess>(Command{own_path(), "--daemon", host},
                                                  CapturedProcess::Kind::Lasting);
  daemon->send("");
  return daemon;
}

StringList variables_for_daemon(const SupervisorConfig& config, bool lacks_environment) {
  StringList entries;
  for (const auto& [name, value] : environment()) {
    if (lacks_environment && is_forwarded(name)) entries.push_back(concat(name, '=', value));
  }
  // srun has taken the environment along before this one was set.
  append(entries, {concat(kTerminalVariable, '=', variable(kTerminalVariable)),
                   concat(SupervisorConfig::kVariable, '=', config.write())});
  return entries;
}

SpawnerMessage read_daemons_line(const std::string& host, const std::string& line) {
  StringList fact = find_fact(line);
  if (fact.empty()) return {concat(host, ": ", line, '\n')};
  fact.resize(3);
  SpawnerMessage message{.text = "", .was_terminated = fact[0] == "terminated"};
  if (const std::optional<int> rank = whole_number(fact[1]); rank && fact[0] == "exited")
    message.exited = {*rank, whole_number(fact[2]).value_or(1)};
  return message;
}

}  // namespace halay::launcher
