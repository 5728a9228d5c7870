#include "torch_ops/optimizer/watch/clearing_habit.h"

#include <utility>

namespace halay::detail {

void ClearingHabit::note_pass() {
  if (std::exchange(has_met_commit_, false)) {
    is_broken_ |= need() == Need::Leftover;
    needed_ |= bit();
  }
  if (passes_ < kMostPasses) ++passes_;
}

void ClearingHabit::note_end(bool was_used) {
  if (has_met_commit_) (was_used ? needed_ : cleared_) |= bit();
  note_loss();
}

void ClearingHabit::note_loss() {
  passes_ = 0;
  has_met_commit_ = is_broken_ = false;
}

void ClearingHabit::note_put_back() {
  note_loss();
  passes_ = kPutBack;
}

std::uint64_t ClearingHabit::bit() const {
  return passes_ == 0 || passes_ == kPutBack ? 0 : std::uint64_t{1} << passes_;
}

Need ClearingHabit::need() const {
  if (passes_ == kPutBack || is_broken_) return Need::Needed;
  if (passes_ == 0 || (cleared_ | needed_) == 0) return Need::Unknown;
  return needed_ == 0 || (cleared_ & ~needed_ & bit()) != 0 ? Need::Leftover : Need::Needed;
}

}  // namespace halay::detail
