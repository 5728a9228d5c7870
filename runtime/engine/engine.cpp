#include "runtime/engine/engine.h"

#include <list>

#include "runtime/common/backoff.h"
#include "runtime/common/log.h"
#include "runtime/common/text.h"
#include "runtime/common/thread.h"
#include "runtime/engine/process.h"
#include "runtime/mpi/lifetime.h"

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

bool stops_the_runtime(ErrorCode code) {
  return code == ErrorCode::Timeout || code == ErrorCode::Aborted;
}

void check_parts(const Request& request) {
  const Signature& signature = request.signature;
  const auto refuse = [&](const std::string& reason) {
    throw Error(ErrorCode::InvalidArgument,
                format_op(signature.collective, request.name) + ": " + reason);
  };
  if (signature.collective != Collective::Allreduce || signature.device != DeviceKind::Cpu) {
    refuse("only an allreduce on the CPU can have parts");
  }
  std::size_t left = byte_count(signature);
  for (const Part& part : request.parts) {
    const std::size_t bytes = byte_count(signature.dtype, part.shape);
    if (bytes > left) refuse("its parts have more elements than its shape");
    if (bytes > 0 && (part.input == nullptr || part.output == nullptr)) {
      refuse("the input or output of " + quote(part.name) + " is missing");
    }
    left -= bytes;
  }
  if (left > 0) refuse("its parts have fewer elements than its shape");
}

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
  if (signature.device == DeviceKind::Cpu || cuda_built()) return;
  throw Error(ErrorCode::InvalidArgument,
              format_op(signature.collective, name) +
                  ": the tensor is on a GPU, but Halay was built without CUDA");
}

void Engine::check_buffers(const Request& request) const {
  if (!request.parts.empty()) return check_parts(request);
  const Collective collective = request.signature.collective;
  const bool empty = collective == Collective::Barrier || byte_count(request.signature) == 0;
  const bool reads =
      collective != Collective::Broadcast || request.signature.root == membership_.place.rank;
  const bool has_output = collective == Collective::Allgather ? request.allocate != nullptr
                                                              : empty || request.output != nullptr;
  if (has_output && (empty || !reads || request.input != nullptr)) return;
  throw Error(ErrorCode::InvalidArgument,
              format_op(collective, request.name) + ": its input or output is missing");
}

// A failure here concerns only the caller, since no other rank has heard of the op.
std::shared_ptr<Fence> Engine::mark_ready(const Request& request) {
  try {
    std::shared_ptr<Fence> ready = device_backend_->mark(request.device_index, request.stream);
    exit_before_cuda();
    return ready;
  } catch (const Error& error) {
    throw Error(ErrorCode::InvalidArgument,
                format_op(request.signature.collective, request.name) + ": " + error.reason());
  }
}

std::string_view Engine::gpu_backend() const {
  const std::scoped_lock lock(queue_mutex_);
  return device_backend_ != nullptr ? device_backend_->way() : "";
}

Operation& Engine::claim(const Request& request) {
  const bool named = !request.name.empty();
  Operation* operation =
      named ? operations_.claim(request.name) : operations_.claim(unnamed(++unnamed_));
  if (operation == nullptr) {
    throw Error(ErrorCode::InvalidUsage,
                format_op(request.signature.collective, named ? request.name : unnamed(unnamed_)) +
                    ": this rank has an op of that name in flight. Wait for it first, or choose "
                    "another name.");
  }
  operation->reusable = named;
  return *operation;
}

// Sets every field that an earlier op of this name may have left.
void Engine::describe(const Request& request, Operation& operation) const {
  Signature& signature = operation.signature = request.signature;
  operation.votes.clear();
  if (signature.collective == Collective::Allgather) {
    // Each rank votes its rows into a word of its own, so that all learn everybody's.
    operation.votes.resize(membership_.place.size);
    operation.votes[membership_.place.rank] = std::exchange(signature.shape.front(), 1);
    operation.allocate = request.allocate;
  } else if (signature.collective == Collective::Barrier) {
    signature.shape = {static_cast<std::int64_t>(request.votes.size())};
    operation.votes = request.votes;
  }
  operation.bytes = signature.collective == Collective::Barrier ? 0 : byte_count(signature);
  make_canonical(signature);
  operation.error.reset();
  operation.speculative.store(request.speculative, std::memory_order_relaxed);
  operation.spoiled.store(false, std::memory_order_relaxed);
  operation.running = false;
  operation.input = static_cast<const std::byte*>(request.input);
  operation.output = static_cast<std::byte*>(request.output);
  operation.owner = request.owner;
  operation.parts = request.parts;
  operation.stream = request.stream;
  operation.ready.clear();
  operation.done.reset();
  if (!membership_.settings.timeline.empty()) operation.submitted = Clock::now();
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

Operation& Engine::submit(const Request& request, bool will_wait) {
  require_original_process();
  const CallInProgress call;
  check(request.name, request.signature);
  check_buffers(request);

  std::unique_lock lock(queue_mutex_);
  check_open();
  std::shared_ptr<Fence> ready;
  if (request.signature.device == DeviceKind::Cuda) ready = mark_ready(request);
  // Only now, so that a refused call uses up no automatic name and ranks stay in step.
  Operation& operation = claim(request);
  describe(request, operation);
  if (ready) operation.ready.push_back(std::move(ready));
  queue_.push_back(&operation);
  operation.holds.store(Operation::kAllHolds, std::memory_order_relaxed);  // The lock publishes it.
  const bool urgent = queued_bytes_ >= kEagerBytes && !urgent_;
  queued_bytes_ += operation.bytes;
  ++unfinished_;
  if (queue_.size() == 1) queued_ = true;
  lock.unlock();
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
  if (!results.retired.empty()) unfinished_ -= results.retired.size();
  step.polling = pipeline_->needs_polling(leaving_ || unfinished_ > 0);
  step.lockstep = pipeline_->is_in_lockstep();
  step.finished = pipeline_->finished();
  driving.unlock();

  // Outside the lock, since freeing a tensor can run anything; and before the waiter goes on, so
  // that it finds its tensors no longer shared.
  for (Operation* operation : results.retired) {
    operation->allocate = nullptr;
    operation->owner = nullptr;
    operation->end(Operation::kUnretired);
  }
  for (Operation* operation : results.completed) operation->end(Operation::kIncomplete);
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
    if (idle < kSpin && membership_.cores >= 1) {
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
  if (!operation.is_complete()) {
    operation.speculative.store(false, std::memory_order_relaxed);
    require_original_process();
    drive_until([&](const Step&) { return operation.is_complete(); });
  }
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
      // With nothing of its own pending, no message can be urgent: every op needs this rank.
      if (unfinished_ > 0) bell_.listen(Doorbell::kBackground);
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
  const std::scoped_lock lock(queue_mutex_);
  operations_.clear_idle();
}

}  // namespace halay
