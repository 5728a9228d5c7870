#include "runtime/job/job_end.h"

#include <halay/hooks.h>

#include <cstdio>
#include <cstdlib>
#include <exception>
#include <iostream>

#include "runtime/core/launch_environment.h"
#include "runtime/core/local_ranks.h"
#include "runtime/core/log.h"
#include "runtime/core/process.h"
#include "runtime/core/supervisor_link.h"
#include "runtime/health/job_wait.h"
#include "runtime/job/direct_job.h"
#include "runtime/transport/mpi/finalize.h"
#include "support/exit.h"
#include "support/text.h"
#include "support/thread.h"

namespace halay {
namespace {

struct Registry {
  std::mutex mutex;
  std::vector<std::weak_ptr<Engine>> engines;  // Oldest first, which is the same on every rank.
  Settings settings;                           // Of the newest.
};

// In the child of a fork, it has only the engines that the child has started.
Registry& registry() {
  return of_this_process<Registry>();
}

bool uses_mpi(const Engine& engine) {
  return engine.membership().transport == TransportKind::Mpi;
}

void shut_down_all() {
  const Uninterruptible in_a_handler;
  // All leave first, since another rank may wait for this one in any of them.
  const std::vector<std::shared_ptr<Engine>> engines = live_engines();
  for (const auto& engine : engines) engine->leave();
  for (const auto& engine : engines) engine->shutdown();
}

// The job ends only when this process does, and a destructor may be waiting for a thread that is
// blocked in an op.
constexpr Duration kLongestFailingExit = std::chrono::seconds(5);

// The engines have then stopped or are in the middle of a call, and are left to the system.
std::atomic<bool> is_failing = false;

// A Runtime object may be gone by the time of MPI_Finalize.
std::atomic<bool> was_cut_off = false;

// Before an exit that skips the handlers, which would have done it.
void flush_output() {
  std::cout.flush();
  static_cast<void>(std::fflush(nullptr));
}

std::atomic<int> starts_in_progress = 0;

// Keeps the news of one thread's departure from following that of another thread's start.
struct DepartureLock : std::mutex {};

// MPI_Finalize was given up. Only a failing exit makes the launcher end the ranks that are missing.
std::atomic<bool> has_given_up = false;

Settings newest_settings() {
  const std::scoped_lock lock(registry().mutex);
  return registry().settings;
}

// A rank may work on after shutdown(), for longer than the stall limit. Ranks on other hosts cannot
// see that it is alive, and without a supervisor nobody else tells them.
struct WorkAnnouncer {
  std::once_flag started;
  std::mutex mutex;  // Held while MPI is called.
  bool is_over = false;

  void start(std::chrono::duration<double> interval) {
    std::call_once(started, [&] { std::thread([=, this] { run(interval); }).detach(); });
  }

  void run(std::chrono::duration<double> interval) try {
    enter_background_thread("halay-alive");
    while (true) {
      std::this_thread::sleep_for(interval);
      const std::scoped_lock lock(mutex);
      if (is_over) return;
      if (std::ranges::none_of(live_engines(), [](auto& each) { return each->queue().is_open(); }))
        mpi::announce_work();
    }
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the meeting gets the error too.
  }

