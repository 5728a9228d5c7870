#include "launcher/job/grace_period.h"

#include <algorithm>
#include <csignal>

#include "support/text.h"

namespace halay::launcher {

using namespace std::chrono_literals;

void GracePeriod::take_signal(int signal, Duration now) {
  // A wrapper such as `timeout` passes on a signal that halayrun has got too.
  if (signal == SIGINT && begin_ && now - *begin_ >= 50ms) end(now);
  if (!begin_) begin_ = now;
  if (signal_ != 0) return;
  signal_ = signal;
  orders_.push_back({"stop", std::to_string(signal)});
}

void GracePeriod::take_failure(const std::string& text, Duration now) {
  if (!failure_.empty()) return;
  failure_ = text;
  if (!begin_) begin_ = now;
  orders_.push_back({"failure", text});
}

void GracePeriod::end(Duration now) {
  if (end_) return;
  end_ = now;
  orders_.push_back({"kill"});
}

bool GracePeriod::is_long_over(Duration now) const {
  return end_ && now - *end_ >= 3s;
}

void GracePeriod::tick(const RankStates& ranks, Duration now) {
  if (!begin_ || end_ || std::ranges::none_of(ranks, &RankState::is_running)) return;
  const Duration age = now - *begin_;
  const auto can_save = [](const RankState& rank) {
    return rank.is_running() && !rank.stopped_since;
  };
  // A stop order continues a stopped rank, but a failure does not.
  if (signal_ == 0 && std::ranges::none_of(ranks, can_save)) {
    end(now);
  } else if (age >= length_) {
    if (length_ > 0s) {
      messages_ += concat("halayrun: killing ", name_ranks(ranks, &RankState::is_running),
                          " after ", in_seconds(length_), ". --grace-period gives more time.\n");
    }
    end(now);
  } else if (age >= 2s && !std::exchange(has_explained_, true)) {
    messages_ += concat("halayrun: ", signal_ == 0 ? failure_ + " Waiting" : "waiting", " up to ",
                        in_seconds(length_), " for ", name_ranks(ranks, can_save),
                        " to save and exit. Ctrl-C ends the job at once.\n");
  }
}

}  // namespace halay::launcher
