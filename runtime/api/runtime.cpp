#include <halay/hooks.h>
#include <halay/runtime.h>

#include "runtime/api/launched_job.h"
#include "runtime/collectives/requests.h"
#include "runtime/core/log.h"
#include "runtime/core/supervisor_link.h"
#include "runtime/engine/engine.h"
#include "runtime/job/job_end.h"
#include "runtime/job/startup.h"
#include "support/environment.h"

namespace halay {

Work::Work(std::shared_ptr<Engine> engine, Operation& operation)
    : engine_(std::move(engine)), operation_(&operation) {}

Work& Work::operator=(Work&& other) noexcept {
  Work replaced(std::move(other));
  std::swap(engine_, replaced.engine_);
  std::swap(operation_, replaced.operation_);
  return *this;
}

Work::~Work() {
  if (operation_ != nullptr) operation_->end(Operation::kUnseen | Operation::kWork);
}

bool Work::poll() {
  if (!engine_->poll(*operation_)) return false;
  operation_->end(Operation::kUnseen);
  return true;
}

bool Work::is_complete() const {
  return operation_->is_complete();
}

void Work::wait(void* stream) {
  engine_->wait(*operation_);
  operation_->end(Operation::kUnseen);
  if (operation_->error) throw Error(*operation_->error);
  if (operation_->done) operation_->done->order(stream);
}

bool Work::await(std::optional<std::chrono::milliseconds> limit) {
  if (limit) {
    engine_->wait_for(*operation_, *limit);
  } else {
    engine_->wait(*operation_);
  }
  return poll();
}

void Work::on_complete(std::function<void()> notify) {
  engine_->on_complete(*operation_, std::move(notify));
}

std::shared_ptr<Fence> Work::end_on_device() const {
  return operation_->is_complete() ? operation_->done : nullptr;
}

const std::string& Work::name() const {
  return operation_->key.starts_with('\0') ? operation_->name : operation_->key;
}

std::span<const std::uint64_t> Work::tally() const {
  if (!operation_->is_complete()) return {};
  return rules_of(operation_->signature.collective).tally(*operation_);
}

std::span<const int> Work::absent() const {
  if (!operation_->is_complete()) return {};
  return operation_->absent;
}

Runtime::Runtime() : Runtime(Members{}, std::nullopt) {}

Runtime::Runtime(const Settings& settings) : Runtime(Members{}, settings) {}

Runtime::Runtime(const Members& members, const std::optional<Settings>& settings)
    : engine_(start_engine(members, settings)) {
  finish_start();
}

Runtime::Runtime(const Rendezvous& rendezvous, const std::optional<Settings>& settings)
    : engine_(start_engine(rendezvous, settings)) {
  finish_start();
}

void Runtime::finish_start() {
  try {
    start_timeline_of_settings();
  } catch (const Error& error) {
    tell_launcher("error", error.reason());
    throw;
  }
  if (!settings().timeline.empty()) tell_launcher("timeline");
}

Runtime::Runtime(const Settings& settings, const JobConnection& job) {
  copy_environment();
  engine_ = std::make_shared<Engine>(job.transport, agree_on_membership(job, settings));
  start_timeline_of_settings();
}

Runtime::~Runtime() {
  const Uninterruptible to_the_end;
  shutdown();
}

Work Runtime::submit(const Request& request) {
  return {engine_, engine_->submit(request, false)};
}

Work Runtime::run(const Request& request) {
  return run_on(engine_, request);
}

Work Runtime::run_on(const std::shared_ptr<Engine>& engine, const Request& request) {
  Work work(engine, engine->submit(request, true));
  work.wait(request.stream);
  return work;
}

void Runtime::check(const Request& request) const {
  Engine::check(request, *engine_->sets().get(request.signature.process_set));
}

std::string Runtime::automatic_name(int process_set) {
  engine_->require_own_process();
  return engine_->queue().automatic_name(process_set == 0 ? 0
                                                          : engine_->sets().get(process_set)->id);
}

int Runtime::join(const JoinOptions& options) {
  engine_->require_own_process();
  std::unique_lock changing(engine_->changes());
  if (options.device >= 0) engine_->queue().bind_gpu(options.device);
  const Work work = run({.name = "halay.join", .signature = {.collective = Collective::Join}});
  changing.unlock();
  after_join(*this);
  return static_cast<int>(work.tally().front());
}

std::uint64_t Runtime::joins() const {
  return engine_->queue().joins();
}

void Runtime::shutdown() {
  engine_->shutdown();
  note_departure();
}

void Runtime::leave() {
  engine_->leave();
  note_departure();
}

void Runtime::when_deserted(std::function<void()> action) {
  engine_->driver().between_steps(
      [&](Pipeline& pipeline) { pipeline.when_deserted(std::move(action)); });
}

void Runtime::abort() {
  engine_->abort();
}

bool Runtime::running() const {
  return engine_->queue().is_open();
}

const Place& Runtime::place() const {
  return engine_->membership().shown_place();
}

bool Runtime::is_homogeneous() const {
  const Tree& tree = engine_->membership().tree;
  for (int host = 0; host < tree.host_count(); ++host) {
    if (std::ssize(tree.ranks_of(host)) != std::ssize(tree.ranks_of(0))) return false;
  }
  return true;
}

const Settings& Runtime::settings() const {
  return engine_->membership().settings;
}

double Runtime::cores() const {
  return engine_->membership().cores;
}

std::string_view Runtime::transport() const {
  return name_of(engine_->membership().transport);
}

std::string_view Runtime::cpu_backend() const {
  return engine_->cpu_backend();
}

std::string_view Runtime::gpu_backend() const {
  return engine_->queue().gpu_backend();
}

void Runtime::warn(const std::string& message) const {
  log(settings().log_level, LogLevel::Warning, message);
}

}  // namespace halay
