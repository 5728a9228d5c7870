#include "torch_ops/c10d/work.h"

#include <ATen/record_function.h>
#include <c10/core/StreamGuard.h>

#include <map>

#include "support/text.h"
#include "torch_ops/c10d/call_site.h"
#include "torch_ops/c10d/callback_pool.h"
#include "torch_ops/tracing/stage_probe.h"

namespace halay::dist {
namespace {

// The caller's own stream must not wait for an op before the caller does.
c10::Stream callback_stream(at::Device device) {
  thread_local std::map<int, c10::Stream> streams;
  const c10::impl::VirtualGuardImpl gpu(device.type());
  gpu.setDevice(device);
  const auto known = streams.find(device.index());
  return known != streams.end()
             ? known->second
             : streams.emplace(device.index(), gpu.getStreamFromGlobalPool(device)).first->second;
}

}  // namespace

void when_complete(const std::shared_ptr<Op>& op, std::function<void()> task) {
  op->work().on_complete([op = op, task = std::move(task)]() mutable {
    const at::Device device = op->device();
    post_callback([op = std::move(op), device, task = std::exchange(task, nullptr)] {
      c10::OptionalStreamGuard guard;
      if (!device.is_cpu()) guard.reset_stream(callback_stream(device));
      task();
    });
  });
}

CallWork::CallWork(int rank, CallKind kind, at::TensorList inputs)
    : c10d::Work(rank, kind.type, at::hasCallbacks() ? kind.title : nullptr,
                 at::hasCallbacks() ? std::optional(inputs.vec()) : std::nullopt) {}

at::Device CallWork::device() const {
  return parts_.ops.empty() ? at::kCPU : parts_.ops.back()->device();
}

std::exception_ptr CallWork::wait_for_ops() {
  std::exception_ptr first_error;
  for (const auto& op : parts_.ops) {
    const std::exception_ptr error = op->wait();
    if (!first_error) first_error = error;
  }
  if (!first_error) {
    for (const auto& op : parts_.earlier) op->wait();
  }
  std::call_once(finished_, [&] { finish(first_error); });
  return first_error;
}

bool CallWork::wait(std::chrono::milliseconds timeout) {
  if (timeout > kNoTimeout) {
    const auto deadline =
        Clock::now() + std::min<std::chrono::milliseconds>(timeout, std::chrono::years(100));
    for (const Ops* ops : {&parts_.ops, &parts_.earlier}) {
      for (const auto& op : *ops) {
        if (op->work().await(std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now())))
          continue;
        throw Error(ErrorCode::Timeout, concat("wait() has timed out after ", timeout.count(),
                                               " ms. The op is still in flight."));
      }
    }
  }
  if (const std::exception_ptr error = wait_for_ops()) std::rethrow_exception(error);
  await_future();
  return true;
}

// Callers read the future's value right after wait(), as DDP does under join().
void CallWork::await_future() {
  if (!has_future_ || are_callbacks_stopped()) return;
  if (is_callback_thread()) let_next_callback_start();
  future_->wait();
}

bool CallWork::isCompleted() {
  const auto is_complete = [](const auto& op) { return op->work().poll(); };
  if (!std::ranges::all_of(parts_.ops, is_complete) ||
      !std::ranges::all_of(parts_.earlier, is_complete))
    return false;
  // On a GPU this orders the current stream, which a caller that only polls relies on.
  wait_for_ops();
  return true;
}

int CallWork::sourceRank() const {
  if (opType_ != c10d::OpType::RECV && opType_ != c10d::OpType::RECVANYSOURCE)
    return c10d::Work::sourceRank();
  const std::span<const std::uint64_t> sender = parts_.ops.front()->work().tally();
  if (sender.empty())
    throw Error(ErrorCode::InvalidUsage, "the sender is unknown until wait() has returned");
  return static_cast<int>(sender.front());
}

c10::intrusive_ptr<c10::ivalue::Future> CallWork::getFuture() {
  std::call_once(future_made_, [this] {
    std::vector<at::Device> devices;
    if (!device().is_cpu()) devices.push_back(device());
    future_ = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), devices);
    has_future_ = true;
    if (parts_.ops.empty() || c10d::Work::isCompleted() || are_callbacks_stopped()) {
      complete_future();
      return;
    }
    detail::expect_future_wait();
    const bool is_ordered = parts_.hook_order && (HookOrder::is_in_turn || is_in_chaining_hook());
    HookOrder::Turn turn = is_ordered ? HookOrder::take_turn(parts_.hook_order) : nullptr;
    when_complete(parts_.ops.back(), [self = c10::intrusive_ptr<CallWork>::reclaim_copy(this),
                                      turn = std::move(turn)]() mutable {
      HookOrder::is_in_turn = turn != nullptr;
      self->complete_future();
      HookOrder::is_in_turn = false;
      turn = nullptr;
    });
  });
  return future_;
}

void CallWork::complete_future() {
  try {
    if (const std::exception_ptr error = wait_for_ops()) std::rethrow_exception(error);
    future_->markCompleted(c10::IValue(parts_.outputs));
  } catch (const std::exception& error) {
    // The future is complete already if it was a callback that threw.
    if (future_->completed()) {
      TORCH_WARN("halay: a callback of a future has thrown: ", error.what());
    } else {
      future_->setError(std::current_exception());
    }
  }
}

}  // namespace halay::dist
