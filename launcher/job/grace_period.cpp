#include "launcher/job/grace_period.h"

#include <algorithm>
#include <csignal>
#include <utility>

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
  // A rank that has ended may have left processes behind.
  const auto is_busy = [](const RankState& rank) { return rank.is_connected && !rank.is_done; };
  const auto can_save = [&](const RankState& rank) { return is_busy(rank) && !rank.stopped_since; };
  if (!begin_ || end_ || std::ranges::none_of(ranks, is_busy)) return;
  const Duration age = now - *begin_;
  // A stop order continues a stopped rank, which its next heartbeat shows.
  if ((signal_ == 0 || age >= 2s) && std::ranges::none_of(ranks, can_save)) {
    end(now);
  } else if (age >= length_) {
    const std::string running = name_ranks(ranks, &RankState::is_running);
    if (length_ > 0s && !running.empty()) {
      messages_ += concat("halayrun: killing ", running, " after ", in_seconds(length_),
                          ". --grace-period gives more time.\n");
    }
    end(now);
  } else if (age >= 2s && !std::exchange(has_explained_, true)) {
    messages_ += concat("halayrun: ", signal_ == 0 ? failure_ + " Waiting" : "waiting", " up to ",
                        in_seconds(length_), " for ", name_ranks(ranks, can_save),
                        " to save and exit. Ctrl-C ends the job at once.\n");
  }
}

}  // namespace halay::launcher
