#include "timeline/report/load/round_ledger.h"

#include <algorithm>
#include <iterator>
#include <tuple>
#include <utility>

namespace halay::report {
namespace {

std::vector<int> only_in_first(std::vector<int> first, std::vector<int> second) {
  std::ranges::sort(first);
  std::ranges::sort(second);
  std::vector<int> difference;
  std::ranges::set_difference(first, second, std::back_inserter(difference));
  return difference;
}

std::string joined(std::string first, const std::string& second) {
  if (first.empty() || second.empty()) return first + second;
  if (first.ends_with('.')) first.pop_back();
  return first + "; " + second;
}

}  // namespace

void RoundAccount::take(std::string_view name, const TraceEvent& event) {
  const Fields& args = event.args;
  if (name == "ROUND_BEGIN") waited = std::min(waited, args.number("waited_us"));
  if (args.find("kept_us") == nullptr) return;
  const Entry next{.has_ended = name == "ROUND_END",
                   .commits = args.number("commits"),
                   .from = args.number("from_us"),
                   .kept = args.number("kept_us"),
                   .end = event.own.number("ts") + event.own.number("dur"),
                   .syncing = args.number("sync_us"),
                   .committing = args.number("commit_us"),
                   .has_failed = args.text("reason") == "error",
                   .steps_since_commit = args.number("steps_since_commit")};
  // Of equal ones the first, since a worker that was stopped or cut off ends its round late.
  const auto weight = [](const Entry& e) { return std::tuple(e.has_ended, e.commits, -e.end); };
  if (!entry || weight(next) > weight(*entry)) entry = next;
}

void RoundLedger::add(const RoundAccount& round) {
  const auto size = static_cast<int>(round.workers.size());
  summary_.least_size = summary_.rounds == 0 ? size : std::min(summary_.least_size, size);
  summary_.most_size = std::max(summary_.most_size, size);
  ++summary_.rounds;
  if (std::isfinite(round.waited)) waited_ += round.waited;
  if (cause_.empty()) cause_ = round.cause;
  constexpr std::size_t kLongEnough = 400;
  if (departures_.size() < kLongEnough) departures_ = joined(departures_, round.departures);
  if (!round.entry) return;

  const RoundAccount::Entry& entry = *round.entry;
  TimeShares& time = summary_.time;
  if (!last_) counted_until_ = entry.from;
  // Counts the time up to `until`. Two rounds' times come from different workers, and may overlap.
  const auto advance = [this](double until) {
    const double length = std::max(until - counted_until_, 0.0);
    counted_until_ += length;
    return length;
  };
  const double gap = advance(entry.from);
  time.waiting += std::min(waited_, gap);
  time.recovering += gap - std::min(waited_, gap);

  const double trained = advance(entry.kept);
  const double syncing = std::min(entry.syncing, trained);
  const double committing = std::min(entry.committing, trained - syncing);
  time.syncing += syncing;
  time.committing += committing;
  time.useful += trained - syncing - committing;
  if (entry.has_failed) time.rolled_back += advance(entry.end);

  if (last_) add_change(round, *last_, entry.from + entry.syncing);
  last_ = entry;
  last_workers_ = round.workers;
  waited_ = 0;
  cause_.clear();
  departures_.clear();
}

void RoundLedger::add_change(const RoundAccount& round, const RoundAccount::Entry& before,
                             double resumed) {
  constexpr std::size_t kMostChanges = 10'000;
  ++summary_.change_count;
  if (summary_.changes.size() == kMostChanges) return;
  summary_.changes.push_back({.time = before.end,
                              .round = round.round,
                              .size_before = static_cast<int>(last_workers_.size()),
                              .size = static_cast<int>(round.workers.size()),
                              .left = only_in_first(last_workers_, round.workers),
                              .came = only_in_first(round.workers, last_workers_),
                              .cause = joined(cause_, departures_),
                              .lost = std::max(resumed - before.kept, 0.0),
                              .steps_rolled_back = before.steps_since_commit});
}

}  // namespace halay::report
