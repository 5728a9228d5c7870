#pragma once

#include <algorithm>
#include <chrono>
#include <vector>

namespace halay::timeline {

using Time = std::chrono::steady_clock::time_point;

/// Turns this host's times into the trace's. Its origin moves as the hosts' clocks drift apart,
/// but no past time changes and no two times change their order, so spans stay nested.
class TraceClock {
 public:
  explicit TraceClock(Time origin = {}) : pieces_{{Time::min(), origin, {}}} {}

  /// `now` is later than every time that has been converted.
  void move_origin(Time origin, Time now) { pieces_.push_back({now, origin, at(now)}); }

  std::chrono::nanoseconds at(Time time) const {
    const Piece& piece =
        time >= pieces_.back().from
            ? pieces_.back()
            : *std::prev(std::ranges::upper_bound(pieces_, time, {}, &Piece::from));
    return std::max<std::chrono::nanoseconds>(time - piece.origin, piece.least);
  }

 private:
  struct Piece {
    Time from;
    Time origin;
    std::chrono::nanoseconds least;
  };

  std::vector<Piece> pieces_;
};

/// Where the trace's origin lies on a distant host's clock, from round trips to rank 0.
///
/// Rank 0 reads its clock between a ping's departure and its answer's arrival, which bounds the
/// origin from both sides. It starts in the middle of the first pings' bounds, and later moves only
/// as far as a bound demands. So a ping that queues behind data does no harm.
class OriginFinder {
 public:
  static constexpr int kFirstPings = 16;

  /// `there` is the trace's time at rank 0's answer. True if origin() is new.
  bool add(Time sent, std::chrono::nanoseconds there, Time received) {
    const Time earliest = sent - there, latest = received - there;
    if (is_known()) {
      const Time before = origin_;
      origin_ = std::clamp(origin_, earliest, latest);
      return origin_ != before;
    }
    earliest_ = std::max(earliest_, earliest);
    latest_ = std::min(latest_, latest);
    origin_ = earliest_ + (latest_ - earliest_) / 2;
    return ++pings_ == kFirstPings;
  }

  /// Ends the first pings if they have not ruled `origin` out.
  void settle_if_possible(Time origin) {
    if (origin < earliest_ || origin > latest_) return;
    origin_ = origin;
    pings_ = kFirstPings;
  }

  bool is_known() const { return pings_ == kFirstPings; }
  Time origin() const { return origin_; }

 private:
  int pings_ = 0;
  Time earliest_ = Time::min(), latest_ = Time::max();
  Time origin_;
};

}  // namespace halay::timeline
