#include "runtime/engine/engine.h"

#include <halay/hooks.h>

#include <algorithm>
#include <list>
#include <numeric>

#include "runtime/api/process.h"
#include "runtime/core/log.h"
#include "runtime/engine/call_in_progress.h"
#include "runtime/transport/mpi/lifetime.h"
#include "support/backoff.h"
#include "support/text.h"
#include "support/thread.h"

namespace halay {
namespace {

using namespace std::chrono_literals;

// A waiting caller spins, then yields its core between looks, then sleeps. The background thread
// never yields, since a computation that got the core would keep it for a whole time slice. It
// spins only between the chunks of a batch, where a sleep for each would cost more than their sums.
// Neither spins where ranks outnumber cores, since the rank that is awaited may need this one.
constexpr Duration kSpin = 10us;
constexpr Duration kSpinBetweenChunks = 50us;
constexpr Duration kYield = 300us;
constexpr Duration kLongestSleep = 100ms;
constexpr Duration kBetweenChecks = 50ms;
constexpr Clock::time_point kNotIdle = Clock::time_point::max();

Duration sleep_limit(bool polling, Duration waited) {
  return polling ? polling_interval(waited) : kLongestSleep;
}

bool stops_the_runtime(ErrorCode code) {
  return code == ErrorCode::Timeout || code == ErrorCode::Aborted;
}

std::shared_ptr<Group> make_everyone(const Place& place) {
  std::vector<int> ranks(place.size);
  std::iota(ranks.begin(), ranks.end(), 0);
  return std::make_shared<Group>(0, std::move(ranks), place.rank);
}

}  // namespace

Engine::Engine(mpi::Communicator world, Membership membership)
    : membership_(std::move(membership)),
      everyone_(make_everyone(membership_.place)),
      recorder_(std::make_shared<timeline::Recorder>(membership_.place.rank)),
      pipeline_(std::make_unique<Pipeline>(std::move(world), membership_, everyone_, recorder_)),
      doorbells_(pipeline_->doorbells()),
      bell_(*doorbells_.by_rank[membership_.place.rank]),
      cpu_backend_(pipeline_->cpu_backend()),
      gpu_(pipeline_->gpu()),
      sets_{{0, {everyone_}}},
      background_([this] { run_in_background(); }) {}

Engine::~Engine() {
  abandon();
}

bool Engine::interrupted_a_call() {
  return CallInProgress::exists();
}

Engine::Step Engine::step(std::unique_lock<std::mutex> driving, bool take_submissions) {
  if (!pipeline_) return {.finished = true};
  if (take_submissions && queued_) {
    const std::scoped_lock lock(queue_mutex_);
    taken_.swap(queue_);
    queued_bytes_ = 0;
    queued_ = false;
  }

  Pipeline::Results results;
  const bool had_failed = pipeline_->failure().has_value();
  if (had_failed && (failure_seen_ || leaving_)) pipeline_->acknowledge_failure();
  Step step{.moved = pipeline_->step(taken_, results)};
  if (pipeline_->failure()) {
    step.in_doubt = !pipeline_->all_know_of_failure();
    const std::scoped_lock lock(queue_mutex_);
    if (!had_failed) failure_ = pipeline_->failure();
    for (Operation* operation : results.spoiled) operation->spoiled = true;
  }
  if (results.join_ended) end_join();
  if (results.stand_ins > 0) unfinished_ += results.stand_ins;
  if (!results.retired.empty()) unfinished_ -= results.retired.size();
  step.polling = pipeline_->needs_polling(leaving_ || unfinished_ > 0 || relays_);
  step.lockstep = pipeline_->is_in_lockstep();
  step.finished = pipeline_->finished();
  driving.unlock();

  // Outside the lock, since freeing a tensor can run anything; and before the waiter goes on, so
  // that it finds its tensors no longer shared.
  for (Operation* operation : results.retired) {
    operation->first.allocate = nullptr;
    operation->group.clear();
    operation->owner = nullptr;
    operation->end(Operation::kUnretired);
  }
  for (Operation* operation : results.completed) operation->end(Operation::kIncomplete);
  if (!results.completed.empty() || (step.moved && step.finished)) bell_.ring(Doorbell::kCallers);
  step.moved |= !results.completed.empty();
  return step;
}

template <typename Done>
bool Engine::drive(Done& done, Clock::time_point& idle_since, bool interruptible) {
  const CallInProgress call;
  ++callers_;
  bell_.stop_listening(Doorbell::kBackground);
  Step last;
  std::optional<Clock::time_point> first_sleep;
  bool pauses = false;
  while (!pauses && !done(last)) {
    last = step(true);
    if (last.moved) {
      idle_since = kNotIdle;
      continue;
    }
    const Clock::time_point now = Clock::now();
    idle_since = std::min(idle_since, now);
    const Duration idle = now - idle_since;
    if (idle < kSpin && membership_.cores >= 1) {
      relax();
    } else if (idle < kYield) {
      std::this_thread::yield();
    } else {
      const std::uint32_t ticket = bell_.ticket(Doorbell::kCallers);
      bell_.listen(Doorbell::kCallers);
      last = step(true);
      if (last.moved) idle_since = kNotIdle;
      if (last.moved || done(last)) continue;
      bell_.sleep(Doorbell::kCallers, ticket, sleep_limit(last.polling, idle));
      if (!interruptible || interruption_check() == nullptr) continue;
      if (!first_sleep) first_sleep = now;
      pauses = Clock::now() - *first_sleep >= kBetweenChecks;
    }
  }
  if (--callers_ == 0 && (unfinished_ > 0 || last.polling || relays_)) hand_over();
  return !pauses;
}

template <typename Done>
void Engine::drive_until(Done done, bool interruptible) {
  Clock::time_point idle_since = kNotIdle;
  while (!drive(done, idle_since, interruptible)) {
    if (const InterruptionCheck check = interruption_check()) check();
  }
}

void Engine::wait(Operation& operation) {
  if (!operation.is_complete()) {
    operation.speculative.store(false, std::memory_order_relaxed);
    operation.awaited.store(true, std::memory_order_relaxed);
    require_original_process();
    const bool traced = recorder_->is_on();
    const Clock::time_point begin = traced ? Clock::now() : Clock::time_point{};
    drive_until([&](const Step&) { return operation.is_complete(); }, /*interruptible=*/true);
    if (traced) record_wait(*recorder_, operation, begin);
  }
  after_wait();
  if (operation.error && stops_the_runtime(operation.error->code())) failure_seen_ = true;
  if (!operation.spoiled) return;
  const std::scoped_lock lock(queue_mutex_);
  check_open();
}

bool Engine::poll(const Operation& operation) {
  if (operation.is_complete()) return true;
  require_original_process();
  const CallInProgress call;
  if (std::unique_lock driving(drive_mutex_, std::try_to_lock); driving) {
    if (step(std::move(driving), true).moved && unfinished_ > 0) hand_over();
  }
  return operation.is_complete();
}

void Engine::settle_set(int id, bool free) {
  drive_until([&](const Step&) {
    const std::scoped_lock driving(drive_mutex_);
    return pipeline_->settle_set(id, free);
  });
}

void Engine::order_timeline(const TimelineCommand& order) {
  const std::scoped_lock driving(drive_mutex_);
  if (pipeline_) pipeline_->courier().order(order);
}

std::optional<int> Engine::timeline_verdict(Duration patience) {
  std::optional<int> verdict;
  drive_until([&, deadline = Clock::now() + patience](const Step&) {
    const std::scoped_lock driving(drive_mutex_);
    if (pipeline_) verdict = pipeline_->courier().verdict();
    return verdict || Clock::now() > deadline;
  });
  return verdict;
}

void Engine::hand_over() {
  if (!nudged_) nudged_ = true;
  if (dormant_ && dormant_.exchange(false)) bell_.wake(Doorbell::kBackground);
}

void Engine::step_while_moving() {
  Clock::time_point last_move = Clock::now();
  while (callers_ == 0 && !stopping_) {
    const Step last = step(false);
    const Clock::time_point now = Clock::now();
    if (last.moved) {
      last_move = now;
    } else if (last.lockstep && membership_.cores >= 1 && now - last_move < kSpinBetweenChunks) {
      relax();
    } else {
      return;
    }
  }
}

void Engine::run_in_background() {
  enter_background_thread("halay-engine");
  Clock::time_point gather_until, last_move = Clock::now();
  while (true) {
    const std::uint32_t ticket = bell_.ticket(Doorbell::kBackground);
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
      if (unfinished_ > 0 || relays_) bell_.listen(Doorbell::kBackground);
      const Step last = step(take);
      now = Clock::now();
      if (last.moved) {
        bell_.stop_listening(Doorbell::kBackground);
        step_while_moving();
        last_move = Clock::now();
        continue;
      }
      limit = sleep_limit(last.polling, now - last_move);
    }

    if (now < gather_until) {
      limit = std::min<Duration>(limit, gather_until - now);
    } else {
      dormant_ = true;
      if (nudged_) limit = 0s;
    }
    if (limit > 0s) bell_.sleep(Doorbell::kBackground, ticket, limit);
    dormant_ = false;
  }
}

