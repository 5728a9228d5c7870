#pragma once

#include <utility>

#include "launcher/job/rank_states.h"

namespace halay::launcher {

/// The time that ranks get to save after a signal or a failure. It is a pure state machine, which
/// gives the orders for all supervisors.
class GracePeriod {
 public:
  explicit GracePeriod(Duration length) : length_(length) {}

  /// halayrun has got `signal`. Ctrl-C during the period ends it.
  void take_signal(int signal, Duration now);

  /// Only the first call counts.
  void take_failure(const std::string& text, Duration now);

  void tick(const RankStates& ranks, Duration now);

  bool has_begun() const { return begin_.has_value(); }
  bool is_over() const { return end_.has_value(); }

  /// The ranks were killed so long ago that a supervisor which has not finished never will.
  bool is_long_over(Duration now) const;

  /// The first signal, or 0.
  int signal() const { return signal_; }

  /// Those that have come up since the last call.
  std::vector<StringList> take_orders() { return std::exchange(orders_, {}); }
  std::string take_messages() { return std::exchange(messages_, {}); }

 private:
  void end(Duration now);

  Duration length_;
  std::optional<Duration> begin_, end_;
  int signal_ = 0;
  std::string failure_;
  bool has_explained_ = false;
  std::vector<StringList> orders_;
  std::string messages_;
};

}  // namespace halay::launcher
