#include "torch_ops/optimizer/exchange/overlap_policy.h"

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <ctime>
#include <utility>

namespace halay::detail {
namespace {

// For all optimizers together. With the runtime's own buffers, this stays under 64 MiB.
std::atomic<std::int64_t> left_on_one_host = std::int64_t{48} << 20;

constexpr double kMinIdleCores = 0.25;
constexpr double kDecay = 0.75;

}  // namespace

OverlapPolicy::Times OverlapPolicy::Times::now() {
  const std::chrono::duration<double> passed = std::chrono::steady_clock::now().time_since_epoch();
  return {passed.count(), static_cast<double>(std::clock()) / CLOCKS_PER_SEC};
}

OverlapPolicy::OverlapPolicy(std::optional<std::size_t> limit, std::optional<double> cores,
                             Times (*now)())
    : limit_(limit), cores_(limit ? std::nullopt : cores), now_(now) {}

std::size_t OverlapPolicy::budget() const {
  if (!cores_) return limit_.value_or(SIZE_MAX);
  return std::max<std::int64_t>(left_on_one_host + reserved_, 0);
}

void OverlapPolicy::reserve(std::size_t bytes) {
  if (!cores_) return;
  const std::int64_t before = std::exchange(reserved_, static_cast<std::int64_t>(bytes));
  left_on_one_host += before - reserved_;
}

void OverlapPolicy::note_gradient() {
  if (!cores_ || in_backward_) return;
  const std::scoped_lock lock(mutex_);
  first_gradient_ = now_();
  in_backward_ = true;
}

bool OverlapPolicy::has_idle_cores() {
  if (!cores_) return true;
  const std::scoped_lock lock(mutex_);
  if (in_backward_.exchange(false)) {
    const Times now = now_();
    recent_ = {recent_.passed * kDecay + now.passed - first_gradient_.passed,
               recent_.computed * kDecay + now.computed - first_gradient_.computed};
  }
  return recent_.computed <= recent_.passed * (*cores_ - kMinIdleCores);
}

}  // namespace halay::detail
