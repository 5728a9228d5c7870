#include "runtime/api/launched_job.h"

#include <halay/hooks.h>

#include <cstdio>
#include <cstdlib>
#include <exception>
#include <iostream>

#include "runtime/api/startup.h"
#include "runtime/core/launch_environment.h"
#include "runtime/core/log.h"
#include "runtime/core/process.h"
#include "runtime/engine/engine.h"
#include "runtime/health/signals.h"
#include "runtime/transport/mpi/job.h"
#include "runtime/transport/threads/thread_job.h"
#include "support/exit.h"
#include "support/text.h"

namespace halay {
namespace {

struct Registry {
  std::mutex mutex;
  std::vector<std::weak_ptr<Engine>> engines;  // Oldest first, which is the same on every rank.
};

Registry& registry() {
  static auto* const instance = new Registry;  // Never destroyed: exit handlers use it.
  return *instance;
}

std::vector<std::shared_ptr<Engine>> live_engines() {
  const std::scoped_lock lock(registry().mutex);
  std::vector<std::shared_ptr<Engine>> engines;
  for (const std::weak_ptr<Engine>& known : registry().engines) {
    if (auto engine = known.lock()) engines.push_back(std::move(engine));
  }
  return engines;
}

void shut_down_all() {
  const Uninterruptible in_a_handler;
  for (const auto& engine : live_engines()) engine->shutdown();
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

// The application's own MPI_Finalize would wait for ever for a host that is lost.
void before_finalize() {
  shut_down_all();
  if (was_cut_off || std::ranges::any_of(live_engines(), &Engine::was_cut_off)) {
    limit_exit(EXIT_FAILURE, kLongestFailingExit);
    flush_output();
  }
}

void at_exit(int status, void* /*argument*/) {
  static std::atomic<bool> ran = false;
  if (is_forked_child() || ran.exchange(true)) return;
  // A signal handler that calls exit() may have interrupted a holder of the engine's locks.
  const bool interrupted = CallInProgress::exists();
  if ((status & 0xff) == 0 && !interrupted) {
    shut_down_all();
    mpi::finalize_if_ours();
    return;
  }
  is_failing = true;
  const std::vector<std::shared_ptr<Engine>> engines = live_engines();
  if (!engines.empty() && engines.front()->membership().place.size > 1) {
    const Membership& membership = engines.front()->membership();
    log(membership.settings.log_level, LogLevel::Error,
        concat(membership.tree.describe({membership.place.rank}), " exits with status ", status,
               interrupted ? " in the middle of an op" : "", ", which ends the job"));
    limit_exit(status, kLongestFailingExit);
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
    if (!is_forked_child()) limit_exit(EXIT_FAILURE, kLongestFailingExit);
    flush_output();
    std::cerr << concat(error.what(), '\n');
    if (!is_forked_child() && !CallInProgress::exists()) {
      for (const auto& engine : live_engines()) engine->abandon();
    }
    finish_exit(EXIT_FAILURE);
  } catch (...) {
    __gnu_cxx::__verbose_terminate_handler();
  }
  __gnu_cxx::__verbose_terminate_handler();
  std::abort();
}

// A handler of the application's own stays.
void report_uncaught_errors() {
  if (std::get_terminate() == __gnu_cxx::__verbose_terminate_handler)
    std::set_terminate(on_terminate);
}

}  // namespace

std::shared_ptr<Engine> start_engine(const Members& members,
                                     const std::optional<Settings>& settings) {
  require_original_process();
  report_uncaught_errors();
  const StartNotice notice;
  std::optional<JobConnection> job = mpi::connect(members, before_finalize);
  if (!job) job = std::move(threads::connect(1).front());
  // After MPI_Init, so that it runs before the exit handlers of MPI's own libraries.
  install_process_hooks(at_exit);
  listen_for_inquiries();

  const auto destroy = [](Engine* engine) {
    if (engine->was_cut_off()) was_cut_off = true;
    if (!is_forked_child() && !CallInProgress::exists() && !is_failing) delete engine;
  };
  std::shared_ptr<Engine> engine(new Engine(job->transport, agree_on_membership(*job, settings)),
                                 destroy);
  const std::scoped_lock lock(registry().mutex);
  std::erase_if(registry().engines, [](const auto& known) { return known.expired(); });
  registry().engines.push_back(engine);
  return engine;
}

}  // namespace halay