  void stop() {
    const std::scoped_lock lock(mutex);
    is_over = true;
  }
};

WorkAnnouncer& announcer() {
  static auto* const instance = new WorkAnnouncer;
  return *instance;
}

// False if it has given up.
bool wait_in_finalize(std::function<bool(Duration)> is_done,
                      std::function<std::vector<int>()> working) {
  const Settings settings = newest_settings();
  try {
    const Uninterruptible in_a_handler;
    wait_for_job({.call = "MPI_Finalize",
                  .is_done = std::move(is_done),
                  .watches_the_time = !is_supervised(),
                  .is_patient = true,
                  .working = std::move(working)},
                 settings);
    return true;
  } catch (const Error& error) {
    if (!failure_of_job()) log(settings.log_level, LogLevel::Error, error.reason());
    return false;
  }
}

// Whether all ranks have come to finalize MPI. Only the first call waits.
bool meet_other_ranks() {
  static const bool have_met = [] {
    shut_down_all();
    announcer().stop();
    const auto blocks = [](const auto& engine) {
      return uses_mpi(*engine) && engine->was_cut_off();
    };
    if (was_cut_off || std::ranges::any_of(live_engines(), blocks)) return false;
    CallMark("MPI_Finalize").keep();
    tell_launcher("finalize");
    has_given_up = !wait_in_finalize(mpi::meet_to_finalize, mpi::take_working_ranks);
    return !has_given_up;
  }();
  return have_met;
}

// MPI aborts the process at a call after MPI_Finalize. With another MPI than Open MPI, a start that
// is inside a blocking call does not halt.
void halt_unfinished_start() {
  const Clock::time_point deadline = Clock::now() + std::chrono::seconds(1);
  while (starts_in_progress > 0 && !mpi::halt_start() && Clock::now() < deadline)
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
}

std::atomic<bool> is_finalizing_at_exit = false;

// The meeting does not cover a rank that stops right after it, or ranks outside init_among's.
void finalize_at_exit() {
  is_finalizing_at_exit = true;
  Task<void> task("halay-finalize", mpi::finalize);
  if (wait_in_finalize([&](Duration limit) { return task.is_done(limit); }, nullptr)) {
    task.take();
    tell_launcher("finalized");
    return;
  }
  flush_output();
  finish_exit(EXIT_FAILURE);  // The remaining handlers would pull MPI from under that thread.
}

void at_exit(int status, void* /*argument*/) {
  static std::atomic<bool> ran = false;
  if ((is_forked_child() && live_engines().empty()) || ran.exchange(true)) return;
  // A signal handler that calls exit() may have interrupted a holder of the engine's locks.
  const bool interrupted = CallInProgress::exists();
  if ((status & 0xff) == 0 && !interrupted) {
    shut_down_all();
    if (is_forked_child()) return;
    direct::leave();
    if (mpi::must_finalize() && starts_in_progress == 0 && meet_other_ranks()) finalize_at_exit();
    announcer().stop();
    // The C library goes on with the remaining handlers, and takes the new status.
    if (has_given_up) std::exit(EXIT_FAILURE);
    return;
  }
  is_failing = true;
  const std::vector<std::shared_ptr<Engine>> engines = live_engines();
  if (!engines.empty() && engines.front()->membership().is_elastic) {
    // The job may go on, and halayrun says how.
    if (interrupted || !failure_of_job()) limit_exit(status, kLongestFailingExit);
  } else if (!engines.empty() && engines.front()->membership().place.size > 1) {
    const Membership& membership = engines.front()->membership();
    // Otherwise the job is ending already, and the grace period is the limit.
    if (interrupted || !failure_of_job()) {
      log(membership.settings.log_level, LogLevel::Error,
          concat(membership.tree.describe({membership.place.rank}), " exits with status ", status,
                 interrupted ? " in the middle of an op" : "", ", which ends the job"));
      limit_exit(status, kLongestFailingExit);
    }
  }
  if (!interrupted) {
    for (const auto& engine : engines) engine->abandon();
  }
  // In case the exit hangs. Flushing all files would wait for a thread that reads standard input.
  std::cout.flush();
}

// An abort would bury the message under MPI's backtrace. Nothing is unwound here, so the thread may
// hold any lock.
[[noreturn]] void on_terminate() {
  try {
    if (std::current_exception()) throw;
  } catch (const Error& error) {
    limit_exit(EXIT_FAILURE, kLongestFailingExit);
    flush_output();
    std::cerr << concat(error.what(), '\n');
    if (!CallInProgress::exists()) {
      for (const auto& engine : live_engines()) engine->abandon();
    }
    finish_exit(EXIT_FAILURE);
  } catch (...) {
    __gnu_cxx::__verbose_terminate_handler();
  }
  __gnu_cxx::__verbose_terminate_handler();
  std::abort();
}

}  // namespace

std::vector<std::shared_ptr<Engine>> live_engines() {
  const std::scoped_lock lock(registry().mutex);
  std::vector<std::shared_ptr<Engine>> engines;
  for (const std::weak_ptr<Engine>& known : registry().engines) {
    if (auto engine = known.lock()) engines.push_back(std::move(engine));
  }
  return engines;
}

void end_process(int status) {
  at_exit(status, nullptr);
}

void report_uncaught_errors() {
  if (std::get_terminate() == __gnu_cxx::__verbose_terminate_handler)
    std::set_terminate(on_terminate);
}

void watch_for_exit() {
  install_process_hooks(at_exit);
}

std::shared_ptr<Engine> keep_until_end(std::unique_ptr<Engine> engine) {
  const Settings& settings = engine->membership().settings;
  const std::optional<Job> job = detect_job();
  const bool has_limit = !settings.stall_check_disable && settings.stall_shutdown_time.count() > 0;
  if (has_limit && uses_mpi(*engine) && engine->membership().place.size > 1 && job &&
      job->size != job->local_size && !is_supervised()) {
    announcer().start(settings.stall_shutdown_time / 4);
  }
  const auto destroy = [](Engine* ended) {
    if (uses_mpi(*ended) && ended->was_cut_off()) was_cut_off = true;
    if (!ended->is_inherited() && !CallInProgress::exists() && !is_failing) delete ended;
  };
  std::shared_ptr<Engine> shared(engine.release(), destroy);
  const std::scoped_lock lock(registry().mutex);
  std::erase_if(registry().engines, [](const auto& known) { return known.expired(); });
  registry().engines.push_back(shared);
  registry().settings = settings;
  return shared;
}

void note_departure() {
  if (!direct::has_joined() || is_forked_child() || CallInProgress::exists()) return;
  const std::scoped_lock lock(of_this_process<DepartureLock>());
  if (is_failing || starts_in_progress > 0) return;
  if (std::ranges::none_of(live_engines(), [](auto& each) { return each->queue().is_open(); }))
    direct::leave();
}

void count_start(int change) {
  const std::scoped_lock lock(of_this_process<DepartureLock>());
  starts_in_progress += change;
}

void before_finalize() {
  if (is_finalizing_at_exit) return;
  watch_for_exit();  // A start that was given up has not come that far.
  halt_unfinished_start();
  if (starts_in_progress == 0 && meet_other_ranks()) {
    tell_launcher("finalized");
    return;
  }
  shut_down_all();
  announcer().stop();
  has_given_up = true;
  if (mpi::finalize_alone()) return;
  limit_exit(EXIT_FAILURE, kLongestFailingExit);
  flush_output();
}

}  // namespace halay
