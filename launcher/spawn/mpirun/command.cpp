#include "launcher/spawn/mpirun/command.h"

#include <algorithm>
#include <cctype>
#include <filesystem>

#include "launcher/base/failure.h"
#include "launcher/hosts/network.h"
#include "launcher/hosts/ssh.h"
#include "launcher/spawn/mpirun/mpi_args.h"
#include "launcher/supervise/supervisor_config.h"
#include "runtime/core/launch_environment.h"
#include "support/text.h"

namespace halay::launcher {
namespace {

// Open MPI 4 puts all arguments into one variable, and Linux limits that to 128 KiB.
constexpr std::size_t kMostCommandBytes = 120'000;

// mpirun passes these on, or sets them, by itself.
bool is_mpiruns_own(const std::string& name) {
  return name.starts_with("OMPI_") || name.starts_with("PMIX_") || name.starts_with("PRTE_");
}

// mpirun could take another name for an option, or hand it to a shell.
bool is_word(const std::string& name) {
  const auto is_harmless = [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '_' || c == '.' || c == '-';
  };
  return !name.empty() && name.front() != '-' && std::ranges::all_of(name, is_harmless);
}

// mpirun writes MCA parameters into the command for each host's shell, in double quotes.
bool is_shell_code(const std::string& text) {
  return text.find_first_of("$`\"\\!\n") != std::string::npos;
}

bool is_unsafe_parameter(const Variables::value_type& entry) {
  return entry.first.find("_MCA_") == 4 && (!is_plain(entry.first) || is_shell_code(entry.second));
}

void refuse_shell_code(const StringList& words) {
  for (std::size_t i = 0; i < words.size(); ++i) {
    const bool is_name = i > 0 && words[i - 1].ends_with("mca");
    const bool is_safe = is_name ? is_plain(words[i]) : !is_shell_code(words[i]);
    if (is_safe) continue;
    throw Failure(kUsage, concat("mpirun would hand ", quote(words[i]),
                                 " to the other hosts' shells as code; "
                                 "set it as a variable instead, as in OMPI_MCA_name=value"));
  }
}

Command mpirun_command(const Options& options, const MpiInstallation& mpi, const MpiArgs& extra,
                       const Plan& plan) {
  Command words{mpi.mpirun};
  const auto add = [&](const std::string& option, const StringList& values = {}) {
    if (extra.given.contains(option)) return;
    words.push_back("--" + option);
    append(words, values);
  };
  const bool is_old = mpi.major_version < 5;
  const auto set = [&](const std::string& in_4, const std::string& in_5, const std::string& value) {
    if (extra.given.contains(in_4) || extra.given.contains(in_5)) return;
    append(words, {is_old ? "--mca" : "--prtemca", is_old ? in_4 : in_5, value});
  };

  // Open MPI 4 would begin with this host, wherever it stands in the list.
  const bool is_in_sequence = is_old && plan.hosts.size() > 1 && !plan.moves_ranks;
  StringList hosts;
  for (const Host& host : plan.hosts) {
    // Slurm knows this host by its name only.
    const bool is_slurms =
        plan.method == Plan::Method::Slurm && lower_case(host.name) != "localhost";
    const std::string name = is_slurms ? host.name : name_for_mpirun(host.name);
    append(hosts, is_in_sequence ? StringList(host.slots, name)
                                 : StringList{concat(name, ':', host.slots)});
  }
  append(words, {"-np", std::to_string(plan.host_of_rank.size()), "-H", join(hosts, ",")});
  add("allow-run-as-root");
  add("oversubscribe");
  if (options.binding_args.empty()) add("bind-to", {"none"});
  if (is_in_sequence || (options.binding_args.empty() && !extra.moves_ranks))
    add("map-by", {is_in_sequence ? "seq" : "slot"});
  if (plan.method != Plan::Method::Slurm && any_is_set({"SLURM_JOB_ID", "SLURM_JOBID"})) {
    set("ras", "ras", "^slurm");
    set("plm", "plm", "^slurm");
  }
  Variables all = plan.variables;
  all.merge(environment());
  if (plan.method == Plan::Method::Ssh) {
    refuse_shell_code(extra.words);
    set("plm_rsh_agent", "plm_ssh_agent", agent_for_mpirun(plan.ssh));
    // From this host only, as the hosts need not be able to log in to each other.
    set("plm_rsh_no_tree_spawn", "plm_ssh_no_tree_spawn", "1");
    if (plan.hosts.size() > 128)
      set("plm_rsh_num_concurrent", "plm_ssh_num_concurrent", std::to_string(plan.hosts.size()));
    set("orte_keep_fqdn_hostnames", "prte_keep_fqdn_hostnames", "1");
    if (is_old) set("regx", "regx", "naive");  // The default garbles some lists of names.
    if (std::ranges::any_of(all, is_unsafe_parameter))
      set("plm_rsh_pass_environ_mca_params", "plm_ssh_pass_environ_mca_params", "0");
  }
  append(words, extra.words);

  if (plan.method != Plan::Method::Local) {
    all.insert(plan.settings.begin(), plan.settings.end());
    all.insert({{SupervisorConfig::kVariable, ""}, {kTerminalVariable, ""}});
    for (const auto& [name, value] : all) {
      const bool is_wanted = is_forwarded(name) && is_word(name) && !is_mpiruns_own(name);
      if (is_wanted || extra.exports.contains(name)) append(words, {"-x", name});
    }
  }
  append(words, {own_path(), "--rank"});
  if (!options.bind) words.emplace_back("--no-bind");
  StringList program = options.command;
  std::ranges::transform(program, program.begin(), encode);
  if (join(program, " ").size() > kMostCommandBytes) {
    throw Failure(kUsage, concat("the program's arguments take more than ", kMostCommandBytes,
                                 " bytes, with three for each space or sign; put them in a file"));
  }
  append(words, program);
  return words;
}

}  // namespace

Plan make_plan(const Options& options, const MpiInstallation& mpi) {
  MpiArgs extra;
  extra.add(options.binding_args, "--binding-args");
  extra.add(options.mpi_args, "--mpi-args");
  Plan plan;
  choose_hosts(options, plan);
  plan.moves_ranks =
      plan.hosts.size() > 1 &&
      (extra.moves_ranks || (mpi.major_version < 5 && extra.given.contains("map-by")));
  plan.folder = std::filesystem::absolute(
      extra.folder.empty() ? std::filesystem::current_path() : std::filesystem::path(extra.folder));
  plan.ssh = remote_shell(options, extra.ssh_agent, extra.ssh_args);
  plan.settings = options.settings;
  plan.variables = extra.variables;
  plan.output = options.output;
  plan.output.timestamps |= extra.timestamps;
  plan.spawner_takes_input = extra.given.contains("stdin");
  plan.command = mpirun_command(options, mpi, extra, plan);
  return plan;
}

}  // namespace halay::launcher
