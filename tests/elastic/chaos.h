#pragma once

#include <functional>
#include <string>

#include "tests/jobs/job.h"

namespace halay::test {

struct ChaosOptions {
  unsigned seed = 1;
  int faults = 12;
  double silence_timeout = 0.6;  ///< In seconds.
  bool uses_torch = false;
  bool is_verbose = false;
};

/// Where the job runs.
struct ChaosSite {
  Words hosts;
  int slots = 0;  ///< Of each host. The last comes and goes.
  /// The command for halayrun with these arguments.
  std::function<Words(const Words&)> halayrun;
  /// Cuts a test host other than the first off the network, or ends that. Null without test hosts.
  std::function<void(int host, bool is_cut)> set_cut = nullptr;
};

/// Runs a job of worker.cpp or torch_worker.cpp under random faults, and fails the test unless it
/// goes on after each, trains exactly, and holds no more at its end than early on. The seed fixes
/// the random numbers, but not how the processes are scheduled.
void run_chaos(const ChaosSite& site, const ChaosOptions& options);

}  // namespace halay::test
