#pragma once

#include <atomic>
#include <mutex>
#include <optional>

namespace halay::detail {

/// Decides which of an optimizer's gradients leave during backward. Each rank decides for itself,
/// and no result depends on it. Thread-safe.
///
/// On the CPUs of one host, averaging needs the same cores as backward. If that keeps them all
/// busy, sending early hides nothing and adds thread switches and a second buffer, so gradients
/// wait for synchronize().
class Overlap {
 public:
  struct Times {
    double passed = 0;
    double computed = 0;  // By all threads of the process.
    static Times now();
  };

  /// `limit` is the user's, and turns the judgement off. `cores` are this rank's, if averaging
  /// on CPUs needs them.
  Overlap(std::optional<std::size_t> limit, std::optional<double> cores,
          Times (*now)() = Times::now);

  /// Whether a gradient that has just appeared is sent now. `reserved` is what its second buffer
  /// has of the limit, and may grow. The first gradients of backward come first, and they have the
  /// most time to travel.
  bool admits(std::size_t bytes, bool on_cpu, std::size_t& reserved);

  /// Backward is over. Judges the next step by the time that the cores have stood idle.
  void on_synchronize();

  bool is_on() const { return on_; }

  void release(std::size_t bytes) { left_ += bytes; }

 private:
  const std::optional<double> cores_;
  Times (*const now_)();
  std::atomic<std::size_t> own_left_;
  std::atomic<std::size_t>& left_;  // That, or the default limit, which all optimizers share.
  std::atomic<bool> on_ = true;
  std::atomic<bool> in_backward_ = false;

  std::mutex mutex_;  // Guards these two.
  Times first_gradient_;
  Times recent_;  // Of backward, summed over steps with a fading weight.
};

}  // namespace halay::detail