void Engine::shutdown() {
  if (is_forked_child() || interrupted_a_call()) return;
  const std::scoped_lock once(shutdown_mutex_);
  if (!background_.joinable()) return;
  {
    const std::scoped_lock lock(queue_mutex_);
    accepting_ = false;
  }
  step(true);
  {
    const std::scoped_lock driving(drive_mutex_);
    pipeline_->leave();
    leaving_ = true;
  }

  bool finished = false;
  std::optional<Clock::time_point> deadline;
  drive_until(
      [&](const Step& last) {
        finished = last.finished;
        if (last.in_doubt && !deadline) deadline = Clock::now() + kPatienceAfterFailure;
        return finished || (last.in_doubt && Clock::now() > *deadline);
      },
      /*interruptible=*/true);
  if (!finished) {
    const std::scoped_lock lock(queue_mutex_);
    log(membership_.settings.log_level, LogLevel::Error,
        concat("rank ", membership_.place.rank,
               " shuts down without the others, since some have not reacted to the failure",
               failure_ && !failure_seen_ ? concat(": ", failure_->reason()) : ""));
  }
  const std::scoped_lock unchanged(changes_mutex_);
  stop(finished);
}

void Engine::abandon() {
  // A shutdown on another thread may wait for ever, and must not hold up a failing process.
  const std::unique_lock once(shutdown_mutex_, std::try_to_lock);
  if (once && background_.joinable()) stop(false);
}

void Engine::stop(bool cleanly) {
  stopping_ = true;
  bell_.wake(Doorbell::kBackground);
  background_.join();

  const std::scoped_lock driving(drive_mutex_);
  {
    const std::scoped_lock lock(queue_mutex_);
    accepting_ = false;
    gpu_ = nullptr;
    for (const auto& [id, set] : sets_) set.team->removed = true;
  }
  try {
    cleanly = cleanly && pipeline_->close(new_team_ == nullptr, kPatienceAfterFailure);
  } catch (const Error& error) {
    log(membership_.settings.log_level, LogLevel::Error, error.reason());
    cleanly = false;
  }
  if (!cleanly) {
    std::ignore = new_fabric_.release();  // To free it takes the other ranks.
    pipeline_->abandon();
    mpi::skip_finalize();
    static auto* const in_use_by_mpi = new std::list<std::unique_ptr<Pipeline>>;
    in_use_by_mpi->push_back(std::move(pipeline_));
  }
  pipeline_.reset();
  const std::scoped_lock lock(queue_mutex_);
  operations_.clear_idle();
}

}  // namespace halay
