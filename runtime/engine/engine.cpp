#include "runtime/engine/engine.h"

#include "runtime/collectives/requests.h"
#include "runtime/core/key.h"
#include "runtime/core/log.h"
#include "runtime/core/process.h"
#include "support/text.h"
#include "timeline/record/stages.h"

namespace halay {
namespace {

std::shared_ptr<Group> world_of(const Place& place) {
  return Group::world(place.rank, place.size);
}

}  // namespace

Engine::Engine(std::shared_ptr<Transport> transport, Membership membership,
               std::shared_ptr<timeline::Recorder> recorder)
    : membership_(std::move(membership)),
      world_(world_of(membership_.shown_place())),
      recorder_(recorder ? std::move(recorder)
                         : std::make_shared<timeline::Recorder>(membership_.place.rank)),
      idle_pipeline_(std::make_unique<Pipeline>(
          std::move(transport), membership_,
          membership_.likely_place ? world_of(membership_.place) : world_, recorder_, doorbell_,
          *sources_)),
      cpu_backend_(idle_pipeline_->cpu_backend()),
      queue_(idle_pipeline_->gpu(), *recorder_, membership_.tree.in_job(membership_.place.rank)),
      driver_(std::move(idle_pipeline_), queue_, doorbell_, /*may_spin=*/membership_.cores >= 1,
              membership_.is_elastic),
      sets_(world_, driver_) {
  if (!membership_.likely_place) return;
  queue_.fail(Error(ErrorCode::InvalidUsage,
                    concat("this worker has started while the others train, and joins them only in "
                           "elastic.run.",
                           kNewLine, "Move every collective into the function that it runs.")),
              {});
}

Engine::~Engine() {
  abandon();
}

void Engine::check(const Request& request, const Group& members) {
  const Signature& signature = request.signature;
  check_request(request.name, signature, members);
  rules_of(signature.collective).check(request, members);
  if (signature.device == DeviceKind::Cpu || cuda_built()) return;
  throw Error(ErrorCode::InvalidArgument,
              concat(format_op(signature.collective, request.name),
                     ": the tensor is on a GPU, but Halay was built without CUDA.", kNewLine,
                     "Build it again: give CMake -DHALAY_CUDA=ON, or run", kNewLine,
                     "CMAKE_ARGS=-DHALAY_CUDA=ON pip install --force-reinstall --no-deps "
                     "--no-cache-dir SOURCE"));
}

Operation& Engine::submit(const Request& request, bool will_wait, Fetch* fetch) {
  require_own_process();
  const CallInProgress call;
  const int set = request.signature.process_set;
  const std::shared_ptr<Group> subset = set == 0 ? nullptr : sets_.get(set);
  const Group& members = subset ? *subset : *world_;
  check(request, members);
  check_buffers(request, members);
  // The timeline of another runtime must not take a process group's waits for compute.
  if (timeline::records_stages() && !recorder_->is_on() && fetch == nullptr &&
      !request.signature.origin.place.empty())
    timeline::count_c10d_op();
  const auto [operation, is_backlog] = queue_.push(request, members, fetch);
  if (!will_wait && !request.more_follows) driver_.notify(is_backlog);
  return operation;
}

void Engine::wait(Operation& operation) {
  if (!operation.is_complete()) {
    operation.speculative.store(false, std::memory_order_relaxed);
    operation.awaited.store(true, std::memory_order_relaxed);
    require_own_process();
    const bool traced = recorder_->is_on();
    const Clock::time_point begin = traced ? Clock::now() : Clock::time_point{};
    driver_.drive_until_complete(operation);
    if (traced) record_wait(*recorder_, operation, begin);
  }
  after_wait();
  if (operation.error) {
    const ErrorCode code = operation.error->code();
    if (code == ErrorCode::Timeout || code == ErrorCode::Aborted) queue_.note_failure_seen();
  }
  if (operation.spoiled) queue_.check_open();
}

bool Engine::poll(const Operation& operation) {
  if (operation.is_complete()) return true;
  require_own_process();
  driver_.poll();
  return operation.is_complete();
}

void Engine::wait_for(Operation& operation, Duration limit) {
  if (operation.is_complete()) return;
  require_own_process();
  const Clock::time_point deadline = Clock::now() + limit;
  operation.spared_until = deadline;
  driver_.drive_until(
      [&](const Driver::Step&) { return operation.is_complete() || Clock::now() >= deadline; },
      /*interruptible=*/true);
}

void Engine::on_complete(Operation& operation, std::function<void()> notify) {
  require_own_process();
  operation.speculative.store(false, std::memory_order_relaxed);
  if (recorder_->is_on()) {
    notify = [this, &operation, notify = std::move(notify)] {
      record_future_wait(*recorder_, operation);
      notify();
    };
  }
  driver_.on_complete(operation, std::move(notify));
}

void Engine::leave() {
  if (is_inherited() || CallInProgress::exists()) return;
  queue_.close();
  driver_.leave();
}

void Engine::abort() {
  require_own_process();
  driver_.between_steps([](Pipeline& pipeline) {
    if (pipeline.failure()) return;
    pipeline.fail_at_next_step(
        std::make_exception_ptr(Error(ErrorCode::Aborted, "it has called abort()")));
  });
  queue_.note_failure_seen();
  driver_.drive_until([](const Driver::Step& last) { return last.failed || last.finished; });
  driver_.poll();  // Sends the news.
}

bool Engine::drop(const Error& error) {
  require_own_process();
  queue_.fail(error, {});
  queue_.note_failure_seen();
  queue_.close();
  bool is_device_stuck = false;
  driver_.between_steps([&](Pipeline& pipeline) { pipeline.give_up(error); });
  driver_.drive_until([this](const Driver::Step& last) {
    return last.finished || (last.failed && queue_.unfinished() == 0);
  });
  const std::scoped_lock once(shutdown_mutex_);
  if (driver_.is_stopped()) return true;
  const std::scoped_lock unchanged(changes_mutex_);
  driver_.stop();
  driver_.between_steps([&](Pipeline& pipeline) { is_device_stuck = pipeline.is_device_stuck(); });
  sets_.mark_all_removed();
  free_pipeline(/*all_have_left=*/false);
  return !is_device_stuck;
}

void Engine::wait_for_device() {
  require_own_process();
  if (queue_.unfinished() > 0) {
    std::uint64_t admitted = 0;
    driver_.between_steps([&](Pipeline& pipeline) { admitted = pipeline.unfinished().admitted(); });
    driver_.drive_until(
        [&](const Driver::Step&) {
          bool is_busy = false;
          driver_.between_steps(
              [&](Pipeline& pipeline) { is_busy = pipeline.unfinished().is_on_device(admitted); });
          return !is_busy;
        },
        /*interruptible=*/true);
  }
  queue_.check_open();
}

void Engine::shutdown() {
  if (is_inherited() || CallInProgress::exists()) return;
  const std::scoped_lock once(shutdown_mutex_);
  if (driver_.is_stopped()) return;
  leave();
  const bool all_have_left = wait_for_all_to_leave();
  if (is_abandoned_ && !all_have_left) return;
  const std::scoped_lock unchanged(changes_mutex_);
  driver_.stop();
  sets_.mark_all_removed();
  free_pipeline(all_have_left);
}

bool Engine::wait_for_all_to_leave() {
  Driver::Step end;
  std::optional<Clock::time_point> deadline;
  driver_.drive_until(
      [&](const Driver::Step& last) {
        end = last;
        if (last.in_doubt && !deadline) deadline = Clock::now() + kPatienceAfterFailure;
        return is_abandoned_ || last.finished || last.cut_off ||
               (last.in_doubt && Clock::now() > *deadline);
      },
      /*interruptible=*/true);
  was_cut_off_ = end.cut_off;
  if (end.finished && !end.cut_off) return true;
  // A subgroup loses no rank that its job does not, and that says so.
  if (is_abandoned_ || (membership_.is_subgroup && end.cut_off)) return false;
  if (membership_.is_elastic) return false;

  std::string message =
      concat("rank ", membership_.tree.in_job(membership_.place.rank),
             " shuts down without the others, since some ",
             end.cut_off ? "cannot be reached" : "have not reacted to the failure");
  if (!queue_.has_application_seen_failure()) {
    driver_.between_steps(
        [&](const Pipeline& pipeline) { message += concat(": ", pipeline.failure()->reason()); });
  }
  log(membership_.settings.log_level, LogLevel::Error, message);
  return false;
}

void Engine::free_pipeline(bool all_have_left) {
  const bool was_adding_a_set = sets_.cancel_build();
  std::unique_ptr<Pipeline> pipeline = driver_.take_pipeline();
  bool is_clean = false;
  try {
    is_clean = all_have_left && pipeline->close(!was_adding_a_set, kPatienceAfterFailure);
  } catch (const Error& error) {
    if (!membership_.is_subgroup && !membership_.is_elastic)
      log(membership_.settings.log_level, LogLevel::Error, error.reason());
  }
  if (!is_clean) pipeline->abandon();
  queue_.release();
  pipeline.reset();
  sources_->close();
}

void Engine::abandon() {
  // A shutdown on another thread gives way. If it cannot, it must not hold up a failing process.
  is_abandoned_ = true;
  doorbell_->use()->wake(Doorbell::kCallers);
  const std::unique_lock once(shutdown_mutex_,
                              std::chrono::system_clock::now() + std::chrono::milliseconds(500));
  if (!once || driver_.is_stopped()) return;
  queue_.close();
  driver_.stop();
  sources_->abandon();
  sets_.mark_all_removed();
  idle_pipeline_ = driver_.take_pipeline();
  idle_pipeline_->abandon();
}

}  // namespace halay
