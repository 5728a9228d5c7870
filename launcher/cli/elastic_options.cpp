#include "launcher/cli/elastic_options.h"

#include <algorithm>
#include <initializer_list>
#include <string_view>

#include "launcher/base/failure.h"
#include "launcher/cli/options.h"
#include "launcher/cli/seconds.h"
#include "support/text.h"

namespace halay::launcher {
namespace {

// The last value of the flag with this key in the config file, or null.
const FlagValue* last_value(const std::vector<FlagValue>& values, std::string_view key) {
  const FlagValue* last = nullptr;
  for (const FlagValue& given : values) {
    if (given.definition->key == key) last = &given;
  }
  return last;
}

std::optional<int> count_from(const FlagValue* given, int least, int most) {
  if (given == nullptr) return std::nullopt;
  const std::optional<int> count = whole_number(given->value);
  if (count && *count >= least && *count <= most) return count;
  throw Failure(kUsage, concat(given->source, " is ", quote(given->value),
                               ", but must be a whole number from ", least, " to ", most));
}

std::optional<Duration> seconds_from(const FlagValue* given,
                                     std::initializer_list<const char*> variables) {
  if (given == nullptr) return read_seconds("", std::nullopt, variables, /*allows_zero=*/false);
  return parse_seconds(given->source, given->value, /*allows_zero=*/false);
}

std::optional<ElasticOptions::Cooldown> cooldown_from(const FlagValue* given) {
  if (given == nullptr) return std::nullopt;
  const StringList ends = split(given->value, ", ");
  if (ends.size() != 2) {
    throw Failure(kUsage, concat(given->source, " is ", quote(given->value),
                                 ", but must be two numbers of seconds, MIN and MAX"));
  }
  const Duration least = parse_seconds("MIN of " + given->source, ends[0], /*allows_zero=*/false);
  const Duration most = parse_seconds("MAX of " + given->source, ends[1], /*allows_zero=*/false);
  if (least > most) {
    throw Failure(kUsage,
                  concat(given->source, " is ", quote(given->value), ", but MIN is above MAX"));
  }
  return ElasticOptions::Cooldown{least, most};
}

void refuse_mpi(const std::vector<FlagValue>& values, const Options& options) {
  if (options.controller == Controller::Direct) return;  // mpirun's options get a note then.
  std::string source;
  if (!options.binding_args.empty()) source = "--binding-args";
  if (!options.mpi_args.empty()) source = "--mpi-args";
  if (options.controller == Controller::Mpi) source = last_value(values, "controller")->source;
  if (source.empty()) return;
  throw Failure(kUsage, concat(source,
                               " asks for MPI, but an elastic job runs without it, since "
                               "mpirun ends a job that has lost a host"));
}

long slots_in(const std::vector<Host>& hosts) {
  long slots = 0;
  for (const Host& host : hosts) slots += host.slots;
  return slots;
}

// Completes and checks min <= np <= max.
void read_sizes(const std::vector<FlagValue>& values, Options& options, ElasticOptions& elastic) {
  const FlagValue* least = last_value(values, "elastic.min_np");
  const FlagValue* most = last_value(values, "elastic.max_np");
  const std::optional<int> min_np = count_from(least, 1, kMostRanks);
  elastic.max_np = count_from(most, 1, kMostRanks).value_or(kMostRanks);
  const auto refuse_above = [](const std::string& name, long value, const std::string& limit_name,
                               long limit) {
    if (value <= limit) return;
    throw Failure(kUsage,
                  concat(name, " is ", value, ", which is more than ", limit_name, ", ", limit));
  };
  if (min_np && most != nullptr) refuse_above(least->source, *min_np, most->source, elastic.max_np);

  const long slots = slots_in(options.hosts);
  if (slots > 0) {
    refuse_above("-np", options.ranks, "the hosts' slots", slots);
    if (min_np) refuse_above(least->source, *min_np, "the hosts' slots", slots);
  }
  if (options.ranks == 0) options.ranks = static_cast<int>(std::min<long>(slots, elastic.max_np));
  if (options.ranks == 0) {
    if (!min_np)
      throw Failure(kUsage, "an elastic job needs -np, the number of ranks to start with");
    options.ranks = *min_np;
  }
  if (min_np) refuse_above(least->source, *min_np, "-np", options.ranks);
  if (most != nullptr) refuse_above("-np", options.ranks, most->source, elastic.max_np);
  elastic.min_np = min_np.value_or(options.ranks);
}

}  // namespace

bool asks_for_elastic_job(const std::vector<FlagValue>& values) {
  return last_value(values, "elastic.min_np") != nullptr ||
         last_value(values, "elastic.host_discovery_script") != nullptr;
}

void read_elastic_options(const std::vector<FlagValue>& values, Options& options) {
  refuse_mpi(values, options);
  options.controller = Controller::Direct;

  ElasticOptions elastic;
  if (const FlagValue* script = last_value(values, "elastic.host_discovery_script")) {
    if (split(script->value, " \t\r\n").empty())
      throw Failure(kUsage, script->source + " is empty, but must be a file or a shell command");
    if (!options.hosts.empty())
      throw Failure(kUsage, script->source + " names the hosts, so leave out -H and --hostfile");
    elastic.discovery_script = script->value;
  }
  read_sizes(values, options, elastic);

  const FlagValue* slots = last_value(values, "elastic.slots_per_host");
  elastic.slots_per_host = count_from(slots, 1, kMostSlots);
  if (slots != nullptr && elastic.discovery_script.empty())
    options.notes.push_back(slots->source + " has no effect without --host-discovery-script.");
  elastic.reset_limit = count_from(last_value(values, "elastic.reset_limit"), 0, 1'000'000'000);
  elastic.cooldown = cooldown_from(last_value(values, "elastic.blacklist_cooldown_range"));
  elastic.timeout = seconds_from(last_value(values, "elastic.timeout"),
                                 {"HALAY_ELASTIC_TIMEOUT", "HOROVOD_ELASTIC_TIMEOUT"})
                        .value_or(elastic.timeout);

  // These two are names for one thing, so the later counts, and the command line beats the file.
  const FlagValue* silence = nullptr;
  for (const FlagValue& given : values) {
    const std::string_view key = given.definition->key;
    if (key == "elastic.silence_timeout" || key == "library_options.gloo_timeout_seconds")
      silence = &given;
  }
  elastic.silence_timeout =
      seconds_from(silence, {"HALAY_SILENCE_TIMEOUT", "HOROVOD_GLOO_TIMEOUT_SECONDS"})
          .value_or(elastic.silence_timeout);
  options.elastic = elastic;
}

}  // namespace halay::launcher
