#include "runtime/health/watchdog.h"

#include <utility>

#include "support/text.h"

namespace halay {
namespace {

constexpr Duration kFirstLook = std::chrono::seconds(2), kRarestLook = std::chrono::seconds(8);

std::vector<int> adjacent_to(const Tree& tree, int rank) {
  std::vector<int> adjacent = tree.children(rank);
  if (rank != 0) adjacent.push_back(tree.parent(rank));
  return adjacent;
}

}  // namespace

Watchdog::Watchdog(const Tree& tree, int rank, Limits limits, std::function<RankState()> inspect)
    : tree_(tree), rank_(rank), limits_(limits), inspect_(std::move(inspect)) {
  for (const int other : adjacent_to(tree, rank)) {
    if (tree.host_of(other) != tree.host_of(rank)) neighbours_.push_back({other});
  }
}

void Watchdog::tick(Duration now, const Waits& waits, Output& output) {
  now_ = now;
  if (!waits.patient) patient_since_ = now;
  if (limits_.lost_host.count() > 0) watch_hosts(output);
  if (!failed_) watch_own_ops(waits, output);
  if (!census_.empty() && now_ - census_start_ >= kGrace) finish_census(output);
  if (inquired_ && now_ - *inquired_ >= 3 * kGrace) {
    inquired_.reset();
    output.answer = describe_rank_alone(tree_, inspect_(), rank_);
  }
}

void Watchdog::look_for_deadlock(Duration blocked, Output& output) {
  if (rank_ != 0 || failed_ || limits_.report <= kFirstLook) return;
  if (blocked < kFirstLook) deadlocked_ = false;
  if (blocked < kFirstLook || now_ - last_look_ < std::clamp(blocked / 8, kGrace, kRarestLook))
    return;
  last_look_ = now_;
  start_quiet_census(output);
}

void Watchdog::inquire(Output& output) {
  if (inquired_) return;
  inquired_ = now_;
  if (rank_ == 0) {
    take_inquiry(0, output);
    return;
  }
  output.messages.push_back({0, Writer().put(Tag::Inquiry).take()});
}

void Watchdog::take_inquiry(int from, Output& output) {
  inquirers_.push_back(from);
  start_quiet_census(output);
}

void Watchdog::answer_inquiries(const Census& census, Output& output) {
  for (const int rank : std::exchange(inquirers_, {})) {
    if (!census[rank]) continue;
    std::string text = describe_rank(tree_, census, rank);
    if (rank != 0) {
      output.messages.push_back({rank, Writer().put(Tag::Reply, text).take()});
    } else if (std::exchange(inquired_, std::nullopt)) {
      output.answer = std::move(text);
    }
  }
}

void Watchdog::watch_own_ops(const Waits& waits, Output& output) {
  const auto [oldest, expiry, patient] = waits;
  const Duration since_alert = last_alert_ ? now_ - *last_alert_ : Duration::max();
  if (awaiting_question_) {
    if (since_alert < 2 * kGrace) return;
    awaiting_question_ = false;
    const bool overdue = reached(oldest, limits_.report) || expiry != Expiry::None;
    if (!overdue && !patient) return;
    const RankState own = inspect_();
    complain(concat(overdue ? describe_wait(own.oldest.at(0)) : own.patient_call + " is waiting",
                    ", and ", tree_.describe({0}),
                    " does not respond: it is stopped, swapped out or cut off from the network."),
             overdue ? expiry : expiry_of_silence(), output);
    return;
  }

  const bool report = reached(oldest, limits_.report) && since_alert >= limits_.report;
  if (!report && expiry == Expiry::None && !is_overdue(now_ - patient_since_)) return;
  last_alert_ = patient_since_ = now_;
  if (rank_ == 0) {
    start_census(output);
    return;
  }
  output.messages.push_back({0, Writer().put(Tag::Alert).take()});
  unanswered_since_.try_emplace(0, now_);
  awaiting_question_ = true;
}

Expiry Watchdog::expiry_of_silence() const {
  Duration longest{0};
  for (const auto& [rank, since] : unanswered_since_) longest = std::max(longest, now_ - since);
  return reached(longest, limits_.timeout) ? Expiry::OfSettings : Expiry::None;
}

void Watchdog::watch_hosts(Output& output) {
  const bool beat = now_ - last_heartbeat_ >= limits_.lost_host / 64;
  if (beat) last_heartbeat_ = now_;
  for (const Neighbour& neighbour : neighbours_) {
    if (beat) output.messages.push_back({neighbour.rank, Writer().put(Tag::Heartbeat).take()});
    if (now_ - neighbour.last_heard < limits_.lost_host) continue;
    output.lost.emplace(
        ErrorCode::Aborted,
        concat("rank ", tree_.in_job(rank_), " has not heard from ",
               tree_.describe({neighbour.rank}), " for ",
               std::chrono::duration_cast<std::chrono::seconds>(limits_.lost_host).count(),
               " s. That host is down, stopped or cut off, so every op fails."));
    spread_loss(*output.lost, neighbour.rank, output);
    return;
  }
}

void Watchdog::spread_loss(const Error& error, int from, Output& output) {
  if (std::exchange(has_lost_a_host_, true)) return;
  if (!std::exchange(failed_, true)) output.failure = error;
  stop_watching_hosts();
  const std::string bytes = Writer().put(Tag::Lost, std::string_view(error.reason())).take();
  for (const int other : adjacent_to(tree_, rank_)) {
    if (other != from) output.messages.push_back({other, bytes});
  }
}

void Watchdog::receive(int from, std::string_view bytes, Output& output) {
  unanswered_since_.erase(from);
  Reader in(bytes);
  switch (in.get<Tag>()) {
    case Tag::Alert:
      if (!failed_) start_census(output);
      return;
    case Tag::Question: {
      awaiting_question_ = false;
      patient_since_ = now_;
      Writer out;
      inspect_().write(out.put(Tag::Answer));
      output.messages.push_back({from, out.take()});
      return;
    }
    case Tag::Answer:
      if (census_.empty() || census_.at(from)) return;
      census_[from] = RankState::read(in);
      if (++answers_ == tree_.size()) finish_census(output);
      return;
    case Tag::Failure: {
      if (failed_) return;
      const auto code = in.get<ErrorCode>();
      const Error error(code, in.get<std::string>());
      output.failure = error;
      if (rank_ == 0) share_failure(error, output);
      failed_ = true;
      return;
    }
    case Tag::Inquiry: return take_inquiry(from, output);
    case Tag::Reply:
      if (std::exchange(inquired_, std::nullopt)) output.answer = in.get<std::string>();
      return;
    case Tag::Known: return count_acknowledgement(output);
    case Tag::AllKnow: all_know_ = true; return;
    case Tag::Lost:
      return spread_loss(Error(ErrorCode::Aborted, in.get<std::string>()), from, output);
    case Tag::Heartbeat:
      for (Neighbour& neighbour : neighbours_) {
        if (neighbour.rank == from) neighbour.last_heard = now_;
      }
      return;
  }
}

void Watchdog::share_failure(const Error& error, Output& output) {
  if (std::exchange(failed_, true)) return;
  const std::string bytes =
      Writer().put(Tag::Failure, error.code(), std::string_view(error.reason())).take();
  if (rank_ != 0) {
    output.messages.push_back({0, bytes});
    return;
  }
  tell_all(bytes, output);
}

void Watchdog::acknowledge_failure(Output& output) {
  if (std::exchange(acknowledged_, true)) return;
  if (rank_ == 0) {
    count_acknowledgement(output);
    return;
  }
  output.messages.push_back({0, Writer().put(Tag::Known).take()});
}

void Watchdog::count_acknowledgement(Output& output) {
  all_know_ = ++ranks_that_know_ == tree_.size();
  if (all_know_) tell_all(Writer().put(Tag::AllKnow).take(), output);
}

void Watchdog::tell_all(const std::string& bytes, Output& output) const {
  for (int rank = 1; rank < tree_.size(); ++rank) output.messages.push_back({rank, bytes});
}

void Watchdog::start_census(Output& output) {
  // A rank that alerts during a census has been asked, but may have answered already. It needs a
  // sign of life all the same, which the end of the census gives.
  if (!census_.empty()) {
    ask_again_ = true;
    return;
  }
  start_quiet_census(output);
  quiet_ = false;
  patient_since_ = now_;
}

void Watchdog::start_quiet_census(Output& output) {
  if (!census_.empty()) return;
  quiet_ = true;
  census_.resize(tree_.size());
  census_[0] = inspect_();
  census_start_ = now_;
  for (int rank = 1; rank < tree_.size(); ++rank) unanswered_since_.try_emplace(rank, now_);
  answers_ = 1;
  tell_all(Writer().put(Tag::Question).take(), output);
}

void Watchdog::finish_census(Output& output) {
  const Census census = std::exchange(census_, {});
  answer_inquiries(census, output);
  if (failed_) return;
  Expiry expiry = Expiry::None;
  for (const std::optional<RankState>& state : census) {
    if (state) expiry = std::max(expiry, state->expiry);
  }
  if (quiet_) {
    const std::string text = describe_deadlock(tree_, census, kGrace);
    if (!std::exchange(deadlocked_, !text.empty()) && deadlocked_) output.warnings.push_back(text);
  } else if (expiry != Expiry::None || reached(longest_wait(census), limits_.report)) {
    complain(describe_stall(tree_, census), expiry, output);
  } else if (const std::string text = describe_silence(tree_, census); !text.empty()) {
    complain(text, expiry_of_silence(), output);
  }
  if (std::exchange(ask_again_, false) && !failed_) start_census(output);
}

void Watchdog::complain(const std::string& text, Expiry expiry, Output& output) {
  if (expiry != Expiry::None) {
    const Error error(ErrorCode::Timeout,
                      concat(text, kNewLine, "Giving up, as ",
                             expiry == Expiry::OfOp ? "the timeout of the call or its group"
                                                    : "HALAY_STALL_SHUTDOWN_TIME_SECONDS",
                             " has passed."));
    output.failure = error;
    share_failure(error, output);
    return;
  }
  // Ranks that wait for the same op alert at about the same time, and one report serves them all.
  if (last_report_ && now_ - *last_report_ < limits_.report * 3 / 4) return;
  last_report_ = now_;
  output.warnings.push_back(text);
}

}  // namespace halay
