#pragma once

#include <mutex>

#include "torch_ops/c10d/operands.h"

namespace halay::dist {

/// An op of the runtime, and what is left to do for its tensors once it is complete. It holds
/// those only until then. Thread-safe.
class Op {
 public:
  struct Parts {
    std::shared_ptr<Work> work;
    at::Device device = at::kCPU;
    std::weak_ptr<Pins> pins{};
    std::weak_ptr<void> owner{};  ///< The runtime drops it once the buffers are no longer in use.
    std::function<void()> epilogue{};  ///< Puts the results into the caller's tensors.
  };

  explicit Op(Parts parts);

  Work& work() const { return *parts_.work; }
  at::Device device() const { return parts_.device; }

  /// Blocks until the caller's tensors have the results, or on a GPU until the current stream is
  /// ordered after that. Returns the op's error, if any. Throws only if the wait is interrupted.
  std::exception_ptr wait();

  /// Nothing is left to wait for, on any stream.
  bool is_settled() const;

 private:
  void finish();

  Parts parts_;
  std::optional<c10::Stream> launched_on_;
  std::atomic<bool> has_epilogue_;

  std::mutex mutex_;  // Guards the rest, and the epilogue.
  bool is_finished_ = false;
  std::exception_ptr error_;
  std::optional<c10::Stream> finished_on_;
};

using Ops = c10::SmallVector<std::shared_ptr<Op>, 1>;

}  // namespace halay::dist
