#include "torch_ops/overlap.h"

#include <chrono>
#include <cstdint>
#include <ctime>

namespace halay::detail {
namespace {

// With the runtime's own buffers, this stays under 64 MiB.
constexpr std::size_t kLimitOnOneHost = std::size_t{48} << 20;

constexpr double kLeastIdleCores = 0.25;
constexpr double kFading = 0.75;

}  // namespace

Overlap::Times Overlap::Times::now() {
  const std::chrono::duration<double> passed = std::chrono::steady_clock::now().time_since_epoch();
  return {passed.count(), static_cast<double>(std::clock()) / CLOCKS_PER_SEC};
}

Overlap::Overlap(std::optional<std::size_t> limit, std::optional<double> cores)
    : cores_(limit ? std::nullopt : cores),
      left_(limit.value_or(cores ? kLimitOnOneHost : SIZE_MAX)) {}

bool Overlap::on_gradient() {
  if (cores_ && !in_backward_) {
    const std::scoped_lock lock(mutex_);
    first_gradient_ = Times::now();
    in_backward_ = true;
  }
  return on_;
}

void Overlap::on_synchronize() {
  const std::scoped_lock lock(mutex_);
  if (!in_backward_.exchange(false)) return;
  const Times now = Times::now();
  recent_ = {recent_.passed * kFading + now.passed - first_gradient_.passed,
             recent_.computed * kFading + now.computed - first_gradient_.computed};
  on_ = recent_.computed <= recent_.passed * (*cores_ - kLeastIdleCores);
}

bool Overlap::reserve(std::size_t bytes) {
  std::size_t left = left_;
  while (left >= bytes && !left_.compare_exchange_weak(left, left - bytes)) {
  }
  return left >= bytes;
}

}  // namespace halay::detail
