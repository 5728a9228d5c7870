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
  /// `limit` is the user's, and turns the judgement off. `cores` are this rank's, if averaging
  /// needs them.
  Overlap(std::optional<std::size_t> limit, std::optional<double> cores);

  /// A gradient has appeared. Returns whether this step's are sent early.
  bool on_gradient();

  /// Backward is over. Judges the next step by the time that the cores have stood idle.
  void on_synchronize();

  bool is_on() const { return on_; }

  /// Takes `bytes` for a second buffer, if the limit has them left.
  bool reserve(std::size_t bytes);
  void release(std::size_t bytes) { left_ += bytes; }

 private:
  struct Times {
    double passed = 0;
    double computed = 0;  // By all threads of the process.
    static Times now();
  };

  const std::optional<double> cores_;
  std::atomic<std::size_t> left_;
  std::atomic<bool> on_ = true;
  std::atomic<bool> in_backward_ = false;

  std::mutex mutex_;  // Guards these two.
  Times first_gradient_;
  Times recent_;  // Of backward, summed over steps with a fading weight.
};

}  // namespace halay::detail
