#pragma once

// The process that starts one host's supervisors in a job without MPI.
//
// It reads lines from its standard input, which keeps the job's secret and the user's text off
// command lines:
//   the arguments of the probe, which it answers. For halayrun's own host, an empty line.
//   a HostOrder
// and then any of:
//   another HostOrder
//   kill RANK           kills that supervisor
//   end                 kills all supervisors
// It prints facts, as launcher/hosts/probe.h does:
//   exited RANK CODE    that supervisor has ended
//   terminated          the daemon has got SIGTERM
//
// Once they run, the supervisors need neither the daemon nor its connection. They end when their
// own connections to halayrun do, and the daemon with the last of them.

#include <string>
#include <string_view>
#include <vector>

#include "launcher/base/process.h"

namespace halay::launcher {

struct HostOrder {
  struct Rank {
    int number;
    StringList variables;
  };

  Command supervisor;
  StringList variables;  ///< For all ranks, as "NAME=value".
  std::vector<Rank> ranks;

  std::string write() const;
  static HostOrder read(std::string_view line);
};

/// `halayrun --daemon HOST`. Returns the code to exit with.
int run_daemon();

}  // namespace halay::launcher
