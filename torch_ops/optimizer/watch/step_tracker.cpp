#include "torch_ops/optimizer/watch/step_tracker.h"

#include <algorithm>
#include <atomic>
#include <utility>

namespace halay::detail {
namespace {

std::atomic<std::uint64_t> all_ticks = 0, all_starts = 0;

// A cycle is backward and then a step, of however many optimizers.
std::atomic<std::uint64_t> all_cycles = 0, starts_at_tick = 0;

// An optimizer that sits out more is taken to be out of use. CommitGate gives up only later.
constexpr std::uint64_t kIdleCycles = 64;

}  // namespace

void StepTracker::tick() {
  ++all_ticks;
  const std::uint64_t starts = all_starts;
  if (starts_at_tick.exchange(starts) != starts) ++all_cycles;
}

std::uint64_t StepTracker::count_starts() {
  return all_starts;
}

bool StepTracker::is_passed_over() const {
  return stage_ == Stage::Accumulating && ticks_at_pass_ != all_ticks;
}

bool StepTracker::is_left_over() const {
  return is_passed_over() && passed_over_to_clear_ == 0 && greatest_age_ < age() &&
         age() <= kIdleCycles;
}

std::uint64_t StepTracker::age() const {
  return all_cycles - cycles_at_start_;
}

void StepTracker::note_pass() {
  if (stage_ == Stage::Exchanged) note_clearing();
  if (stage_ == Stage::Idle) {
    ++all_starts;
    cycles_at_start_ = all_cycles;
  }
  if (has_met_commit_) committed_to_clear_.reset();
  is_carried_ |= is_passed_over();
  stage_ = Stage::Accumulating;
  ticks_at_pass_ = all_ticks;
  is_put_back_ = false;
}

void StepTracker::note_put_back() {
  note_pass();
  is_put_back_ = true;
}

void StepTracker::note_clearing() {
  if (is_passed_over() && passed_over_to_clear_ > 0) --passed_over_to_clear_;
  if (has_met_commit_ && committed_to_clear_ > 0) --*committed_to_clear_;
  if (stage_ == Stage::Exchanged && steps_ == Steps::Unknown) steps_ = Steps::Elsewhere;
  note_loss();
}

void StepTracker::note_loss() {
  stage_ = Stage::Idle;
  is_carried_ = has_met_commit_ = false;
}

void StepTracker::note_exchange() {
  if (stage_ != Stage::Accumulating) return;
  // One clearing is then no habit: it may be that of an epoch's last batches.
  if (std::exchange(is_carried_, false)) passed_over_to_clear_ = 2;
  if (std::exchange(has_met_commit_, false)) committed_to_clear_.reset();
  greatest_age_ = std::max(greatest_age_, age());
  stage_ = Stage::Exchanged;
}

void StepTracker::note_step() {
  note_exchange();
  steps_ = Steps::Seen;
  stage_ = Stage::Idle;
}

bool StepTracker::awaits_step() {
  if (stage_ == Stage::Idle) return false;
  if (stage_ == Stage::Exchanged) return steps_ != Steps::Elsewhere;
  if (is_put_back_) return false;
  if (!is_passed_over()) {
    has_met_commit_ = true;
    return committed_to_clear_ != 0;
  }
  is_carried_ = true;
  if (age() > std::max(kIdleCycles, 2 * greatest_age_)) passed_over_to_clear_ = 0;
  return passed_over_to_clear_ > 0;
}

}  // namespace halay::detail
