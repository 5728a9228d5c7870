#include "runtime/engine/driver.h"

#include <optional>

#include "runtime/backends/captures.h"
#include "support/backoff.h"
#include "support/short_slice.h"
#include "support/thread.h"
#include "support/wait_policy.h"

namespace halay {
namespace {

using namespace std::chrono_literals;

// A waiting caller follows its WaitPolicy. The background thread
// never yields, since a computation that got the core would keep it for a whole time slice. It
// spins only between the chunks of a batch, where a sleep for each would cost more than their sums.
// Neither spins where ranks outnumber cores, since the rank that is awaited may need this one.
constexpr Duration kSpinBetweenChunks = 50us;
constexpr Duration kLongestSleep = 100ms;
constexpr Duration kBetweenLooksForQuestions = 10ms;
constexpr Duration kBetweenChecks = 50ms;
constexpr Clock::time_point kNotIdle = Clock::time_point::max();

Duration sleep_limit(bool polling, Duration waited) {
  return polling ? polling_interval(waited) : kLongestSleep;
}

void release_buffers(const Operations& retired) {
  std::optional<cuda::IgnoreCaptures> ignore_captures;
  for (Operation* operation : retired) {
    if (operation->signature.device == DeviceKind::Cuda && !ignore_captures) {
      ignore_captures.emplace();
    }
    operation->first.allocate = nullptr;
    operation->others.clear();
    operation->owner = nullptr;
    operation->end(Operation::kUnretired);
  }
}

}  // namespace

Driver::Driver(std::unique_ptr<Pipeline> pipeline, SubmissionQueue& queue,
               std::shared_ptr<OwnDoorbell> doorbell, bool may_spin, bool is_elastic)
    : queue_(queue),
      doorbell_(std::move(doorbell)),
      may_spin_(may_spin),
      longest_sleep_of_caller_(is_elastic ? kBetweenLooksForNews : kLongestSleep),
      pipeline_(std::move(pipeline)),
      background_([this] { run_in_background(); }) {}

Driver::Step Driver::step(std::unique_lock<std::mutex> driving, Doorbell& bell,
                          bool take_submissions) {
  if (!pipeline_) return {.finished = true};
  if (take_submissions && queue_.has_ops()) queue_.take(taken_);

  StepResults results;
  if (pipeline_->failure() && (queue_.has_application_seen_failure() || leaving_)) {
    pipeline_->health().acknowledge_failure();
  }
  Step step{.moved = pipeline_->step(taken_, results)};
  if (pipeline_->failure()) {
    step.failed = true;
    step.in_doubt = !pipeline_->health().all_know_of_failure();
    step.cut_off = pipeline_->is_cut_off();
    queue_.fail(*pipeline_->failure(), results.spoiled);
  }
  if (results.join_ended) queue_.end_join();
  if (results.stand_ins > 0) queue_.count_stand_ins(results.stand_ins);
  if (!results.retired.empty()) queue_.count_retired(results.retired.size());
  if (is_asked_ != pipeline_->is_asked()) is_asked_ = pipeline_->is_asked();
  step.polling = pipeline_->needs_polling(leaving_ || is_needed());
  step.expects_questions = pipeline_->expects_distant_questions();
  step.lockstep = pipeline_->is_in_lockstep();
  step.finished = pipeline_->finished();
  driving.unlock();

  // Outside the lock, since freeing a tensor can run anything; and before the waiter goes on, so
  // that it finds its tensors no longer shared.
  release_buffers(results.retired);
  for (Operation* operation : results.completed) operation->end(Operation::kIncomplete);
  if (!results.completed.empty() || (step.moved && step.finished)) bell.ring(Doorbell::kCallers);
  if (!results.completed.empty() && is_watched_) notify_watchers();
  step.moved |= !results.completed.empty();
  return step;
}

void Driver::on_complete(const Operation& operation, std::function<void()> notify) {
  std::unique_lock lock(watchers_mutex_);
  is_watched_ = true;
  if (operation.is_complete()) {
    lock.unlock();
    notify();
    return;
  }
  watchers_.emplace_back(&operation, std::move(notify));
  lock.unlock();
  this->notify(/*is_backlog=*/true);
}

void Driver::notify_watchers() {
  std::vector<std::function<void()>> due;
  {
    const std::scoped_lock lock(watchers_mutex_);
    for (auto& [operation, notify] : watchers_) {
      if (operation->is_complete()) due.push_back(std::exchange(notify, nullptr));
    }
    std::erase_if(watchers_, [](const auto& watcher) { return !watcher.second; });
    is_watched_ = !watchers_.empty();
  }
  for (const auto& notify : due) notify();
}

// False if it has only paused, for the interruption check.
template <typename Done>
bool Driver::drive_until_check(const Done& done, Clock::time_point& idle_since,
                               bool interruptible) {
  const CallInProgress call;
  const Waiting waiting;
  const OwnDoorbell::Use bell(*doorbell_);
  ++callers_;
  bell->stop_listening(Doorbell::kBackground);
  static thread_local WaitPolicy own_policy;
  WaitPolicy& policy = own_policy;  // Looked up once.
  Step last;
  std::optional<Clock::time_point> first_sleep;
  bool pauses = false;
  while (!pauses && !done(last)) {
    last = step(*bell, true);
    if (last.moved) {
      policy.note_progress();
      idle_since = kNotIdle;
      continue;
    }
    if (policy.spin_briefly(may_spin_)) continue;
    const Clock::time_point now = Clock::now();
    idle_since = std::min(idle_since, now);
    const Duration idle = now - idle_since;
    if (!policy.linger(now, idle, may_spin_)) {
      const std::uint32_t ticket = bell->ticket(Doorbell::kCallers);
      bell->listen(Doorbell::kCallers);
      last = step(*bell, true);
      if (last.moved) {
        policy.note_progress();
        idle_since = kNotIdle;
      }
      if (last.moved || done(last)) continue;
      {
        const ShortSlice to_wake_promptly(policy.competes(now));
        bell->sleep(Doorbell::kCallers, ticket,
                    std::min(sleep_limit(last.polling, idle), longest_sleep_of_caller_));
      }
      if (!interruptible || interruption_check() == nullptr) continue;
      if (!first_sleep) first_sleep = now;
      pauses = Clock::now() - *first_sleep >= kBetweenChecks;
    }
  }
  if (--callers_ == 0 && (is_needed() || last.polling)) hand_over();
  return !pauses;
}

template <typename Done>
void Driver::drive(const Done& done, bool interruptible) {
  Clock::time_point idle_since = kNotIdle;
  while (!drive_until_check(done, idle_since, interruptible)) {
    if (const InterruptionCheck check = interruption_check()) check();
  }
}

void Driver::drive_until(const std::function<bool(const Step&)>& done, bool interruptible) {
  drive(done, interruptible);
}

void Driver::drive_until_complete(const Operation& operation) {
  drive([&](const Step&) { return operation.is_complete(); }, /*interruptible=*/true);
}

void Driver::poll() {
  const CallInProgress call;
  std::unique_lock driving(mutex_, std::try_to_lock);
  if (!driving) return;
  const bool moved = step(std::move(driving), *doorbell_->use(), true).moved;
  if (moved && (queue_.unfinished() > 0 || is_asked_)) hand_over();
}

void Driver::between_steps(const std::function<void(Pipeline&)>& action) {
  const CallInProgress call;
  const std::scoped_lock driving(mutex_);
  if (!pipeline_) return;
  action(*pipeline_);
  relays_ = pipeline_->relays();
}

void Driver::leave() {
  step(*doorbell_->use(), true);
  between_steps([this](Pipeline& pipeline) {
    if (!std::exchange(leaving_, true)) pipeline.leave();
  });
  step(*doorbell_->use(), true);
}

void Driver::step_while_moving(Doorbell& bell) {
  Clock::time_point last_move = Clock::now();
  while (callers_ == 0 && !stopping_) {
    const Step last = step(bell, false);
    const Clock::time_point now = Clock::now();
    if (last.moved) {
      last_move = now;
    } else if (last.lockstep && may_spin_ && now - last_move < kSpinBetweenChunks) {
      relax();
    } else {
      return;
    }
  }
}

void Driver::run_in_background() {
  enter_background_thread("halay-engine");
  const OwnDoorbell::Use bell(*doorbell_);
  Clock::time_point gather_until, last_move = Clock::now();
  while (true) {
    const std::uint32_t ticket = bell->ticket(Doorbell::kBackground);
    if (stopping_) return;
    Clock::time_point now = Clock::now();
    const bool take = (now >= gather_until || urgent_) && nudged_.exchange(false);
    if (take) {
      urgent_ = false;
      gather_until = now + kGather;
    }

    Duration limit = kLongestSleep;
    if (callers_ == 0) {
      // With nothing of its own pending, no message about an op that needs this rank is urgent.
      if (is_needed()) bell->listen(Doorbell::kBackground);
      const Step last = step(*bell, take);
      now = Clock::now();
      if (last.moved) {
        bell->stop_listening(Doorbell::kBackground);
        step_while_moving(*bell);
        last_move = Clock::now();
        continue;
      }
      limit = sleep_limit(last.polling, now - last_move);
      if (last.expects_questions) limit = std::min(limit, kBetweenLooksForQuestions);
    }

    if (now < gather_until) {
      limit = std::min<Duration>(limit, gather_until - now);
    } else {
      dormant_ = true;
      if (nudged_) limit = 0s;
    }
    if (limit > 0s) bell->sleep(Doorbell::kBackground, ticket, limit);
    dormant_ = false;
  }
}

void Driver::stop() {
  if (is_stopped()) return;
  stopping_ = true;
  doorbell_->use()->wake(Doorbell::kBackground);
  background_.join();
}

std::unique_ptr<Pipeline> Driver::take_pipeline() {
  const std::scoped_lock driving(mutex_);
  return std::move(pipeline_);
}

}  // namespace halay
