#include "timeline/report/load/round_splitter.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "timeline/record/events.h"

namespace halay::report {
namespace {

// The members of a round hand over its events before they enlist for the next. Only one that was
// cut off may be later.
constexpr std::size_t kOpenRounds = 3;

// A round's findings count if it has this share of the time in steps.
constexpr double kShareOfLongRound = 0.2;
constexpr std::size_t kMostLongRounds = 5;

constexpr std::size_t kLongestCause = 400;

int int_of(double value) {
  return static_cast<int>(std::min(value, 1e9));
}

// A round is meant to end, so only halayrun can say whether the job has failed.
void forget_ending(Summary& round) {
  for (auto& [number, rank] : round.ranks) rank.ending = "stop";
  round.endings = {"stop"};
  round.last_failed_op.reset();
  round.left_alone.reset();
}

}  // namespace

bool RoundSplitter::is_start(const TraceEvent& event) {
  return event.own.number("pid") == timeline::kLauncherPid &&
         event.args.number("halay_format") == timeline::kElasticFormat;
}

void RoundSplitter::take(const TraceEvent& event) {
  const std::string_view phase = event.own.text("ph"), name = event.own.text("name");
  const int pid = int_of(event.own.number("pid"));
  if (pid == timeline::kLauncherPid) take_launchers(name, event.args);
  if (pid >= timeline::kLauncherPid) return;

  const bool begins = phase == "i" && name == "ROUND_BEGIN";
  const bool ends = phase == "i" && name == "ROUND_END";
  if (begins) seats_[pid] = {int_of(event.args.number("round")), int_of(event.args.number("rank"))};
  if (phase == "i" && name == "EVENTS_DROPPED") dropped_[pid] = event.args.number("count");
  const auto seat = seats_.find(pid);
  if (seat == seats_.end()) return;
  const int rank = seat->second.rank;
  const auto found = open_.find(seat->second.round);
  if (ends || found == open_.end()) seats_.erase(seat);
  if (found == open_.end()) return;

  Round& round = found->second;
  const bool is_mark = event.own.text("cat") == "elastic";
  if (begins || ends || is_mark) round.account.take(name, event);
  if (begins) round.collector.add_rank(rank, event.args);
  round.has_ranks |= begins;
  round.collector.take_of_rank(rank, event);
}

void RoundSplitter::take_launchers(std::string_view name, const Fields& args) {
  if (name == "TIMELINE_END") {
    ending_.ending = args.text("reason").substr(0, kLongestCause);
    ending_.status = int_of(args.number("status"));
    ending_.last_line = args.text("text").substr(0, kLongestCause);
  }
  const Field* workers = args.find("workers");
  if (name != "ROUND" || workers == nullptr) return;
  RoundAccount account{.round = int_of(args.number("round"))};
  for (const double worker : workers->numbers) account.workers.push_back(int_of(worker));
  account.cause = args.text("cause").substr(0, kLongestCause);
  account.departures = args.text("departures").substr(0, kLongestCause);
  open_.emplace(account.round, Round{account});
  if (open_.size() > kOpenRounds) close_oldest();
}

void RoundSplitter::close_oldest() {
  Round round = std::move(open_.extract(open_.begin()).mapped());
  ledger_.add(round.account);
  if (!round.has_ranks) return;
  Summary summary = round.collector.finish();
  summary.round = round.account.round;
  summary.workers = round.account.workers;
  forget_ending(summary);
  time_in_steps_ += summary.time_in_steps;
  longest_.push_back(std::move(summary));
  std::ranges::stable_sort(longest_, std::greater(), &Summary::time_in_steps);
  if (longest_.size() > kMostLongRounds) longest_.pop_back();
}

Summary RoundSplitter::finish() {
  while (!open_.empty()) close_oldest();
  if (longest_.empty())
    throw BadFile("it is the trace of an elastic job, but has no worker's events");
  Summary summary = std::move(longest_.front());
  longest_.erase(longest_.begin());
  for (Summary& round : longest_) {
    if (round.time_in_steps > 0 && round.time_in_steps >= kShareOfLongRound * time_in_steps_)
      summary.other_long_rounds.push_back(std::move(round));
  }
  ElasticSummary job = ledger_.summary();
  job.ending = ending_.ending;
  job.status = ending_.status;
  job.last_line = ending_.last_line;
  summary.endings = {job.ending};
  summary.is_whole_run = job.rounds == 1 && summary.from_init && job.ending == "shutdown";
  if (job.rounds > 1) summary.steps_per_epoch.reset();  // A change cuts an epoch's span in two.
  summary.dropped = 0;
  for (const auto& [pid, count] : dropped_) summary.dropped += count;
  summary.elastic = std::move(job);
  return summary;
}

}  // namespace halay::report
