#include "runtime/engine/engine.h"

#include <pthread.h>

#include <csignal>

#include "runtime/common/backoff.h"
#include "runtime/common/log.h"
#include "runtime/common/text.h"
#include "runtime/engine/process.h"
#include "runtime/mpi/lifetime.h"

namespace halay {
namespace {

using namespace std::chrono_literals;

// A waiting caller spins, then yields its core between looks, then sleeps. The background thread
// never yields, since a computation that got the core would keep it for a whole time slice.
constexpr Duration kSpin = 10us;
constexpr Duration kYield = 300us;
constexpr Duration kLongestSleep = 100ms;

Duration sleep_limit(bool polling, Duration waited) {
  return polling ? polling_interval(waited) : kLongestSleep;
}

thread_local int calls_in_progress = 0;

struct CallInProgress {
  CallInProgress() { ++calls_in_progress; }
  CallInProgress(const CallInProgress&) = delete;
  CallInProgress& operator=(const CallInProgress&) = delete;
  ~CallInProgress() { --calls_in_progress; }
};

std::string unnamed(std::uint64_t number) {
  return "unnamed." + std::to_string(number);
}

}  // namespace

Engine::Engine(mpi::Communicator world, Membership membership)
    : membership_(std::move(membership)),
      pipeline_(std::make_unique<Pipeline>(std::move(world), membership_)),
      doorbells_(pipeline_->fabric().doorbells()),
      bell_(*doorbells_.by_rank[membership_.place.rank]),
      cpu_backend_(pipeline_->fabric().cpu_backend()),
      device_backend_(pipeline_->fabric().device_backend()),
      background_([this] { run_in_background(); }) {}

Engine::~Engine() {
  abandon();
}

bool Engine::interrupted_a_call() {
  return calls_in_progress > 0;
}

void Engine::check(const std::string& name, const Signature& signature) const {
  check_request(name, signature, membership_.place.size);
  if (signature.device == DeviceKind::Cpu || nccl_built()) return;
  throw Error(ErrorCode::InvalidArgument,
              format_op(signature.collective, name) +
                  ": the tensor is on a GPU, but Halay was built without NCCL");
}

std::shared_ptr<Operation> Engine::describe(Request request) const {
  check(request.name, request.signature);
  const Collective collective = request.signature.collective;
  auto operation = std::make_shared<Operation>();
  const std::size_t bytes = collective == Collective::Barrier ? 0 : byte_count(request.signature);
  const bool gathers = collective == Collective::Allgather;
  const bool reads =
      collective != Collective::Broadcast || request.signature.root == membership_.place.rank;
  if ((bytes > 0 && reads && request.input == nullptr) ||
      (gathers ? !request.allocate : bytes > 0 && request.output == nullptr)) {
    throw Error(ErrorCode::InvalidArgument,
                format_op(collective, request.name) + ": its input or output is missing");
  }

  operation->bytes = bytes;
  if (gathers) {
    // Each rank votes its rows into a word of its own, so that all learn everybody's.
    operation->votes.resize(membership_.place.size);
    operation->votes[membership_.place.rank] = std::exchange(request.signature.shape.front(), 1);
    operation->bytes = byte_count(request.signature);
    operation->allocate = std::move(request.allocate);
  } else if (collective == Collective::Barrier) {
    request.signature.shape = {static_cast<std::int64_t>(request.votes.size())};
    operation->votes = std::move(request.votes);
  }
  operation->name = std::move(request.name);
  operation->signature = canonical(std::move(request.signature));
  operation->input = static_cast<const std::byte*>(request.input);
  operation->output = static_cast<std::byte*>(request.output);
  operation->owner = std::move(request.owner);
  if (request.speculative) operation->speculative = true;
  operation->device_index = request.device_index;
  operation->stream = request.stream;
  if (!membership_.settings.timeline.empty()) operation->submitted = Clock::now();
  return operation;
}

void Engine::check_open() {
  if (failure_) {
    failure_seen_ = true;
    throw Error(*failure_);
  }
  if (!accepting_) throw Error(ErrorCode::InvalidUsage, "the runtime has been shut down");
}

std::string Engine::automatic_name() {
  require_original_process();
  const std::scoped_lock lock(queue_mutex_);
  return unnamed(++unnamed_);
}

std::shared_ptr<Operation> Engine::submit(Request request, bool will_wait) {
  require_original_process();
  const CallInProgress call;
  std::shared_ptr<Operation> operation = describe(std::move(request));
  Operations node{operation};
  operation->position = node.begin();
  bool urgent = false;
  {
    const std::scoped_lock lock(queue_mutex_);
    check_open();
    if (operation->signature.device == DeviceKind::Cuda) {
      operation->ready.push_back(device_backend_->mark(operation->device_index, operation->stream));
      exit_before_cuda();
    }
    // Only now, so that a refused call uses up no number and ranks stay in step.
    if (operation->name.empty()) {
      operation->name = unnamed(++unnamed_);
      operation->reusable = false;
    }
    if (!names_in_use_.insert(operation->name).second) {
      throw Error(ErrorCode::InvalidUsage,
                  format_op(operation->signature.collective, operation->name) +
                      ": this rank has an op of that name in flight. Wait for it first, or choose "
                      "another name.");
    }
    urgent = queued_bytes_ < kEagerBytes && queued_bytes_ + operation->bytes >= kEagerBytes;
    queued_bytes_ += operation->bytes;
    queue_.splice(queue_.end(), node);
    ++unfinished_;
    if (queue_.size() == 1) queued_ = true;
  }
  if (will_wait) return operation;

  if (callers_ > 0) {
    bell_.ring(Doorbell::kCallers);  // The last of them to leave hands over what is left.
  } else if (urgent) {
    urgent_ = true;
    nudged_ = true;
    bell_.wake(Doorbell::kBackground);
  } else {
    hand_over();
  }
  return operation;
}

void Engine::let_go(Operation& operation) {
  if (!is_forked_child() && !operation.seen.exchange(true)) release_name(operation);
}

void Engine::release_name(Operation& operation) {
  if (--operation.name_holders > 0) return;
  const CallInProgress call;
  const std::scoped_lock lock(queue_mutex_);
  names_in_use_.erase(operation.name);
}

Engine::Step Engine::step(std::unique_lock<std::mutex> driving, bool take_submissions) {
  if (!pipeline_) return {.finished = true};
  Operations submitted;
  if (take_submissions && queued_) {
    const std::scoped_lock lock(queue_mutex_);
    submitted.splice(submitted.end(), queue_);
    queued_bytes_ = 0;
    queued_ = false;
  }

  Pipeline::Results results;
  const bool had_failed = pipeline_->failure().has_value();
  if (had_failed && (failure_seen_ || leaving_)) pipeline_->acknowledge_failure();
  Step step{.moved = pipeline_->step(submitted, results)};
  if (pipeline_->failure()) {
    step.in_doubt = !pipeline_->all_know_of_failure();
    const std::scoped_lock lock(queue_mutex_);
    if (!had_failed) failure_ = pipeline_->failure();
  }
  if (!results.retired.empty()) unfinished_ -= results.retired.size();
  step.polling = pipeline_->needs_polling(leaving_ || unfinished_ > 0);
  step.finished = pipeline_->finished();
  driving.unlock();

  // Outside the lock, since freeing a tensor can run anything; and before the waiter goes on, so
  // that it finds its tensors no longer shared.
  for (const std::shared_ptr<Operation>& operation : results.retired) {
    operation->allocate = nullptr;
    operation->owner = nullptr;
  }
  for (const std::shared_ptr<Operation>& operation : results.completed) {
    release_name(*operation);
    operation->complete = true;
  }
  if (!results.completed.empty() || (step.moved && step.finished)) bell_.ring(Doorbell::kCallers);
  step.moved |= !results.completed.empty();
  return step;
}

template <typename Done>
void Engine::drive_until(Done done) {
  const CallInProgress call;
  ++callers_;
  bell_.stop_listening(Doorbell::kBackground);
  Step last;
  std::optional<Clock::time_point> idle_since;
  while (!done(last)) {
    last = step(true);
    if (last.moved) {
      idle_since.reset();
      continue;
    }
    const Clock::time_point now = Clock::now();
    if (!idle_since) idle_since = now;
    const Duration idle = now - *idle_since;
    if (idle < kSpin) {
      relax();
    } else if (idle < kYield) {
      std::this_thread::yield();
    } else {
      const std::uint32_t ticket = bell_.ticket(Doorbell::kCallers);
      bell_.listen(Doorbell::kCallers);
      last = step(true);
      if (last.moved) idle_since.reset();
      if (last.moved || done(last)) continue;
      bell_.sleep(Doorbell::kCallers, ticket, sleep_limit(last.polling, idle));
    }
  }
  if (--callers_ == 0 && (unfinished_ > 0 || last.polling)) hand_over();
}

void Engine::wait(Operation& operation) {
  if (!operation.complete) {
    if (operation.speculative) operation.speculative = false;
    require_original_process();
    drive_until([&](const Step&) { return operation.complete.load(); });
  }
  if (operation.error && operation.error->code() >= ErrorCode::Timeout) failure_seen_ = true;
}

bool Engine::poll(const Operation& operation) {
  if (operation.complete) return true;
  require_original_process();
  const CallInProgress call;
  if (std::unique_lock driving(drive_mutex_, std::try_to_lock); driving) {
    if (step(std::move(driving), true).moved && unfinished_ > 0) hand_over();
  }
  return operation.complete;
}

void Engine::hand_over() {
  if (!nudged_) nudged_ = true;
  if (dormant_ && dormant_.exchange(false)) bell_.wake(Doorbell::kBackground);
}

void Engine::run_in_background() {
  pthread_setname_np(pthread_self(), "halay-engine");
  sigset_t signals;  // The application's handlers belong on its own threads.
  sigfillset(&signals);
  for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&signals, fault);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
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
      // With nothing of its own pending, no message can be urgent: every op needs this rank.
      if (unfinished_ > 0) bell_.listen(Doorbell::kBackground);
      const Step last = step(take);
      now = Clock::now();
      if (last.moved) {
        last_move = now;
        bell_.stop_listening(Doorbell::kBackground);
        while (callers_ == 0 && !stopping_ && step(false).moved) last_move = Clock::now();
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
  drive_until([&](const Step& last) {
    finished = last.finished;
    if (last.in_doubt && !deadline) deadline = Clock::now() + kPatienceAfterFailure;
    return finished || (last.in_doubt && Clock::now() > *deadline);
  });
  if (!finished) {
    log(membership_.settings.log_level, LogLevel::Error,
        concat("rank ", membership_.place.rank,
               " shuts down without the others, since some have not reacted to the failure"));
  }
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
    device_backend_ = nullptr;
  }
  try {
    cleanly = cleanly && pipeline_->close(kPatienceAfterFailure);
  } catch (const Error& error) {
    log(membership_.settings.log_level, LogLevel::Error, error.reason());
    cleanly = false;
  }
  if (!cleanly) {
    pipeline_->abandon();
    mpi::skip_finalize();
    static auto* const in_use_by_mpi = new std::list<std::unique_ptr<Pipeline>>;
    in_use_by_mpi->push_back(std::move(pipeline_));
  }
  pipeline_.reset();
}

}  // namespace halay
