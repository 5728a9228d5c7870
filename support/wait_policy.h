#pragma once

#include <algorithm>
#include <thread>
#include <utility>

#include "support/backoff.h"
#include "support/clock.h"

namespace halay {

/// How one thread passes the first moments of a wait for another rank: it spins, then yields its
/// core between looks, and then sleeps.
///
/// A yield to a process that computes, such as a data loader, costs a whole time slice, in which
/// the other ranks wait too. After such a loss the thread stops yielding, and spins longer instead.
/// It tries again so rarely that the losses stay under 1% of its time.
class WaitPolicy {
 public:
  /// Passes one of a wait's first moments, which are too short to read the clock in. False after
  /// those, when it is time for linger().
  bool spin_briefly(bool may_spin) {
    if (!may_spin || brief_spins_ == kBriefSpins) return false;
    ++brief_spins_;
    is_spinning_ = true;
    return true;
  }

  /// Passes a moment of a wait that has lasted for `idle`. False if it is time to sleep. Without
  /// `may_spin`, the awaited rank may need this core.
  bool linger(Clock::time_point now, Duration idle, bool may_spin) {
    is_spinning_ = may_spin && idle < (competes(now) ? kLongSpin : kSpin);
    if (is_spinning_) {
      relax();
      return true;
    }
    if (now < busy_until_ || idle >= kYield) {
      if (!std::exchange(has_slept_, true))
        sleeps_in_a_row_ = std::min(sleeps_in_a_row_ + 1, kMostSleeps);
      return false;
    }
    std::this_thread::yield();
    const Duration lost = Clock::now() - now;
    if (lost > kShortestSlice) busy_until_ = now + std::min<Duration>(200 * lost, kLongestPause);
    return true;
  }

  /// Whether other processes want the core, and it pays to compete for it. It does not if every
  /// wait ends in a sleep, which suggests that the awaited rank is queued for this core too.
  bool competes(Clock::time_point now) const {
    return now < busy_until_ && sleeps_in_a_row_ < kMostSleeps;
  }

  /// What was awaited has happened.
  void note_progress() {
    if (is_spinning_) sleeps_in_a_row_ = 0;
    is_spinning_ = has_slept_ = false;
    brief_spins_ = 0;
  }

 private:
  static constexpr Duration kSpin = std::chrono::microseconds(10);
  static constexpr Duration kLongSpin = std::chrono::microseconds(60);
  static constexpr Duration kYield = std::chrono::microseconds(300);
  static constexpr Duration kShortestSlice = std::chrono::microseconds(500);
  static constexpr Duration kLongestPause = std::chrono::seconds(5);
  static constexpr int kMostSleeps = 8;
  static constexpr int kBriefSpins = 16;

  Clock::time_point busy_until_;
  int sleeps_in_a_row_ = 0;
  int brief_spins_ = 0;
  bool is_spinning_ = false, has_slept_ = false;  // In the current wait.
};

}  // namespace halay
