#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "torch_ops/c10d/hook_order.h"
#include "torch_ops/c10d/op.h"

namespace halay::dist {

/// How torch.distributed knows a kind of call.
struct CallKind {
  c10d::OpType type;
  const char* title;  ///< For torch's profiler: "halay:" and the function's name.
};

/// What a call of the back end returns.
class CallWork final : public c10d::Work {
 public:
  struct Parts {
    Ops ops{};
    Ops earlier{};  ///< It waits for these too, but their errors are not its own.
    std::vector<at::Tensor> outputs{};
    std::shared_ptr<Pins> pins{};
    std::shared_ptr<HookOrder> hook_order{};  ///< Only for a collective.
    std::uint64_t number = 0;
  };

  /// `inputs` are only for the profiler.
  CallWork(int rank, CallKind kind, at::TensorList inputs);

  /// Once, before any other call.
  void start(Parts parts) { parts_ = std::move(parts); }
  const Parts& parts() const { return parts_; }

  // NOLINTBEGIN(readability-identifier-naming): LibTorch's names.
  bool wait(std::chrono::milliseconds timeout) override;
  void synchronize() override { wait(kNoTimeout); }
  void blockCurrentStream() override { wait(kNoTimeout); }
  bool isCompleted() override;
  int sourceRank() const override;
  std::vector<at::Tensor> result() override { return parts_.outputs; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;
  std::uint64_t getSequencenumber() const override { return parts_.number; }
  // NOLINTEND(readability-identifier-naming)

 private:
  std::exception_ptr wait_for_ops();
  void complete_future();
  void await_future();
  at::Device device() const;

  Parts parts_;
  std::once_flag finished_, future_made_;
  c10::intrusive_ptr<c10::ivalue::Future> future_;
  std::atomic<bool> has_future_ = false;
};

/// Runs `task` on a callback thread once the op is complete, on a GPU under a stream of its own.
void when_complete(const std::shared_ptr<Op>& op, std::function<void()> task);

}  // namespace halay::dist
