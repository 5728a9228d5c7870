#include "launcher/cli/options.h"

#include <CLI/CLI.hpp>

#include <algorithm>
#include <array>
#include <map>
#include <utility>

#include "launcher/base/failure.h"
#include "launcher/cli/horovod_flags.h"
#include "launcher/cli/input_file.h"
#include "runtime/core/launch_environment.h"
#include "support/text.h"

namespace halay::launcher {
namespace {

// The groups whose options make no sense without a job to launch.
constexpr const char *kHostsGroup = "Hosts", *kOutputGroup = "Output";

// CLI11 has no long names with one dash.
constexpr auto kAliases = std::to_array<std::pair<const char*, const char*>>(
    {{"-np", "--num-proc"},
     {"-n", "--num-proc"},
     {"-cb", "--check-build"},
     {"-hostfile", "--hostfile"},
     {"-prefix-timestamp", "--prefix-output-with-timestamp"}});

struct Help final : CLI::Formatter {
  std::string make_usage(const CLI::App* /*app*/, std::string /*name*/) const override {
    return "Usage: halayrun [OPTIONS] PROGRAM [ARGS...]\n";
  }

  std::string make_option_desc(const CLI::Option* option) const override {
    for (const auto& [alias, full] : kAliases) {
      if (option->check_name(full)) return concat("Or ", alias, ". ", option->get_description());
    }
    return option->get_description();
  }
};

void add_horovod_flags(CLI::App& app, std::vector<FlagValue>& values) {
  for (const HorovodFlag& definition : horovod_flags()) {
    bool turns_on = true, is_first = true;
    for (std::string flag : split(definition.flags, ",")) {
      if (flag.starts_with('!')) {
        flag.erase(0, 1);
        turns_on = false;
        is_first = true;
      }
      const auto choose = [&values, &definition, flag](const std::string& value) {
        values.push_back({&definition, value, flag});
      };
      const std::string help = concat(turns_on ? "" : "Do not: ", definition.text);
      CLI::Option* option = nullptr;
      if (definition.value == HorovodFlag::Value::Switch) {
        option = app.add_flag_callback(flag, [=] { choose(turns_on ? "1" : "0"); }, help);
      } else {
        option = app.add_option_function<std::string>(flag, choose, help);
        option->type_name(definition.value == HorovodFlag::Value::Text ? "TEXT" : "N");
      }
      const bool is_shown =
          definition.action == HorovodFlag::Action::Sets && std::exchange(is_first, false);
      option->trigger_on_parse()->group(is_shown ? "Settings" : "");
    }
  }
}

// CLI11 would read "010" as octal.
CLI::Validator number_up_to(int most) {
  return {[most](std::string& text) -> std::string {
            const int number = whole_number(text).value_or(0);
            if (number < 1 || number > most)
              return concat(quote(text), " is not in range 1 to ", most);
            text = std::to_string(number);
            return {};
          },
          ""};
}

// horovodrun takes any start of a long name that fits no other option.
std::pair<std::string, const CLI::Option*> find_option(const CLI::App& app,
                                                       const std::string& name) {
  for (const auto& [alias, full] : kAliases) {
    if (name == alias) return {full, app.get_option(full)};
  }
  std::map<const CLI::Option*, std::string> fits;
  for (const CLI::Option* option : app.get_options()) {
    if (option->check_name(name)) return {name, option};
    for (const std::string& full : option->get_lnames()) {
      if (name.size() > 2 && ("--" + full).starts_with(name)) fits.emplace(option, "--" + full);
    }
  }
  if (fits.size() == 1) return {fits.begin()->second, fits.begin()->first};
  StringList names;
  for (const auto& fit : fits) names.push_back(fit.second);
  std::ranges::sort(names);
  throw Failure(kUsage, names.empty() ? "unknown option " + name + "; see halayrun --help"
                                      : name + " could be " + join(names, " or "));
}

// Moves the options out of `words`, each with its full name and its value as the next word.
StringList take_options(const CLI::App& app, StringList& words) {
  StringList options;
  auto word = words.begin();
  for (; word != words.end() && word->starts_with('-') && *word != "--"; ++word) {
    std::size_t end = word->find('='), value = end + 1;
    if (word->size() > 2 && std::string_view("Hpi").find((*word)[1]) != std::string::npos &&
        end != 2 && !word->starts_with("-prefix")) {
      end = 2;  // As in -p2222.
      value = 2;
    }
    const auto [name, option] = find_option(app, word->substr(0, end));
    options.push_back(name);
    if (option->get_expected_max() == 0) {
      if (end != std::string::npos) throw Failure(kUsage, name + " takes no value");
    } else if (end != std::string::npos) {
      options.push_back(word->substr(value));
    } else {
      if (++word == words.end()) throw Failure(kUsage, *std::prev(word) + " needs a value");
      options.push_back(*word);
    }
  }
  words.erase(words.begin(), word != words.end() && *word == "--" ? word + 1 : word);
  return options;
}

// The value of `flag`, or else of the first of `variables` that is set.
std::optional<Duration> read_seconds(const char* flag, std::optional<std::string> text,
                                     std::initializer_list<const char*> variables,
                                     bool allows_zero) {
  const char* source = flag;
  for (const char* name : variables) {
    if (text || !any_is_set({name})) continue;
    source = name;
    text = variable(name);
  }
  if (!text) return std::nullopt;
  char* end = nullptr;
  const double seconds = std::strtod(text->c_str(), &end);
  if (!text->empty() && *end == '\0' && (allows_zero ? seconds >= 0 : seconds > 0) &&
      seconds <= 1e6)
    return std::chrono::ceil<Duration>(std::chrono::duration<double>(seconds));
  throw Failure(kUsage, concat(source, " is ", quote(*text), ", but must be a number of seconds ",
                               allows_zero ? "from 0" : "above 0,", " up to 1000000"));
}

}  // namespace

std::optional<Options> parse_options(const StringList& arguments) {
  CLI::App app("Starts a Halay job, or without -np wraps one rank that mpirun or srun started.",
               "halayrun");
  app.formatter(std::make_shared<Help>());
  app.footer(
      "horovodrun's other flags are accepted with a note if they have no meaning here, and refused "
      "if they ask for Gloo, jsrun or elastic training.");
  app.option_defaults()->take_last();
  app.set_version_flag("-v,--version", "halayrun " HALAY_VERSION);

  Options options;
  std::optional<std::string> list, hostfile, config, identity, timeout, grace;
  std::optional<int> port;
  bool no_bind = false, no_tags = false, tcp = false;
  std::vector<FlagValue> flags;
  app.add_option("--num-proc", options.ranks, "Start this many ranks; may exceed the cores")
      ->transform(number_up_to(kMostRanks))
      ->type_name("N");
  app.add_option("--config-file", config, "Take settings from horovodrun's YAML file")
      ->type_name("FILE");
  app.add_flag("--no-bind", no_bind, "Share the cores by thread counts only, not by affinity");
  app.add_flag("--verbose", options.verbose, "Show the mpirun command, and each rank's cores");
  app.add_flag("--check-build", options.check_build, "List what is built, and the GPUs found");

  app.option_defaults()->group(kHostsGroup);
  CLI::Option* hosts = app.add_option("-H,--hosts", list, "Hosts and their slots: node1:4,node2:4");
  app.add_option("--hostfile", hostfile, "The same in a file, as lines: node1 slots=4")
      ->excludes(hosts)
      ->type_name("FILE");
  app.add_flag("--dry-run", options.dry_run, "Only show each rank's host and the mpirun command");
  app.add_option("-p,--ssh-port", port, "The port of ssh on all hosts")
      ->transform(number_up_to(65535))
      ->type_name("N");
  app.add_option("-i,--ssh-identity-file", identity, "The private key for ssh")->type_name("FILE");
  app.add_option("--network-interfaces,--network-interface", options.interfaces,
                 "Use only these between hosts: eth0,eth1")
      ->allow_extra_args(false)
      ->take_all();
  app.add_flag("--tcp", tcp, "Keep NCCL off InfiniBand");
  app.add_option("--start-timeout", timeout, "Seconds for each stage of the start; 30 by default")
      ->type_name("N");
  app.add_option("--grace-period", grace,
                 "Seconds for ranks to save after a signal or a failure; 30 by default")
      ->type_name("N");
  app.add_option("--mpi-args", options.mpi_args, "More options for mpirun");
  app.add_option("--binding-args", options.binding_args,
                 "mpirun's options for mapping and binding");

  app.option_defaults()->group(kOutputGroup);
  app.add_option("--output-filename", options.output.folder,
                 "Also write DIR/rank.N/stdout and stderr")
      ->type_name("DIR");
  app.add_flag("--prefix-output-with-timestamp", options.output.timestamps,
               "Start each line with the time");
  app.add_flag("--no-tag-output", no_tags, "Pass the output on as it is, without ranks' numbers");
  add_horovod_flags(app, flags);

  options.command = arguments;
  StringList words = take_options(app, options.command);
  try {
    std::ranges::reverse(words);
    app.parse(words);
  } catch (const CLI::ParseError& error) {
    if (error.get_exit_code() != 0) throw Failure(kUsage, error.what());
    app.exit(error);
    return std::nullopt;
  }
  if (options.check_build) return options;

  std::vector<FlagValue> values;
  if (config) values = read_config_file(*config, options.notes);
  values.insert(values.end(), flags.begin(), flags.end());
  options.settings = settings_from_flags(values, options.notes);
  if (tcp) options.settings["NCCL_IB_DISABLE"] = "1";
  if (options.command.empty())
    throw Failure(kUsage, "no program to run; try halayrun -np 2 ./train");

  options.bind = !no_bind;
  options.launches = options.ranks > 0 || list || hostfile;
  if (!options.launches) {
    for (const CLI::Option* option : app.parse_order()) {
      if (option->get_group() != kHostsGroup && option->get_group() != kOutputGroup) continue;
      throw Failure(kUsage,
                    option->get_name() + " needs -np; without that, halayrun only wraps one rank");
    }
    return options;
  }
  if (list) options.hosts = parse_host_list(*list);
  if (hostfile) options.hosts = parse_hostfile(read_text(*hostfile, "hostfile"), *hostfile);
  if (port) append(options.ssh_options, {"-p", std::to_string(*port)});
  if (identity) append(options.ssh_options, {"-i", *identity});
  options.interfaces = split(join(options.interfaces, ","), ", ");
  options.output.tags = !no_tags;
  options.start_timeout =
      read_seconds("--start-timeout", timeout, {"HALAY_START_TIMEOUT", "HOROVOD_START_TIMEOUT"},
                   /*allows_zero=*/false)
          .value_or(options.start_timeout);
  options.grace_period =
      read_seconds("--grace-period", grace, {"HALAY_GRACE_PERIOD"}, /*allows_zero=*/true)
          .value_or(options.grace_period);
  return options;
}

}  // namespace halay::launcher
