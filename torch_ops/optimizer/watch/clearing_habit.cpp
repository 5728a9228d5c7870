#include "torch_ops/optimizer/watch/clearing_habit.h"

#include <algorithm>
#include <utility>

namespace halay::detail {

void ClearingHabit::note_pass() {
  if (std::exchange(has_met_commit_, false)) {
    is_broken_ |= expects_clearing();
    needed_ |= bit();
  }
  passes_ = std::min(passes_ + 1, kUncounted);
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
  passes_ = kUncounted;
}

bool ClearingHabit::expects_clearing() const {
  return (cleared_ & ~needed_ & bit()) != 0;
}

}  // namespace halay::detail
