#pragma once

#include <algorithm>
#include <span>

#include "support/clock.h"

namespace halay::cuda {

/// Places a stream's events on the host's clock, without ever waiting for the device.
///
/// A device tells only the time between two events. But no event passes before the host has queued
/// it, nor after the host has seen it pass. The offset between the clocks starts at the lower
/// bound, which an event on an idle stream makes tight, and moves only when drift breaks a bound.
class DeviceClock {
 public:
  struct Reading {
    Clock::time_point queued;
    Duration since_last;         ///< By the device's clock.
    Clock::time_point passed{};  ///< Set by place(). Never before that of an earlier reading.
  };

  /// Takes the stream's next events, which had all passed at `seen`.
  void place(std::span<Reading> readings, Clock::time_point seen) {
    Duration total{0};
    Clock::time_point earliest = Clock::time_point::min();
    for (const Reading& reading : readings) {
      total += reading.since_last;
      earliest = std::max(earliest, reading.queued - total);
    }
    last_ = std::max(std::min(last_, seen - total), earliest);
    for (Reading& reading : readings) {
      last_ += reading.since_last;
      reading.passed = latest_ = std::max(latest_, last_);
    }
  }

 private:
  Clock::time_point last_ = Clock::time_point::min();    // Where the last event is thought to lie.
  Clock::time_point latest_ = Clock::time_point::min();  // Where it was placed.
};

}  // namespace halay::cuda
