#include "runtime/api/worker.h"

#include <halay/hooks.h>
#include <malloc.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <fstream>
#include <utility>

#include "runtime/api/instances.h"
#include "runtime/api/launched_job.h"
#include "runtime/core/launch_environment.h"
#include "runtime/core/process.h"
#include "runtime/core/supervisor_link.h"
#include "runtime/elastic/assignments.h"
#include "runtime/engine/engine.h"
#include "runtime/job/direct_job.h"
#include "runtime/job/job_end.h"
#include "runtime/tracing/worker_timeline.h"
#include "runtime/transport/start_wait.h"
#include "runtime/transport/store/store_job.h"
#include "runtime/transport/threads/thread_job.h"
#include "support/text.h"

namespace halay::elastic {
namespace {

using Status = Assignment::Status;

// While it lives, a shutdown does not tell halayrun that this process has left the job.
struct BetweenRounds {
  BetweenRounds() { count_start(1); }
  BetweenRounds(const BetweenRounds&) = delete;
  BetweenRounds& operator=(const BetweenRounds&) = delete;
  ~BetweenRounds() { count_start(-1); }
};

// Each round's buffers land in other gaps of the heap, whose pages would all stay resident. But the
// gaps of a large heap are mostly a step's tensors, which the next step would have to fault in
// again.
void trim_heap(int round) {
  constexpr std::int64_t kLargeBytes = std::int64_t{256} << 20;
  constexpr int kRoundsIfLarge = 16;
  std::int64_t mapped = 0, resident = 0, of_files = 0;
  std::ifstream("/proc/self/statm") >> mapped >> resident >> of_files;
  const bool is_large = (resident - of_files) * sysconf(_SC_PAGESIZE) > kLargeBytes;
  if (!is_large || round % kRoundsIfLarge == 0) malloc_trim(0);
}

bool has_leaver() {
  bool has_one = false;
  Instances::newest_engine().driver().between_steps(
      [&](Pipeline& pipeline) { has_one = pipeline.departed().has_value(); });
  return has_one;
}

std::shared_ptr<Engine> start_on_standby(const Assignment& likely,
                                         const std::optional<Settings>& settings) {
  return start_on(std::nullopt, settings, [&](Membership& membership) {
    // A worker that is dismissed at once has been given no place.
    const int rank = std::max(likely.rank, 1);
    membership.likely_place = Place{.rank = rank,
                                    .size = std::max(likely.size, rank + 1),
                                    .local_rank = likely.slot,
                                    .local_size = std::max(likely.local_size, 1),
                                    .cross_rank = likely.cross_rank,
                                    .cross_size = std::max(likely.cross_size, 1)};
    membership.is_elastic = true;
    membership.settings.timeline.clear();  // That file is the members'.
    membership.settings.log_level = std::max(membership.settings.log_level, LogLevel::Warning);
  });
}

JobConnection meet_members(const Assignment& own, const Settings& settings) {
  if (own.size == 1) return std::move(threads::connect(1).front());
  const Rendezvous members{direct::open_store("members/"), own.rank, own.size,
                           start_limit(settings)};
  return store::connect(members, settings, [round = own.round] { require_live_round(round); });
}

}  // namespace

bool is_failure_of_round(const Error& error) {
  return error.code() == ErrorCode::Aborted || error.code() == ErrorCode::RankLeft ||
         error.code() == ErrorCode::Timeout;
}

Worker& Worker::get() {
  return of_this_process<Worker>();
}

template <typename Condition>
Assignment Worker::await(Condition is_wanted) {
  while (true) {
    const std::optional<Assignment> assignment = newest_assignment();
    if (assignment && assignment->status != Status::Over && is_wanted(*assignment))
      return *assignment;
    if (const auto cause = obstacle()) throw Error(ErrorCode::Aborted, *cause);
    if (const InterruptionCheck check = interruption_check()) check();
    if (lingering_) lingering_->linger();
    await_news(std::chrono::milliseconds(20));
  }
}

void Worker::start(const std::optional<Settings>& settings) {
  settings_ = settings;
  if (!has_started_) {
    if (!is_supervised()) {
      throw Error(ErrorCode::Aborted,
                  concat("this process has the variables of a worker of an elastic job, but cannot "
                         "reach that worker's supervisor.",
                         kNewLine, "To run alone, unset ", kDirectJobVariable, '.'));
    }
    report_uncaught_errors();
    leave_on_sigterm();
    send_to_launcher("init");
    const Assignment first = await([](const Assignment&) { return true; });
    has_started_ = true;
    if (first.status == Status::Member && first.round == 1 && first.rank == 0) commit_ = {0, 1};
    if (take_place(first)) return;
  }
  // Only enter() can tell the program that it is to exit.
  if (!rejoin()) take_place(await([](const Assignment&) { return true; }));
}

bool Worker::rejoin() {
  {
    const BetweenRounds between_rounds;
    leave_round();
    while (true) {
      enlist();
      trim_heap(round_);
      const Assignment next = await([this](const Assignment& each) {
        return each.status == Status::Dismissed ||
               (each.status == Status::Member && each.round > round_);
      });
      if (next.status == Status::Dismissed) break;
      // All have left the last round, so nobody needs its connections.
      if (const auto old = std::exchange(lingering_, nullptr)) old->abort();
      if (take_place(next)) return true;
    }
    lingering_.reset();
  }
  note_departure();
  return false;
}

void Worker::leave_round() {
  if (!is_running_) return;
  Engine& engine = Instances::newest_engine();
  lingering_ = transport_.lock();
  engine.shutdown();
  is_running_ = false;
  if (!lingering_ || !lingering_->was_aborted()) return;
  lingering_.reset();
  failure_ = "the ranks could not leave the round in order";
  if (const std::optional<Error> cause = engine.queue().failure()) failure_ = cause->reason();
}

void Worker::enlist() {
  if (const auto cause = obstacle()) throw Error(ErrorCode::Aborted, *cause);
  if (is_enlisted_) return;  // The wait was interrupted.
  was_leaving_ = has_got_sigterm();
  if (was_leaving_) send_to_launcher("leaving");  // The handler could not wait for room.
  std::string text = concat(round_.load(), ' ', commit_.round, ' ', commit_.index);
  if (!failure_.empty()) text += ' ' + std::exchange(failure_, {});
  WorkerTimeline::note(WorkerTimeline::Step::Enlisted);
  send_to_launcher("enlist", text);
  is_enlisted_ = true;
}

// False if the round has failed as it formed.
bool Worker::take_place(const Assignment& assignment) {
  round_ = assignment.status == Status::Member ? assignment.round : 0;
  is_enlisted_ = assignment.status == Status::Dismissed;
  WorkerTimeline::note_assigned(round_);
  voted_index_ = 0;
  finishes_ = 0;
  place_to_take_ = assignment;
  failure_ = "a start was given up";  // Whatever is thrown, the others must not wait for this rank.
  try {
    Instances::start({}, settings_);
  } catch (const Error& error) {
    failure_ = error.reason();
    if (round_ > 0 && is_failure_of_round(error)) return false;
    tell_launcher("error", error.reason());
    throw;
  }
  failure_.clear();
  is_running_ = true;
  direct::note_joined();
  tell_launcher("ready");
  return true;
}

std::shared_ptr<Engine> Worker::start_engine() {
  if (!place_to_take_) {
    throw Error(ErrorCode::InvalidUsage,
                "in an elastic job, only init() can start a runtime among the job's ranks");
  }
  const Assignment own = *std::exchange(place_to_take_, std::nullopt);
  if (own.status != Status::Member) return start_on_standby(own, settings_);

  require_live_round(own.round);
  const Settings limits = limits_for_start(settings_);
  JobConnection job = meet_members(own, limits);
  const auto transport = std::make_shared<RoundTransport>(job.transport, own.round);
  transport_ = transport;
  job.transport = transport;
  job.bootstrap = store::make_bootstrap(transport, own.rank, own.size, limits);
  try {
    return start_on(std::move(job), settings_, [&](Membership& membership) {
      membership.place.local_rank = own.slot;
      membership.place.cross_rank = own.cross_rank;
      membership.place.cross_size = own.cross_size;
      membership.is_elastic = true;
    });
  } catch (const Error& error) {
    // All ranks throw any other error, and must first get this one's messages.
    if (is_failure_of_round(error)) transport->abort();
    throw;
  }
}

void Worker::abandon(const std::string& reason) {
  if (!std::exchange(is_running_, false)) return;
  failure_ = reason.empty() ? "a rank has given the round up" : reason;
  const Error error(ErrorCode::Aborted, concat("round ", round_.load(), " has failed: ", failure_));
  is_device_stuck_ = !Instances::newest_engine().drop(error);
  if (is_device_stuck_) throw Error(ErrorCode::Aborted, obstacle().value_or(""));
}

std::optional<std::string> Worker::obstacle() const {
  if (!is_device_stuck_) return end_of_job();
  return "this worker's GPU has not stopped the ops of a failed round, and may still write to "
         "their tensors";
}

// halayrun may keep a worker that is leaving, as the only holder of the state.
bool Worker::wants_to_leave() const {
  return has_got_sigterm() && !was_leaving_;
}

void Worker::note_commit() {
  commit_ = {round_, std::max(commit_index(), voted_index_) + 1};
}

void Worker::finish() {
  const std::string text = concat(round_.load(), ' ', ++finishes_);
  send_to_launcher("finish", text);
  // Only halayrun decides, so that all members end alike.
  const auto is_finished = [this](const Assignment& assignment) {
    if (assignment.round == round_ && assignment.finished >= finishes_) return true;
    const bool is_live = assignment.round == round_ && assignment.status == Status::Member &&
                         assignment.failure.empty();
    if (!is_live) require_live_round(round_);
    return false;
  };
  if (is_finished(await([&](const Assignment& each) { return is_finished(each) || has_leaver(); })))
    return;
  // That rank may only have heard the decision sooner. If so, it comes before this echo.
  const auto store = direct::open_store("echo/");
  const std::string key = std::to_string(number_in(kWorkerVariable).value_or(0));
  store->set(key, text);
  await([&](const Assignment& each) { return is_finished(each) || store->find(key) == text; });
  // Otherwise it has shut down inside the training function, and waits for this rank to do so.
  if (!is_finished(newest_assignment().value_or(Assignment{})))
    Instances::newest_engine().shutdown();
  await(is_finished);
}

}  // namespace halay::elastic
