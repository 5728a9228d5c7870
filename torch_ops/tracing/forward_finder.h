#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <thread>
#include <vector>

#include "support/clock.h"

namespace halay::detail {

/// Finds where a forward pass began. A thread numbers the autograd nodes that it makes, and
/// backward tells the first that it needs. Earlier ones served something else, such as logging.
class ForwardFinder {
 public:
  void reset() {
    samples_.clear();
    layer_.reset();
  }

  /// An operator starts, whose first node would get that number. False once it has seen enough.
  bool see(std::uint64_t node, bool is_layer, Clock::time_point now) {
    if (thread_ != std::this_thread::get_id()) reset();
    thread_ = std::this_thread::get_id();
    if (is_layer && !layer_) layer_ = now;
    if (samples_.empty() || samples_.back().node != node) samples_.push_back({node, now});
    samples_.back().time = now;
    return node - samples_.front().node <= skipped_ + kSlack;
  }

  /// Layers on this thread since then were not the model's.
  void forget_layers(Clock::time_point since) {
    if (thread_ == std::this_thread::get_id() && layer_ >= since) layer_.reset();
  }

  /// A layer comes before the first node if that part of the model is frozen.
  std::optional<Clock::time_point> find(std::uint64_t first_needed) {
    if (samples_.empty()) return std::nullopt;
    const std::uint64_t first = samples_.front().node, needed = std::max(first_needed, first);
    skipped_ = std::min(std::max(needed - first, skipped_ - skipped_ / 16), kMaxSkipped);
    const auto after = std::ranges::upper_bound(samples_, needed, {}, &Sample::node);
    return std::min(std::prev(after)->time, layer_.value_or(Clock::time_point::max()));
  }

 private:
  static constexpr std::uint64_t kSlack = 4, kMaxSkipped = 4096;

  struct Sample {
    std::uint64_t node;
    Clock::time_point time;  // Of the last operator that started with this number.
  };

  std::thread::id thread_;
  std::vector<Sample> samples_;
  std::optional<Clock::time_point> layer_;
  std::uint64_t skipped_ = 0;  // Nodes before the forward pass, in recent steps.
};

}  // namespace halay::detail
