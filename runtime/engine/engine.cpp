#include "runtime/engine/engine.h"

#include <list>
#include <numeric>

#include "runtime/common/backoff.h"
#include "runtime/common/key.h"
#include "runtime/common/log.h"
#include "runtime/common/text.h"
#include "runtime/common/thread.h"
#include "runtime/engine/process.h"
#include "runtime/engine/requests.h"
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

std::shared_ptr<Team> make_everyone(const Place& place) {
  std::vector<int> ranks(place.size);
  std::iota(ranks.begin(), ranks.end(), 0);
  return std::make_shared<Team>(0, std::move(ranks), place.rank);
}

[[noreturn]] void throw_no_such_set(int id) {
  throw Error(ErrorCode::InvalidArgument,
              id < 0 ? "the process set has been removed" : concat("there is no process set ", id));
}

}  // namespace

Engine::Engine(mpi::Communicator world, Membership membership)
    : membership_(std::move(membership)),
      everyone_(make_everyone(membership_.place)),
      pipeline_(std::make_unique<Pipeline>(std::move(world), membership_, everyone_)),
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
  return calls_in_progress > 0;
}

void Engine::check(const Request& request) const {
  check(request, *team(request.signature.process_set));
}

void Engine::check(const Request& request, const Team& team) const {
  const Signature& signature = request.signature;
  check_request(request.name, signature, team);
  if (signature.collective == Collective::Alltoall) check_splits(request, team.size());
  if (signature.device == DeviceKind::Cpu || cuda_built()) return;
  throw Error(ErrorCode::InvalidArgument,
              format_op(signature.collective, request.name) +
                  ": the tensor is on a GPU, but Halay was built without CUDA");
}

// A failure here concerns only the caller, since no other rank has heard of the op.
std::shared_ptr<Fence> Engine::mark_ready(const Request& request) {
  try {
    std::shared_ptr<Fence> ready = gpu_->mark(request.device_index, request.stream);
    exit_before_cuda();
    return ready;
  } catch (const Error& error) {
    throw Error(ErrorCode::InvalidArgument,
                format_op(request.signature.collective, request.name) + ": " + error.reason());
  }
}

std::string_view Engine::gpu_backend() const {
  const std::scoped_lock lock(queue_mutex_);
  return gpu_ != nullptr ? gpu_->way() : "";
}

// Ranks come out of a join with different counts, so they start again.
std::string Engine::next_name(int set) {
  const auto found = sets_.find(set);
  if (found == sets_.end()) throw_no_such_set(set);
  const std::string number = std::to_string(++found->second.unnamed);
  return joins_ == 0 ? "unnamed." + number : "unnamed." + std::to_string(joins_) + '.' + number;
}

void Engine::end_join() {
  const std::scoped_lock lock(queue_mutex_);
  joining_ = false;
  ++joins_;
  for (auto& [id, set] : sets_) set.unnamed = 0;
}

Operation& Engine::claim(const Request& request) {
  const int set = request.signature.process_set;
  const bool named = !request.name.empty();
  std::string made;
  if (!named) made = next_name(set);
  if (!is_own_key(set, request.name)) made = key_of(set, named ? request.name : made);
  const std::string& key = made.empty() ? request.name : made;
  Operation* operation = operations_.claim(key);
  if (operation == nullptr) {
    throw Error(ErrorCode::InvalidUsage,
                format_op(request.signature.collective, key) +
                    ": this rank has an op of that name in flight. Wait for it first, or choose "
                    "another name.");
  }
  operation->reusable = named;
  return *operation;
}

void Engine::check_open() {
  if (failure_) {
    failure_seen_ = true;
    throw Error(*failure_);
  }
  if (!accepting_) throw Error(ErrorCode::InvalidUsage, "the runtime has been shut down");
}

std::string Engine::automatic_name(int set) {
  require_original_process();
  const std::scoped_lock lock(queue_mutex_);
  return next_name(set);
}

void Engine::bind_gpu(int device_index) {
  const std::scoped_lock lock(queue_mutex_);
  check_open();
  if (gpu_ == nullptr) throw Error(ErrorCode::InvalidArgument, "Halay was built without CUDA");
  gpu_->bind(device_index);
  exit_before_cuda();
}

