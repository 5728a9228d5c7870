#include <halay/runtime.h>

#include "runtime/common/log.h"
#include "runtime/engine/engine.h"
#include "runtime/engine/process.h"

namespace halay {

Work::Work(std::shared_ptr<Engine> engine, std::shared_ptr<Operation> operation)
    : engine_(std::move(engine)), operation_(std::move(operation)) {}

Work& Work::operator=(Work&& other) noexcept {
  Work replaced(std::move(other));
  std::swap(engine_, replaced.engine_);
  std::swap(operation_, replaced.operation_);
  return *this;
}

Work::~Work() {
  if (operation_) engine_->let_go(*operation_);
}

bool Work::poll() {
  if (!engine_->poll(*operation_)) return false;
  engine_->let_go(*operation_);
  return true;
}

void Work::wait(void* stream) {
  engine_->wait(*operation_);
  engine_->let_go(*operation_);
  if (operation_->error) throw Error(*operation_->error);
  if (operation_->done) operation_->done->order(stream);
}

const std::string& Work::name() const {
  return operation_->name;
}

std::span<const std::uint64_t> Work::tally() const {
  if (!operation_->complete) return {};
  return operation_->votes;
}

Runtime::Runtime() : engine_(start_engine(std::nullopt)) {}

Runtime::Runtime(const Settings& settings) : engine_(start_engine(settings)) {}

Runtime::~Runtime() {
  shutdown();
}

Work Runtime::submit(Request request) {
  return {engine_, engine_->submit(std::move(request), false)};
}

Work Runtime::run(Request request) {
  void* stream = request.stream;
  Work work(engine_, engine_->submit(std::move(request), true));
  work.wait(stream);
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

std::string_view Runtime::cpu_backend() const {
  return engine_->cpu_backend();
}

void Runtime::warn(const std::string& message) const {
  log(settings().log_level, LogLevel::Warning, message);
}

}  // namespace halay
