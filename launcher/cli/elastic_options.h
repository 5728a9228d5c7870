#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <vector>

#include "launcher/cli/horovod_flags.h"
#include "launcher/hosts/host_list.h"
#include "support/clock.h"

namespace halay::launcher {

/// In an elastic job, 1 <= min_np <= Options::ranks <= max_np.
struct ElasticOptions {
  struct Cooldown {
    Duration least, most;
  };

  int min_np = 1;
  int max_np = kMostRanks;
  std::string discovery_script;                  ///< Empty if the hosts are fixed.
  std::optional<int> slots_per_host;             ///< For the script's lines without a count.
  Duration timeout = std::chrono::seconds(600);  ///< Of each wait for slots.
  std::optional<int> reset_limit;
  std::optional<Cooldown> cooldown;  ///< Of a banned host, if the user has given it.
  Duration silence_timeout = std::chrono::seconds(30);  ///< For a silent host or a stopped rank.
};

struct Options;

/// Whether `values` ask for an elastic job.
bool asks_for_elastic_job(const std::vector<FlagValue>& values);

/// Sets `options.elastic` from `values` and the environment, and `options.ranks` if -np is missing.
/// The other options must be complete. Throws Failure for bad values and contradictions.
void read_elastic_options(const std::vector<FlagValue>& values, Options& options);

}  // namespace halay::launcher
