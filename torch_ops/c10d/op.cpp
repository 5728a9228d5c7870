#include "torch_ops/c10d/op.h"

#include "torch_ops/ops/core/stream.h"

namespace halay::dist {

Op::Op(Parts parts) : parts_(std::move(parts)), has_epilogue_(parts_.epilogue != nullptr) {
  if (has_epilogue_ && !device().is_cpu()) launched_on_ = detail::current_torch_stream(device());
}

std::exception_ptr Op::wait() {
  std::exception_ptr error;
  try {
    work().wait(detail::current_stream(device()));
  } catch (const Error&) {
    error = std::current_exception();
  }
  std::function<void()> spent;  // Freed outside the lock, since that may wait for Python's.
  const std::scoped_lock lock(mutex_);
  if (std::exchange(is_finished_, true)) {
    if (finished_on_) detail::wait_for_stream(*finished_on_);
    return error ? error : error_;
  }
  error_ = error;
  try {
    finish();
  } catch (const std::exception&) {
    error_ = std::current_exception();
  }
  spent.swap(parts_.epilogue);
  has_epilogue_ = false;
  return error_;
}

void Op::finish() {
  bool has_stayed = true;
  if (const std::shared_ptr<Pins> pins = parts_.pins.lock()) {
    for (auto& [pin, is_written, device] : *pins)
      has_stayed &= pin.end() || (!is_written && pin.keeps_memory());
  }
  if (error_) return;
  if (!has_stayed) {
    throw Error(ErrorCode::InvalidUsage,
                "a tensor got other memory while its op was in flight, as by resize_() or "
                "share_memory_(), so it has no result. Call wait() first.");
  }
  if (!parts_.epilogue) return;
  if (launched_on_) {
    detail::wait_for_stream(*launched_on_);
    finished_on_ = detail::current_torch_stream(device());
  }
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  parts_.epilogue();
}

bool Op::is_settled() const {
  return work().is_complete() && !has_epilogue_ && (device().is_cpu() || parts_.owner.expired());
}

}  // namespace halay::dist
