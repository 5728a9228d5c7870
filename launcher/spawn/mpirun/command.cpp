#include "launcher/spawn/mpirun/command.h"

#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <filesystem>
#include <thread>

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

Command remote_shell(const Options& options, const MpiArgs& extra) {
  const auto parameter = [](const std::string& given, const std::string& name) {
    std::string value = given;
    for (const char* stem : {"PRTE_MCA_plm_ssh_", "OMPI_MCA_plm_rsh_"}) {
      if (value.empty()) value = variable((stem + name).c_str());
    }
    return value;
  };
  const std::string agents = parameter(extra.ssh_agent, "agent");  // Open MPI's "ssh : rsh".
  Command ssh = split(agents.substr(0, agents.find(':')), " ");
  if (ssh.empty()) ssh = {"ssh"};
  append(ssh, options.ssh_options);
  append(ssh, split(parameter(extra.ssh_args, "args"), " "));
  // Last, since ssh takes the first value of each option.
  if (ssh[0] == "ssh" || ssh[0].ends_with("/ssh")) append(ssh, {"-x", "-o", "BatchMode=yes"});
  return ssh;
}

// Whether a variable goes to the other hosts. Those that describe this host or this shell do not,
// nor those that mpirun passes on or sets by itself.
bool is_forwarded(const std::string& name) {
  const auto is_word = [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '_' || c == '.' || c == '-';
  };
  if (name.empty() || name.front() == '-' || !std::ranges::all_of(name, is_word)) return false;
  for (const char* start : {"BASH_FUNC_", "OMPI_", "PMIX_", "PRTE_", "SLURM_", "SLURMD_", "SSH_"}) {
    if (name.starts_with(start)) return false;
  }
  for (const char* whole : {"_", "HOSTNAME", "OLDPWD", "HALAY_HOST_ID", "HOROVOD_HOST_ID"}) {
    if (name == whole) return false;
  }
  return !name.ends_with("CUDA_VISIBLE_DEVICES");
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
      if (is_forwarded(name) || extra.exports.contains(name)) append(words, {"-x", name});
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

MpiInstallation find_mpi() {
  // By default the one of the build, since another would start N worlds of one.
  MpiInstallation mpi{variable("HALAY_MPIRUN")};
  if (mpi.mpirun.empty()) mpi.mpirun = access(HALAY_MPIRUN, X_OK) == 0 ? HALAY_MPIRUN : "mpirun";
  mpi.mpirun = find_program(mpi.mpirun);
  CapturedProcess answer({mpi.mpirun, "--version"});
  while (!answer.advance()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  const std::string& text = answer.output();
  for (const std::string_view mark : {"(Open MPI) ", "(OpenRTE) "}) {
    if (const std::size_t at = text.find(mark); at != std::string::npos)
      mpi.major_version = static_cast<int>(std::strtol(&text[at + mark.size()], nullptr, 10));
  }
  if (mpi.major_version >= 4) return mpi;
  if (answer.advance() != 0)
    throw Failure(EXIT_FAILURE,
                  concat(mpi.mpirun, " --version fails: ", text.substr(0, text.find('\n'))));
  const bool is_hydra =
      text.find("HYDRA") != std::string::npos || text.find("Intel") != std::string::npos;
  throw Failure(kUsage, concat("halayrun launches through Open MPI 4.1 or 5, but ", mpi.mpirun,
                               is_hydra ? " is MPICH's or Intel's"
                                        : " says " + quote(text.substr(0, text.find('\n'))),
                               ".\nBuild Halay with Open MPI, or let this MPI launch: ", mpi.mpirun,
                               " -n N halayrun PROGRAM"));
}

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
  plan.ssh = remote_shell(options, extra);
  plan.settings = options.settings;
  plan.variables = extra.variables;
  plan.output = options.output;
  plan.output.timestamps |= extra.timestamps;
  plan.spawner_takes_input = extra.given.contains("stdin");
  plan.command = mpirun_command(options, mpi, extra, plan);
  return plan;
}

}  // namespace halay::launcher
