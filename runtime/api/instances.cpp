#include "runtime/api/instances.h"

#include <halay/hooks.h>
#include <halay/rounds.h>

#include <atomic>
#include <iterator>

#include "runtime/api/worker.h"
#include "runtime/core/process.h"

namespace halay {
namespace {

std::atomic<Runtime*> current = nullptr;
std::atomic<int> current_generation = 0;  // Of the process that has started it.

struct InitLock : std::mutex {};

}  // namespace

std::unique_lock<std::mutex> Instances::lock() {
  return std::unique_lock<std::mutex>(of_this_process<InitLock>());
}

Runtime& Instances::start(const Members& members, const std::optional<Settings>& settings) {
  // Never destroyed, so runtime() needs no lock and its result stays valid after a shutdown.
  static auto* const runtimes = new std::list<Runtime>;
  Runtime& started = runtimes->emplace_back(members, settings);
  current = &started;
  current_generation = fork_generation();
  if (elastic::is_elastic_job()) free_old_engine(*runtimes);
  return started;
}

// An elastic job has no end of rounds. An old runtime only has to say that it has been shut down,
// and the first engine can do that for all. No call is still inside one that ended so long ago.
void Instances::free_old_engine(std::list<Runtime>& runtimes) {
  constexpr int kRecentEngines = 8;
  if (std::ssize(runtimes) <= kRecentEngines + 1) return;
  std::prev(runtimes.end(), kRecentEngines + 1)->engine_ = runtimes.front().engine_;
}

Engine& Instances::newest_engine() {
  const Runtime* instance = current;
  if (instance == nullptr) throw Error(ErrorCode::InvalidUsage, "call halay::init() first");
  return *instance->engine_;
}

void init_among(const Members& members, const std::optional<Settings>& settings) {
  if (is_initialized() && members == Members{}) return;
  if (is_initialized()) require_generation(current_generation);
  std::unique_lock lock = Instances::lock();
  static auto* const running = new Members;
  if (is_initialized()) {
    if (members == Members{} || members == *running) return;
    throw Error(ErrorCode::InvalidUsage,
                "init_among: the runtime is running among other members. Call shutdown() first.");
  }
  if (!elastic::is_elastic_job()) {
    Instances::start(members, settings);
  } else if (members == Members{}) {
    elastic::Worker::get().start(settings);
  } else {
    throw Error(ErrorCode::InvalidUsage,
                "init_among: halayrun chooses the members of an elastic job. Call init().");
  }
  *running = members;
  Runtime& started = *current;
  lock.unlock();
  after_init(started);
}

void init() {
  init_among({});
}

void init(const Settings& settings) {
  init_among({}, settings);
}

void shutdown() {
  if (Runtime* instance = current) instance->shutdown();
}

bool is_initialized() {
  const Runtime* instance = current;
  return instance != nullptr && instance->running();
}

Runtime& runtime() {
  Runtime* instance = current;
  if (instance == nullptr) throw Error(ErrorCode::InvalidUsage, "call halay::init() first");
  if (!instance->running()) throw Error(ErrorCode::InvalidUsage, "the runtime has been shut down");
  return *instance;
}

int rank() {
  return runtime().place().rank;
}

int size() {
  return runtime().place().size;
}

int local_rank() {
  return runtime().place().local_rank;
}

int local_size() {
  return runtime().place().local_size;
}

int cross_rank() {
  return runtime().place().cross_rank;
}

int cross_size() {
  return runtime().place().cross_size;
}

bool is_homogeneous() {
  return runtime().is_homogeneous();
}

void barrier(const BarrierOptions& options) {
  runtime().run(
      {.name = options.name,
       .signature = {.collective = Collective::Barrier, .process_set = options.process_set.id()}});
}

int join(const JoinOptions& options) {
  return runtime().join(options);
}

ProcessSet add_process_set(std::vector<int> ranks) {
  return runtime().add_process_set(std::move(ranks));
}

bool remove_process_set(const ProcessSet& set) {
  return runtime().remove_process_set(set);
}

}  // namespace halay
