#pragma once

#include <halay/torch/collectives.h>

#include <mutex>
#include <optional>

#include "torch_ops/snapshot.h"

namespace halay::detail {

/// The averaging of one parameter's gradient, from backward to the next synchronize().
///
/// A hook sends a snapshot early, on the guess that this pass is the step's last. Nothing depends
/// on the guess: ranks compare their facts in synchronize(), and then fill in or repeat what is
/// needed. So they may differ in which parameters they use, and in how often they run backward.
/// Hooks run on autograd's threads, and the other members on the optimizer's.
class Gradient {
 public:
  /// What one rank knows about the gradient. Ranks combine these with OR.
  enum Fact : std::uint8_t {
    kPresent = 1,  ///< The parameter has a gradient,
    kFresh = 2,    ///< which is not known to be averaged yet.
    kSent = 4,     ///< An allreduce is in flight,
    kStale = 8,    ///< but the gradient has changed since it started.
    kEdited = 16,  ///< Something other than backward changed it.
  };

  /// Optimizers that share a parameter share this too, under the first one's name.
  static std::shared_ptr<Gradient> of(const at::Tensor& parameter, std::string name);

  Gradient(at::Tensor parameter, std::string name);
  Gradient(const Gradient&) = delete;
  Gradient& operator=(const Gradient&) = delete;
  ~Gradient();

  const at::Tensor& parameter() const { return parameter_; }
  const std::string& name() const { return name_; }

  /// Hooks into backward, unless that is done or the parameter is frozen.
  void watch();

  /// The gradient is about to be cleared on purpose.
  void forget();

  std::uint64_t facts();

  /// Starts an allreduce of the gradient as it is now, or of zeros, unless one is in flight.
  void send();

  /// Waits for the allreduce, if one is in flight, and throws its error.
  void wait();

  /// Ends the step. With `adopt`, the last allreduce's result becomes the gradient.
  void finish(bool adopt);

 private:
  struct Hooks;

  void before_accumulation();
  void after_accumulation();
  void send_locked();
  void take_over(const at::Tensor& average, at::Tensor before);

  const at::Tensor parameter_;
  const std::string name_;
  std::unique_ptr<Hooks> hooks_;

  std::mutex mutex_;
  int passes_ = 0;
  int expected_passes_ = 1;  // As many as in the step before.
  Snapshot snapshot_;        // As the last pass left it.
  std::optional<Handle> handle_;
  bool stale_ = false;
  bool edited_ = false;
  // The gradient as the last step left it. Weak, so that only its address stays taken.
  std::optional<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>> adopted_;
  at::Tensor average_;
  at::Tensor spare_;  // Memory for the next result.
};

}  // namespace halay::detail
