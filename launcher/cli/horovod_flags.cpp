#include "launcher/cli/horovod_flags.h"

#include <halay/error.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <filesystem>
#include <map>

#include "launcher/base/failure.h"
#include "runtime/core/settings_table.h"
#include "support/text.h"

namespace halay::launcher {
namespace {

using enum HorovodFlag::Value;
using enum HorovodFlag::Action;

constexpr std::string_view
    kNoCycle = "Halay has no cycle, and starts each op as soon as it is ready",
    kNoTuner = "Halay has no autotuner, since it has no cycle time to tune",
    kOwnLevels = "Halay chooses by itself whether to work within each host first",
    kNoStamps = "Halay's messages have no time of their own; -prefix-timestamp gives each line one",
    kNotElastic = "only --min-np or --host-discovery-script makes a job elastic";

// Since the program may change its folder before init().
std::string absolute_timeline(const std::string& path) {
  return path.empty() || path == "DYNAMIC" ? "DYNAMIC" : std::filesystem::absolute(path).string();
}

std::string mebibytes(const std::string& count) {
  return std::to_string(std::stoll(count) << 20);
}

std::string negated(const std::string& on) {
  return on == "1" ? "0" : "1";
}

constexpr std::array kHorovodFlags = std::to_array<HorovodFlag>({
    {"--timeline,--timeline-filename", "timeline.filename", Text, Sets,
     "Write a Chrome trace of all ranks to this file", "TIMELINE", absolute_timeline},
    {"--fusion-threshold-mb", "params.fusion_threshold_mb", Count, Sets,
     "The most MiB of tensors in one batch", "FUSION_THRESHOLD", mebibytes},
    {"--cache-capacity", "params.cache_capacity", Count, Sets, "How many idle names are remembered",
     "CACHE_CAPACITY"},
    {"--stall-check,!--no-stall-check", "stall_check.enabled", Switch, Sets,
     "Watch for stalls and lost hosts", "STALL_CHECK_DISABLE", negated},
    {"--stall-check-warning-time-seconds", "stall_check.warning_time_seconds", Number, Sets,
     "Report an op that has waited this long", "STALL_CHECK_TIME_SECONDS"},
    {"--stall-check-shutdown-time-seconds", "stall_check.shutdown_time_seconds", Number, Sets,
     "Fail an op that has waited this long; 0 for never", "STALL_SHUTDOWN_TIME_SECONDS"},
    {"--log-level", "logging.level", Text, Sets, "info, warning or error", "LOG_LEVEL"},

    {"--cycle-time-ms", "params.cycle_time_ms", Number, Ignored, kNoCycle},
    {"--timeline-mark-cycles,!--no-timeline-mark-cycles", "timeline.mark_cycles", Switch, Ignored,
     kNoCycle},
    {"--autotune,!--no-autotune", "autotune.enabled", Switch, Ignored, kNoTuner},
    {"--autotune-log-file", "autotune.log_file", Text, Ignored, kNoTuner},
    {"--autotune-warmup-samples", "autotune.warmup_samples", Count, Ignored, kNoTuner},
    {"--autotune-steps-per-sample", "autotune.steps_per_sample", Count, Ignored, kNoTuner},
    {"--autotune-bayes-opt-max-samples", "autotune.bayes_opt_max_samples", Count, Ignored,
     kNoTuner},
    {"--autotune-gaussian-process-noise", "autotune.gaussian_process_noise", Number, Ignored,
     kNoTuner},
    {"--hierarchical-allreduce,!--no-hierarchical-allreduce", "params.hierarchical_allreduce",
     Switch, Ignored, kOwnLevels},
    {"--hierarchical-allgather,!--no-hierarchical-allgather", "params.hierarchical_allgather",
     Switch, Ignored, kOwnLevels},
    {"--torus-allreduce,!--no-torus-allreduce", "params.torus_allreduce", Switch, Ignored,
     kOwnLevels},
    {"--log-with-timestamp,--no-log-hide-timestamp,!--log-without-timestamp,--log-hide-timestamp",
     "logging.with_timestamp", Switch, Ignored, kNoStamps},
    {"--mpi-threads-disable,!--no-mpi-threads-disable", "library_options.mpi_threads_disable",
     Switch, Ignored, "Halay always needs MPI_THREAD_MULTIPLE"},
    {"--num-nccl-streams", "library_options.num_nccl_streams", Count, Ignored,
     "Halay gives NCCL one stream, which keeps the order the same on all ranks"},
    {"--thread-affinity", "library_options.thread_affinity", Text, Ignored,
     "the background thread runs on its rank's share of the cores"},
    {"--disable-cache", "", Switch, Ignored, "halayrun checks the hosts anew at every start"},

    // One entry, so that --mpi overrides a file's choice of Gloo.
    {"--gloo,!--mpi", "controller", Switch, Chooses,
     "Run the job without MPI. By default, MPI is used if it is there"},
    {"--jsrun", "", Switch, Refused,
     "halayrun does not launch through jsrun. Try jsrun OPTIONS halayrun PROGRAM"},

    {"--min-np,--min-num-proc", "elastic.min_np", Count, Elastic,
     "Keep training while this many ranks are left. Default: -np"},
    {"--max-np,--max-num-proc", "elastic.max_np", Count, Elastic,
     "Grow to this many ranks at most"},
    {"--host-discovery-script", "elastic.host_discovery_script", Text, Elastic,
     "A command that prints the current hosts, as lines: node1:4"},
    {"--slots-per-host", "elastic.slots_per_host", Count, Elastic,
     "The slots of a host that the script prints without a number"},
    {"--elastic-timeout", "elastic.timeout", Number, Elastic,
     "Seconds to wait for enough slots. Default: 600"},
    {"--reset-limit", "elastic.reset_limit", Count, Elastic,
     "Fail if the ranks change more often than this"},
    {"--blacklist-cooldown-range", "elastic.blacklist_cooldown_range", Range, Elastic,
     "The shortest and longest ban of a failing host, in seconds"},
    {"--silence-timeout", "elastic.silence_timeout", Number, Elastic,
     "Seconds that a host may be silent or a rank stopped. Default: 30"},
    {"--gloo-timeout-seconds", "library_options.gloo_timeout_seconds", Number, Elastic,
     "horovodrun's name for --silence-timeout"},
});

void check_value(const FlagValue& given) {
  const HorovodFlag::Value kind = given.definition->value;
  char* end = nullptr;
  const bool is_number = std::strtod(given.value.c_str(), &end) >= 0 && *end == '\0';
  if (kind == Switch || kind == Range || kind == Text) return;
  if (kind == Count && whole_number(given.value)) return;
  if (kind == Number && is_number && !given.value.empty()) return;
  throw Failure(kUsage, concat(given.source, " is ", quote(given.value), ", but must be a ",
                               kind == Count ? "whole " : "", "number from 0"));
}

}  // namespace

std::span<const HorovodFlag> horovod_flags() {
  return kHorovodFlags;
}

Variables settings_from_flags(const std::vector<FlagValue>& values, bool is_elastic,
                              StringList& notes) {
  std::map<const HorovodFlag*, FlagValue> last;
  for (const FlagValue& given : values) last.insert_or_assign(given.definition, given);
  Variables variables;
  std::map<std::string_view, StringList> ignored;  // By reason.
  for (const auto& [definition, given] : last) {
    if (definition->action == Elastic && is_elastic) continue;  // See read_elastic_options().
    check_value(given);
    if (definition->action == Elastic) ignored[kNotElastic].push_back(given.source);
    if (definition->action == Refused && (definition->value != Switch || given.value == "1"))
      throw Failure(kUsage, concat(given.source, " is refused: ", definition->text, '.'));
    if (definition->action == Ignored) ignored[definition->text].push_back(given.source);
    if (definition->action != Sets) continue;
    const std::string value =
        definition->convert != nullptr ? definition->convert(given.value) : given.value;
    try {
      check_setting(definition->setting, value, given.source);
    } catch (const Error& error) {
      throw Failure(kUsage, error.reason());
    }
    variables[concat("HALAY_", definition->setting)] = value;
  }
  for (const auto& [reason, sources] : ignored) {
    notes.push_back(concat(join(sources, ", "), sources.size() == 1 ? " has" : " have",
                           " no effect: ", reason, '.'));
  }
  return variables;
}

Controller controller_from_flags(const std::vector<FlagValue>& values) {
  Controller controller = Controller::Any;
  for (const FlagValue& given : values) {
    if (given.definition->action == Chooses)
      controller = given.value == "1" ? Controller::Direct : Controller::Mpi;
  }
  return controller;
}

}  // namespace halay::launcher
