#include "torch_ops/optimizer/watch/step_tracker.h"

#include <atomic>
#include <utility>

namespace halay::detail {
namespace {

std::atomic<std::uint64_t> all_ticks = 0, all_starts = 0;

}  // namespace

void StepTracker::tick() {
  ++all_ticks;
}

std::uint64_t StepTracker::count_starts() {
  return all_starts;
}

bool StepTracker::is_passed_over() const {
  return stage_ == Stage::Accumulating && ticks_at_pass_ != all_ticks;
}

void StepTracker::note_pass() {
  if (stage_ == Stage::Exchanged) note_clearing();
  if (stage_ == Stage::Idle) ++all_starts;
  is_carried_ |= is_passed_over();
  stage_ = Stage::Accumulating;
  ticks_at_pass_ = all_ticks;
}

void StepTracker::note_clearing() {
  if (is_passed_over()) clears_passed_over_ = true;
  if (stage_ == Stage::Exchanged && steps_ == Steps::Unknown) steps_ = Steps::Elsewhere;
  stage_ = Stage::Idle;
  is_carried_ = false;
}

void StepTracker::note_exchange() {
  if (std::exchange(is_carried_, false)) clears_passed_over_ = false;
  if (stage_ == Stage::Accumulating) stage_ = Stage::Exchanged;
}

void StepTracker::note_step() {
  note_exchange();
  steps_ = Steps::Seen;
  stage_ = Stage::Idle;
}

bool StepTracker::awaits_step() {
  if (stage_ == Stage::Idle) return false;
  if (stage_ == Stage::Exchanged) return steps_ != Steps::Elsewhere;
  if (!is_passed_over()) return true;
  is_carried_ = true;
  return !clears_passed_over_;
}

}  // namespace halay::detail
