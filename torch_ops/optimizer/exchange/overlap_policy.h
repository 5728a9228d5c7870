#pragma once

#include <atomic>
#include <mutex>
#include <optional>

namespace halay::detail {

/// The memory and the cores that this rank has for sending gradients during backward. No result
/// depends on it.
///
/// On the CPUs of one host, averaging needs the same cores as backward. If that keeps them all
/// busy, sending early hides nothing and adds thread switches and two copies.
class OverlapPolicy {
 public:
  struct Times {
    double passed = 0;
    double computed = 0;  // By all threads of the process.
    static Times now();
  };

  /// `limit` is the user's, and turns the judgement off. `cores` are this rank's, if averaging
  /// on CPUs needs them.
  OverlapPolicy(std::optional<std::size_t> limit, std::optional<double> cores,
                Times (*now)() = Times::now);
  OverlapPolicy(const OverlapPolicy&) = delete;
  OverlapPolicy& operator=(const OverlapPolicy&) = delete;
  ~OverlapPolicy() { reserve(0); }

  /// The bytes that buckets may take, and whether that applies to those on a GPU too.
  std::size_t budget() const;
  bool limits_gpus() const { return limit_.has_value(); }

  /// How much of the budget they do take from now on.
  void reserve(std::size_t bytes);

  /// A gradient has appeared on the CPU. Thread-safe.
  void note_gradient();

  /// Call it when backward is over. Judges by the time that the cores have stood idle.
  bool has_idle_cores();

 private:
  const std::optional<std::size_t> limit_;
  const std::optional<double> cores_;
  Times (*const now_)();
  std::int64_t reserved_ = 0;
  std::atomic<bool> in_backward_ = false;

  std::mutex mutex_;  // Guards these two.
  Times first_gradient_;
  Times recent_;  // Of backward, summed over steps with a fading weight.
};

}  // namespace halay::detail