Operation& Engine::submit(const Request& request, bool will_wait) {
  require_original_process();
  const CallInProgress call;
  const int set = request.signature.process_set;
  const std::shared_ptr<Team> subset = set == 0 ? nullptr : team(set);
  const Team& members = subset ? *subset : *everyone_;
  check(request, members);
  check_buffers(request, members);

  std::unique_lock lock(queue_mutex_);
  check_open();
  if (members.removed) throw_no_such_set(-1);
  if (joining_) {
    throw Error(ErrorCode::InvalidUsage, format_op(request.signature.collective, request.name) +
                                             ": another thread of this rank is in join()");
  }
  std::shared_ptr<Fence> ready;
  if (request.signature.device == DeviceKind::Cuda) ready = mark_ready(request);
  // Only now, so that a refused call uses up no automatic name and ranks stay in step.
  Operation& operation = claim(request);
  describe(request, members, operation);
  joining_ = request.signature.collective == Collective::Join;
  if (!membership_.settings.timeline.empty()) operation.submitted = Clock::now();
  if (ready) operation.ready.push_back(std::move(ready));
  queue_.push_back(&operation);
  operation.holds.store(Operation::kAllHolds, std::memory_order_relaxed);  // The lock publishes it.
  const bool urgent = queued_bytes_ >= kEagerBytes && !urgent_;
  queued_bytes_ += operation.first.bytes;
  ++unfinished_;
  if (queue_.size() == 1) queued_ = true;
  lock.unlock();
  if (will_wait || request.more_follows) return operation;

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
  if (--callers_ == 0 && (unfinished_ > 0 || last.polling || relays_)) hand_over();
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

std::shared_ptr<Team> Engine::team(int id) const {
  if (id == 0) return everyone_;
  const std::scoped_lock lock(queue_mutex_);
  const auto set = sets_.find(id);
  if (set == sets_.end()) throw_no_such_set(id);
  return set->second.team;
}

std::shared_ptr<Team> Engine::find_set(const std::vector<int>& ranks) const {
  const std::scoped_lock lock(queue_mutex_);
  const auto set = std::ranges::find_if(
      sets_, [&](const auto& each) { return each.second.team->ranks == ranks; });
  return set == sets_.end() ? nullptr : set->second.team;
}

// MPI makes a set's communicators in calls that block, for ever if a rank is stopped. So they get a
// thread that can be left behind.
void Engine::start_building_set(std::vector<int> ranks) {
  new_team_ = std::make_shared<Team>(++last_set_, std::move(ranks), membership_.place.rank);
  std::packaged_task<std::unique_ptr<Fabric>()> task(
      [pipeline = pipeline_.get(), team = new_team_] {
        enter_background_thread("halay-set");
        return pipeline->make_fabric(team);
      });
  new_fabric_ = task.get_future();
  std::thread(std::move(task)).detach();
}

bool Engine::is_set_built(Duration patience) const {
  return new_fabric_.wait_for(patience) == std::future_status::ready;
}

std::shared_ptr<Team> Engine::add_built_set() {
  const CallInProgress call;
  std::shared_ptr<Team> team = std::move(new_team_);
  std::unique_ptr<Fabric> fabric = new_fabric_.get();
  const std::scoped_lock driving(drive_mutex_);
  pipeline_->add_set(*team, std::move(fabric));
  relays_ = pipeline_->relays();
  const std::scoped_lock lock(queue_mutex_);
  sets_[team->id] = {team};
  return team;
}

void Engine::bar_set(Team& team, bool barred) {
  const std::scoped_lock lock(queue_mutex_);
  team.removed = barred;
}

void Engine::close_set(int id) {
  {
    const std::scoped_lock driving(drive_mutex_);
    pipeline_->close_set(id);
    relays_ = pipeline_->relays();
  }
  settle_set(id, /*free=*/false);
}

void Engine::free_set(int id) {
  settle_set(id, /*free=*/true);
  const std::scoped_lock lock(queue_mutex_);
  sets_.erase(id);
}

void Engine::settle_set(int id, bool free) {
  drive_until([&](const Step&) {
    const std::scoped_lock driving(drive_mutex_);
    return pipeline_->settle_set(id, free);
  });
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
    cleanly = cleanly && pipeline_->close(!new_fabric_.valid(), kPatienceAfterFailure);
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
