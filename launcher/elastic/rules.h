#pragma once

#include <chrono>

#include "launcher/cli/elastic_options.h"

namespace halay::launcher {

/// The options that an elastic job's state machines follow.
struct Rules : ElasticOptions {
  int np = 1;
  Duration start_timeout = std::chrono::seconds(30);
  Duration grace_period = std::chrono::seconds(30);
  bool verbose = false;

  bool has_fixed_hosts() const { return discovery_script.empty(); }
};

}  // namespace halay::launcher
