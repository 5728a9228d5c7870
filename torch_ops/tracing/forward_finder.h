#pragma once

#include <algorithm>
#include <array>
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
    listens_ = true;
  }

  /// An operator starts, whose first node would get that number. False once it has seen enough.
  bool see(std::uint64_t node, bool is_layer, Clock::time_point now) {
    if (thread_ != std::this_thread::get_id()) reset();
    thread_ = std::this_thread::get_id();
    if (is_layer && !layer_) layer_ = now;
    if (samples_.empty() || samples_.back().node != node) samples_.push_back({node, now});
    samples_.back().time = now;
    listens_ = node - samples_.front().node <= skipped_ + kSlack;
    return listens_;
  }

  /// Layers on this thread since then were not the model's.
  void forget_layers(Clock::time_point since) {
    if (thread_ == std::this_thread::get_id() && layer_ >= since) layer_.reset();
  }

  /// For a backward pass that begins `now`.
  std::optional<Clock::time_point> find(std::uint64_t first_needed, Clock::time_point now) {
    if (samples_.empty()) return std::nullopt;
    const std::uint64_t first = samples_.front().node, needed = std::max(first_needed, first);
    skipped_ = std::min(std::max(needed - first, skipped_ - skipped_ / 16), kMaxSkipped);
    const auto after = std::ranges::upper_bound(samples_, needed, {}, &Sample::node);
    Clock::time_point begin = std::prev(after)->time;
    if (!listens_ && needed > samples_.back().node) {
      // Other work, such as an evaluation with autograd on, has hidden the start.
      return last_length_ ? std::max(begin, now - *last_length_) : begin;
    }
    begin -= frozen_part_of(begin - std::min(begin, layer_.value_or(begin)));
    last_length_ = now - begin;
    return begin;
  }

 private:
  static constexpr std::uint64_t kSlack = 4, kMaxSkipped = 4096;
  static constexpr std::size_t kPassesKept = 8, kLeastFrozenPasses = 3;

  // Layers that ran `lead` before the first node are a frozen part of the model if they do so in
  // many passes. Otherwise they were an evaluation.
  Duration frozen_part_of(Duration lead) {
    if (passes_ == 0) leads_.fill(lead);
    leads_[passes_++ % kPassesKept] = lead;
    std::array sorted = leads_;
    std::ranges::sort(sorted, std::greater<>());
    const Duration usual = sorted[kLeastFrozenPasses - 1];
    return lead > 2 * usual ? usual : lead;
  }

  struct Sample {
    std::uint64_t node;
    Clock::time_point time;  // Of the last operator that started with this number.
  };

  std::thread::id thread_;
  std::vector<Sample> samples_;
  std::optional<Clock::time_point> layer_;
  std::uint64_t skipped_ = 0;  // Nodes before the forward pass, in recent steps.
  bool listens_ = true;
  std::optional<Duration> last_length_;
  std::array<Duration, kPassesKept> leads_{};
  std::size_t passes_ = 0;
};

}  // namespace halay::detail
