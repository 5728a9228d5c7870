#pragma once

#include <filesystem>
#include <map>

#include "timeline/record/recorder.h"

namespace halay::timeline {

/// Records what Linux's scheduler says about this process and its hardware threads, as the counter
/// CPU_PERCENT. On a system without those figures it records nothing.
class SchedulerSampler {
 public:
  /// Takes the first reading. `proc` is where procfs is mounted.
  explicit SchedulerSampler(std::filesystem::path proc = "/proc", Time now = Time::clock::now());

  /// Records the time since the last reading. It skips calls as needed to cost at most 0.5% of a
  /// core, however many threads there are.
  void sample(Recorder& recorder, Time now = Time::clock::now());

 private:
  struct Reading {
    Time time;
    std::vector<int> cpus;                     // That the process may use.
    std::optional<Nanoseconds> busy;           // All processes, on those.
    Nanoseconds running{};                     // This process, with threads that have ended.
    std::map<std::string, Nanoseconds> waits;  // Each thread's time in a run queue.
  };

  Reading read(Time now) const;

  std::filesystem::path proc_;
  Reading last_;
  Time next_;
};

}  // namespace halay::timeline
