#include "runtime/api/process.h"

#include <halay/hooks.h>

#include <pthread.h>

#include <cstdio>
#include <cstdlib>
#include <exception>
#include <iostream>
#include <thread>

#include "runtime/core/launch_environment.h"
#include "runtime/core/log.h"
#include "runtime/engine/engine.h"
#include "runtime/health/signals.h"
#include "runtime/transport/mpi/lifetime.h"
#include "support/text.h"

namespace halay {
namespace {

std::atomic<bool> forked = false;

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
void exit_soon(int status) {
  std::thread([status] {
    std::this_thread::sleep_for(std::chrono::seconds(5));
    std::_Exit(status);
  }).detach();
}

void at_exit(int status, void* /*argument*/) {
  static std::atomic<bool> ran = false;
  if (forked || ran.exchange(true)) return;
  // A signal handler that calls exit() may have interrupted a holder of the engine's locks.
  const bool interrupted = Engine::interrupted_a_call();
  if ((status & 0xff) == 0 && !interrupted) {
    shut_down_all();
    mpi::finalize_if_ours();
    return;
  }
  const std::vector<std::shared_ptr<Engine>> engines = live_engines();
  if (!engines.empty() && engines.front()->membership().place.size > 1) {
    const Membership& membership = engines.front()->membership();
    log(membership.settings.log_level, LogLevel::Error,
        concat(membership.tree.describe({membership.place.rank}), " exits with status ", status,
               interrupted ? " in the middle of an op" : "", ", which ends the job"));
    exit_soon(status);
  }
  if (interrupted) return;
  for (const auto& engine : engines) engine->abandon();
}

// An abort would bury the message under MPI's backtrace. Nothing is unwound here, so the thread may
// hold any lock.
[[noreturn]] void on_terminate() {
  try {
    if (std::current_exception()) throw;
  } catch (const Error& error) {
    if (!forked) exit_soon(EXIT_FAILURE);
    std::cout.flush();
    static_cast<void>(std::fflush(nullptr));
    std::cerr << concat(error.what(), '\n');
    if (!forked && !Engine::interrupted_a_call()) {
      for (const auto& engine : live_engines()) engine->abandon();
    }
    std::_Exit(EXIT_FAILURE);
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
  mpi::Communicator world = mpi::join_world(members, shut_down_all);
  // After MPI_Init, so that it runs before the exit handlers of MPI's own libraries.
  static const bool hooked = on_exit(at_exit, nullptr) == 0 &&
                             pthread_atfork(nullptr, nullptr, [] { forked = true; }) == 0;
  if (!hooked) throw Error(ErrorCode::Aborted, "the exit and fork handlers cannot be registered");

  listen_for_inquiries();
  Membership membership = agree_on_membership(world, settings);
  auto engine = std::shared_ptr<Engine>(new Engine(std::move(world), std::move(membership)),
                                        [](Engine* dead) {
                                          if (!forked && !Engine::interrupted_a_call()) delete dead;
                                        });
  const std::scoped_lock lock(registry().mutex);
  std::erase_if(registry().engines, [](const auto& known) { return known.expired(); });
  registry().engines.push_back(engine);
  return engine;
}

void exit_before_cuda() {
  [[maybe_unused]] static const int registered = on_exit(at_exit, nullptr);
}

bool is_forked_child() {
  return forked;
}

void require_original_process() {
  if (!forked) return;
  throw Error(ErrorCode::InvalidUsage,
              "this process is a fork of a rank, and only the rank itself can run collectives");
}

}  // namespace halay
