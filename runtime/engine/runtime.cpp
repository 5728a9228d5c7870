#include <halay/runtime.h>

#include "runtime/common/log.h"
#include "runtime/engine/engine.h"
#include "runtime/engine/process.h"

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

void Work::wait(void* stream) {
  engine_->wait(*operation_);
  operation_->end(Operation::kUnseen);
  if (operation_->error) throw Error(*operation_->error);
  if (operation_->done) operation_->done->order(stream);
}

const std::string& Work::name() const {
  return operation_->name;
}

std::span<const std::uint64_t> Work::tally() const {
  if (!operation_->is_complete()) return {};
  return operation_->votes;
}

Runtime::Runtime() : engine_(start_engine(std::nullopt)) {}

Runtime::Runtime(const Settings& settings) : engine_(start_engine(settings)) {}

Runtime::~Runtime() {
  shutdown();
}

Work Runtime::submit(const Request& request) {
  return {engine_, engine_->submit(request, false)};
}

Work Runtime::run(const Request& request) {
  Work work(engine_, engine_->submit(request, true));
  work.wait(request.stream);
  return work;
}

void Runtime::check(const std::string& name, const Signature& signature) const {
  engine_->check(name, signature);
}

std::string Runtime::automatic_name() {
  return engine_->automatic_name();
}

void Runtime::shutdown() {
  engine_->shutdown();
}

bool Runtime::running() const {
  return engine_->running();
}

const Place& Runtime::place() const {
  return engine_->membership().place;
}

const Settings& Runtime::settings() const {
  return engine_->membership().settings;
}

double Runtime::cores() const {
  return engine_->membership().cores;
}

std::string_view Runtime::cpu_backend() const {
  return engine_->cpu_backend();
}

std::string_view Runtime::gpu_backend() const {
  return engine_->gpu_backend();
}

void Runtime::warn(const std::string& message) const {
  log(settings().log_level, LogLevel::Warning, message);
}

}  // namespace halay
