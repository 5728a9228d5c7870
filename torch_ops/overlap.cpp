#include "torch_ops/overlap.h"

#include <chrono>
#include <cstdint>
#include <ctime>

namespace halay::detail {
namespace {

// With the runtime's own buffers, this stays under 64 MiB.
std::atomic<std::size_t> left_on_one_host = std::size_t{48} << 20;

constexpr double kLeastIdleCores = 0.25;
constexpr double kFading = 0.75;

}  // namespace

Overlap::Times Overlap::Times::now() {
  const std::chrono::duration<double> passed = std::chrono::steady_clock::now().time_since_epoch();
  return {passed.count(), static_cast<double>(std::clock()) / CLOCKS_PER_SEC};
}

Overlap::Overlap(std::optional<std::size_t> limit, std::optional<double> cores, Times (*now)())
    : cores_(limit ? std::nullopt : cores),
      now_(now),
      own_left_(limit.value_or(SIZE_MAX)),
      left_(cores_ ? left_on_one_host : own_left_) {}

bool Overlap::admits(std::size_t bytes, bool on_cpu, std::size_t& reserved) {
  if (cores_ && !on_cpu) return true;
  if (cores_ && !in_backward_) {
    const std::scoped_lock lock(mutex_);
    first_gradient_ = now_();
    in_backward_ = true;
  }
  if (!on_ || bytes <= reserved) return on_;
  const std::size_t more = bytes - reserved;
  std::size_t left = left_;
  while (left >= more && !left_.compare_exchange_weak(left, left - more)) {
  }
  if (left >= more) reserved = bytes;
  return left >= more;
}

void Overlap::on_synchronize() {
  const std::scoped_lock lock(mutex_);
  if (!in_backward_.exchange(false)) return;
  const Times now = now_();
  recent_ = {recent_.passed * kFading + now.passed - first_gradient_.passed,
             recent_.computed * kFading + now.computed - first_gradient_.computed};
  on_ = recent_.computed <= recent_.passed * (*cores_ - kLeastIdleCores);
}

}  // namespace halay::detail
