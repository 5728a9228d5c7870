#pragma once

#include <ATen/core/Tensor.h>

#include <mutex>

namespace halay::detail {

/// Reports each accumulation into one parameter's gradient, on autograd's threads.
///
/// The parameter owns this object, which holds neither the parameter nor its accumulator. An
/// accumulator that is kept remembers an old shape, dtype and stream, and torch refuses to swap a
/// tensor that is held. So a hook on the tensor adds one to each accumulator as that runs.
class BackwardHooks : public std::enable_shared_from_this<BackwardHooks> {
 public:
  BackwardHooks() = default;
  BackwardHooks(const BackwardHooks&) = delete;
  BackwardHooks& operator=(const BackwardHooks&) = delete;
  virtual ~BackwardHooks() = default;

  /// The parameter's, or null.
  static std::shared_ptr<BackwardHooks> find(const at::Tensor& parameter);

  /// Once, after construction.
  void install(const at::Tensor& parameter);

  /// Whether they are this parameter's. Call it between backward passes.
  bool belong_to(const at::Tensor& parameter);

 protected:
  /// Undefined once it is gone.
  at::Tensor parameter() const;

  /// While they are not in use, the hooks do nothing and hold nothing.
  void set_in_use(bool in_use);

 private:
  struct Before;
  struct After;
  struct FallbackHook;

  /// Passes of several threads may overlap, and an exception can prevent the second call.
  virtual void before_accumulation(const at::Tensor& parameter) = 0;
  virtual void after_accumulation(const at::Tensor& parameter, bool has_ddp_hook) = 0;

  /// Compiled autograd is about to run a pass, in which it calls no hook.
  virtual void before_unseen_pass(const at::Tensor& parameter) = 0;

  void install_fallback();

  std::atomic<c10::TensorImpl*> parameter_ = nullptr;  // Null once it is gone.
  std::atomic<bool> in_use_ = false;
  std::mutex accumulator_mutex_;  // Guards the accumulator's list of hooks.
  std::shared_ptr<FallbackHook> fallback_;
};

}  // namespace halay::detail
