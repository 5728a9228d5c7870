// The Engine's way in: checks a request, names it and queues it.

#include "runtime/api/process.h"
#include "runtime/collectives/requests.h"
#include "runtime/core/key.h"
#include "runtime/engine/call_in_progress.h"
#include "runtime/engine/engine.h"
#include "support/text.h"

namespace halay {

void Engine::check(const Request& request) const {
  check(request, *team(request.signature.process_set));
}

void Engine::check(const Request& request, const Group& team) const {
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
  Operation* operation = operations_.claim(key, /*reusable=*/named);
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
  const std::shared_ptr<Group> subset = set == 0 ? nullptr : team(set);
  const Group& members = subset ? *subset : *everyone_;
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
  if (recorder_->is_on()) operation.submitted = Clock::now();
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

}  // namespace halay
