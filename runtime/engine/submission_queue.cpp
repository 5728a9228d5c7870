#include "runtime/engine/submission_queue.h"

#include "runtime/collectives/requests.h"
#include "runtime/core/key.h"
#include "runtime/core/process.h"
#include "support/text.h"

namespace halay {

void throw_no_such_set(int id) {
  throw Error(ErrorCode::InvalidArgument,
              id < 0 ? "the process set has been removed" : concat("there is no process set ", id));
}

SubmissionQueue::Submitted SubmissionQueue::push(const Request& request, const Group& members,
                                                 Fetch* fetch) {
  const std::scoped_lock lock(mutex_);
  check_open_locked();
  // Under the lock, so that no op of a set is queued behind the one that removes the set.
  if (members.removed) throw_no_such_set(-1);
  if (joining_) {
    throw Error(ErrorCode::InvalidUsage, format_op(request.signature.collective, request.name) +
                                             ": another thread of this rank is in join()");
  }
  if (is_skipping_) {
    throw Error(ErrorCode::InvalidUsage,
                format_op(request.signature.collective, request.name) +
                    ": this worker has joined late, and the others are past this point. Move every "
                    "collective into a function that elastic.run runs.");
  }
  std::shared_ptr<Fence> ready;
  if (request.signature.device == DeviceKind::Cuda) ready = mark_ready(request);
  // Only now, so that a refused call uses up no automatic name and ranks stay in step.
  Operation& operation = claim(request);
  fill_operation(request, members, operation);
  operation.fetch = fetch;
  Origin& origin = operation.signature.origin;
  if (origin.place.empty() && traits_of(request.signature.collective).paired)
    origin.place = "tag " + std::to_string(request.tag);
  if (!origin.place.empty()) origin.rank = rank_in_job_;
  joining_ = request.signature.collective == Collective::Join;
  if (recorder_.is_on()) operation.submitted = Clock::now();
  if (ready && request.follows) operation.ready.push_back(request.follows);
  if (ready) operation.ready.push_back(std::move(ready));
  queue_.push_back(&operation);
  operation.holds.store(Operation::kAllHolds, std::memory_order_relaxed);  // The lock publishes it.
  const bool is_backlog = queued_bytes_ >= kEagerBytes;
  queued_bytes_ += operation.first.bytes;
  ++unfinished_;
  if (queue_.size() == 1) has_ops_ = true;
  return {operation, is_backlog};
}

void SubmissionQueue::take(Operations& empty) {
  const std::scoped_lock lock(mutex_);
  empty.swap(queue_);
  queued_bytes_ = 0;
  has_ops_ = false;
}

// A failure here concerns only the caller, since no other rank has heard of the op.
std::shared_ptr<Fence> SubmissionQueue::mark_ready(const Request& request) {
  try {
    std::shared_ptr<Fence> ready = gpu_->mark(request.device_index, request.stream);
    exit_before_cuda();
    return ready;
  } catch (const Error& error) {
    throw Error(ErrorCode::InvalidArgument,
                format_op(request.name, request.signature) + ": " + error.reason());
  }
}

Operation& SubmissionQueue::claim(const Request& request) {
  const int set = request.signature.process_set;
  const bool named = !request.name.empty();
  std::string made;
  if (!named && traits_of(request.signature.collective).paired) {
    made = "paired." + std::to_string(rank_in_job_) + '.' + std::to_string(++paired_);
  } else if (!named) {
    made = next_name(set);
  }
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

// Ranks come out of a join with different counts, so they start again.
std::string SubmissionQueue::next_name(int set) {
  const std::string number = std::to_string(++unnamed_[set]);
  return joins_ == 0 ? "unnamed." + number : "unnamed." + std::to_string(joins_) + '.' + number;
}

std::string SubmissionQueue::automatic_name(int set) {
  const std::scoped_lock lock(mutex_);
  return next_name(set);
}

void SubmissionQueue::forget_set(int id) {
  const std::scoped_lock lock(mutex_);
  unnamed_.erase(id);
}

void SubmissionQueue::end_join() {
  const std::scoped_lock lock(mutex_);
  joining_ = false;
  ++joins_;
  unnamed_.clear();
}

void SubmissionQueue::bind_gpu(int device_index) {
  const std::scoped_lock lock(mutex_);
  check_open_locked();
  if (gpu_ == nullptr) throw Error(ErrorCode::InvalidArgument, "Halay was built without CUDA");
  gpu_->bind(device_index);
  exit_before_cuda();
}

std::string_view SubmissionQueue::gpu_backend() const {
  const std::scoped_lock lock(mutex_);
  return gpu_ != nullptr ? gpu_->backend_name() : "";
}

void SubmissionQueue::fail(const Error& error, const Operations& spoiled) {
  const std::scoped_lock lock(mutex_);
  if (!failure_) failure_ = error;
  for (Operation* operation : spoiled) operation->spoiled = true;
}

std::optional<Error> SubmissionQueue::failure() const {
  const std::scoped_lock lock(mutex_);
  return failure_;
}

void SubmissionQueue::check_open() {
  const std::scoped_lock lock(mutex_);
  check_open_locked();
}

void SubmissionQueue::check_open_locked() {
  if (failure_) {
    note_failure_seen();
    throw Error(*failure_);
  }
  if (!is_open_) throw Error(ErrorCode::InvalidUsage, "the runtime has been shut down");
}

void SubmissionQueue::close() {
  const std::scoped_lock lock(mutex_);
  is_open_ = false;
}

void SubmissionQueue::release() {
  const std::scoped_lock lock(mutex_);
  gpu_ = nullptr;
  operations_.clear_idle();
}

}  // namespace halay
