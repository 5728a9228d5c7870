#include "launcher/cli/options.h"

#include <iostream>
#include <utility>

#include "launcher/base/failure.h"
#include "launcher/cli/horovod_flags.h"
#include "launcher/cli/input_file.h"
#include "launcher/cli/seconds.h"
#include "runtime/core/launch_environment.h"
#include "support/command_line.h"
#include "support/text.h"

namespace halay::launcher {
namespace {

// The groups whose options make no sense without a job to launch.
constexpr const char *kHostsGroup = "Hosts", *kOutputGroup = "Output";

std::vector<cli::Option> horovod_options(std::vector<FlagValue>& values, bool elastic) {
  std::vector<cli::Option> options;
  for (const HorovodFlag& definition : horovod_flags()) {
    if ((definition.action == HorovodFlag::Action::Elastic) != elastic) continue;
    const bool is_switch = definition.value == HorovodFlag::Value::Switch;
    const bool is_range = definition.value == HorovodFlag::Value::Range;
    const char* label = definition.value == HorovodFlag::Value::Text ? "TEXT" : "N";
    if (is_range) label = "MIN MAX";
    const bool has_effect = elastic || definition.action == HorovodFlag::Action::Sets ||
                            definition.action == HorovodFlag::Action::Chooses;
    bool turns_on = true, is_first = true;
    for (std::string flag : split(definition.flags, ",")) {
      if (flag.starts_with('!')) {
        flag.erase(0, 1);
        turns_on = false;
        is_first = true;
      }
      const std::string state = turns_on ? "1" : "0";
      const auto take = [=, &values, &definition](const std::string& value) {
        values.push_back({&definition, is_switch ? state : value, flag});
      };
      const bool is_shown = has_effect && std::exchange(is_first, false);
      const std::string help = concat(turns_on ? "" : "Do not: ", definition.text);
      options.push_back({flag, {is_switch ? "" : label, take}, is_shown ? help : ""});
      options.back().takes_pair = is_range;
    }
  }
  return options;
}

// An empty value counts as none, so that a script can say -H "$HOSTS".
cli::Target optional_text(std::optional<std::string>& target, const char* label) {
  return cli::store(target, label, [](const std::string& word) {
    return word.empty() ? std::nullopt : std::optional(word);
  });
}

cli::Result parse_or_fail(const cli::Program& program, const StringList& arguments) {
  try {
    return cli::parse(program, arguments);
  } catch (const cli::UsageError& error) {
    throw Failure(kUsage, error.what());
  }
}

}  // namespace

std::optional<Options> parse_options(const StringList& arguments) {
  Options options;
  std::optional<std::string> list, hostfile, config, identity, timeout, grace;
  std::optional<int> port;
  bool no_bind = false, no_tags = false, tcp = false;
  std::vector<FlagValue> flags;
  const std::vector<cli::Option> general{
      {"-np,-n,--num-proc", cli::number(options.ranks, 1, kMostRanks),
       "Start this many ranks; may exceed the cores"},
      {"--config-file", optional_text(config, "FILE"), "Take settings from horovodrun's YAML file"},
      {"--no-bind", cli::flag(no_bind), "Share the cores by thread counts only, not by affinity"},
      {"--verbose", cli::flag(options.verbose), "Show the commands, and each rank's cores"},
      {"-cb,--check-build", cli::flag(options.check_build),
       "List what is built, and the GPUs found"}};
  const auto add_interfaces = [&](const std::string& names) {
    append(options.interfaces, split(names, ", "));
  };
  const std::vector<cli::Option> hosts{
      {"-H,--hosts",
       optional_text(list, "LIST"),
       "Hosts and their slots: node1:4,node2:4",
       {"--hostfile"}},
      {"-hostfile,--hostfile", optional_text(hostfile, "FILE"),
       "Hosts in a file, as lines: node1 slots=4"},
      {"--dry-run", cli::flag(options.dry_run), "Only show each rank's host and the commands"},
      {"-p,--ssh-port", cli::number(port, 1, 65535), "The port of ssh on all hosts"},
      {"-i,--ssh-identity-file", optional_text(identity, "FILE"), "The private key for ssh"},
      {"--network-interfaces,--network-interface",
       {"LIST", add_interfaces},
       "Use only these between hosts: eth0,eth1"},
      {"--tcp", cli::flag(tcp), "Keep NCCL off InfiniBand"},
      {"--start-timeout", optional_text(timeout, "N"),
       "Seconds that each stage of the start may take. Default: 30"},
      {"--grace-period", optional_text(grace, "N"),
       "Seconds for ranks to save after a signal or a failure. Default: 30"},
      {.names = "--mpi-args",
       .target = cli::text(options.mpi_args, "TEXT"),
       .help = "More options for mpirun",
       .takes_options = true},
      {.names = "--binding-args",
       .target = cli::text(options.binding_args, "TEXT"),
       .help = "mpirun's options for mapping and binding",
       .takes_options = true}};
  const std::vector<cli::Option> output{
      {"--output-filename", cli::text(options.output.folder, "DIR"),
       "Also write DIR/rank.N/stdout and stderr"},
      {"-prefix-timestamp,--prefix-output-with-timestamp", cli::flag(options.output.timestamps),
       "Start each line with the time"},
      {"--no-tag-output", cli::flag(no_tags),
       "Pass the output on as it is, without ranks' numbers"}};
  const cli::Program program{
      .name = "halayrun",
      .description =
          "Starts a Halay job, or without -np wraps one rank that mpirun or srun started.",
      .groups = {{"Options", general},
                 {kHostsGroup, hosts},
                 {kOutputGroup, output},
                 {"Elastic training", horovod_options(flags, /*elastic=*/true)},
                 {"Settings", horovod_options(flags, /*elastic=*/false)}},
      .operands = {.label = "PROGRAM [ARGS...]", .words = &options.command, .end_options = true},
      .version = HALAY_VERSION,
      .footer =
          "horovodrun's other flags are accepted with a note if they have no meaning here, and "
          "refused if they ask for jsrun."};

  const cli::Result parsed = parse_or_fail(program, arguments);
  if (!parsed.answer.empty()) {
    std::cout << parsed.answer << std::flush;
    return std::nullopt;
  }
  if (options.check_build) return options;

  std::vector<FlagValue> values;
  if (config) values = read_config_file(*config, options.notes);
  values.insert(values.end(), flags.begin(), flags.end());
  const bool is_elastic = asks_for_elastic_job(values);
  options.settings = settings_from_flags(values, is_elastic, options.notes);
  options.controller = controller_from_flags(values);
  if (tcp) options.settings["NCCL_IB_DISABLE"] = "1";
  if (options.command.empty())
    throw Failure(kUsage, "no program to run; try halayrun -np 2 ./train");

  options.bind = !no_bind;
  options.launches = options.ranks > 0 || list || hostfile || is_elastic;
  if (!options.launches) {
    for (const auto& [name, group] : parsed.given) {
      if (group != kHostsGroup && group != kOutputGroup) continue;
      throw Failure(kUsage, name + " needs -np; without that, halayrun only wraps one rank");
    }
    return options;
  }
  if (list) options.hosts = parse_host_list(*list);
  if (hostfile) options.hosts = parse_hostfile(read_text(*hostfile, "hostfile"), *hostfile);
  if (port) append(options.ssh_options, {"-p", std::to_string(*port)});
  if (identity) append(options.ssh_options, {"-i", *identity});
  options.output.tags = !no_tags;
  options.start_timeout =
      read_seconds("--start-timeout", timeout, {"HALAY_START_TIMEOUT", "HOROVOD_START_TIMEOUT"},
                   /*allows_zero=*/false)
          .value_or(options.start_timeout);
  options.grace_period =
      read_seconds("--grace-period", grace, {"HALAY_GRACE_PERIOD"}, /*allows_zero=*/true)
          .value_or(options.grace_period);
  if (is_elastic) read_elastic_options(values, options);
  return options;
}

}  // namespace halay::launcher
