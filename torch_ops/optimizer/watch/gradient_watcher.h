#pragma once

#include <atomic>

#include "torch_ops/optimizer/watch/backward_hooks.h"
#include "torch_ops/optimizer/watch/clearing_habit.h"
#include "torch_ops/optimizer/watch/gradient_status.h"
#include "torch_ops/optimizer/watch/step_tracker.h"
#include "torch_ops/optimizer/watch/used_gradient.h"
#include "torch_ops/optimizer/watch/write_mark.h"

namespace halay::detail {

/// Follows one parameter's gradient from one exchange to the next: which passes have added to it,
/// whether anything else has changed it, and whether it still holds the last result. It sends
/// nothing. Optimizers that share a parameter share this too. Thread-safe.
class GradientWatcher final : public BackwardHooks {
 public:
  /// Tells the times between two exchanges apart. It is the same on all ranks that have not joined.
  struct Epoch {
    std::uint64_t joins = 0;
    std::uint64_t exchanges = 0;  ///< Since the last join.
  };

  /// A backward pass has added to the gradient, and no other is doing so.
  struct Pass {
    const GradientWatcher& watcher;
    const at::Tensor& parameter;
    const std::string& name;
    int number;              ///< From 1 after each exchange.
    int number_before;       ///< How many there were before the last exchange.
    bool is_last;            ///< A guess, on which no result may depend.
    std::uint64_t revision;  ///< Above 0. The values stay the same as long as this does.
    Epoch epoch;
  };

  class Listener {
   public:
    /// Runs under the watcher's lock, on one of autograd's threads.
    /// True if it has copied the values, so that a later edit would be lost.
    virtual bool on_pass(const Pass& pass) = 0;

   protected:
    ~Listener() = default;
  };

  enum class Edits : std::uint8_t { Refused, AllowedBetweenPasses, Allowed };

  /// What an optimizer asks for. Those of the optimizer that subscribed last apply.
  struct Options {
    std::uint64_t reduction;  ///< Equal for optimizers that give the same results.
    Edits edits;
    std::optional<int> passes;  ///< By default as many as in the step before.
    double copies;              ///< See set_copies().
    std::uint64_t job;          ///< Epochs count from the start of each.
    bool is_mean_of_job;        ///< The result is neither a sum nor that of a process set.
  };

  struct Observation {
    GradientStatus status;
    std::uint64_t revision;
    std::uint64_t arrival;  ///< Rises in the order of backward. 0 if no pass has been seen.
    /// The autograd task that left the gradient, if it is untouched since or has been cleared.
    std::optional<int> untouched_since, cleared_since;
    bool holds_pass = false;  ///< One since the last exchange, which has not been cleared.
  };

  GradientWatcher();
  ~GradientWatcher() override;

  static std::shared_ptr<GradientWatcher> of(const at::Tensor& parameter);
  /// Null if it has none.
  static std::shared_ptr<GradientWatcher> existing(const at::Tensor& parameter);

  /// Of all parameters in this process so far. The next arrival gets the next number.
  static std::atomic<std::uint64_t>& arrivals();

  /// Clears a parameter's gradient as the training loop does: it is zeroed if the loop or a CUDA
  /// graph has been seen to keep its memory, and otherwise removed. No backward may be running.
  static void drop_gradient(const at::Tensor& parameter);

  /// The same for each parameter that has ever been watched.
  static void drop_all_gradients();

  /// The parameter belongs to an elastic state, so a commit can keep its gradient.
  void note_in_state();

  /// Words for a gradient, of any optimizer, that a step has yet to use. See StepTracker, whose
  /// habits count only for the gradients that a commit can keep. No backward may be running.
  static std::optional<std::string> find_awaiting_step();

  /// Makes find_awaiting_step() see a parameter of an optimizer that is not distributed, for as
  /// long as that optimizer's name lives.
  void watch_for_plain(const at::Tensor& parameter,
                       const std::shared_ptr<const std::string>& optimizer, bool has_stepped);

  /// Whether the gradient may hold passes that have been neither exchanged nor cleared. Without an
  /// optimizer that Halay sees, any but zeros may, unless the weights have moved since its pass.
  bool is_open();

  /// For a commit: whether it is open, and no gradient that the loop always clears next.
  bool needs_keeping();

  /// The same for comparing with other ranks. It also reads a gradient that is not open.
  Need need();

  /// Gives the gradient these values, as a pass would. It must have been dropped.
  void resume_accumulation(const at::Tensor& parameter, const at::Tensor& values);

  /// Only other ranks have passes in this gradient. If it is missing, it becomes zeros like
  /// `joint`, so that a clearing shows on this rank too.
  void stand_by(const at::Tensor& parameter, const at::Tensor& joint);

  using BackwardHooks::parameter;

  /// Whether the gradient is as stand_by() has left it.
  bool is_standing_by();

  void subscribe(Listener& listener, std::string name, const Options& options);
  /// Waits for a call of the listener that is running.
  void unsubscribe(const Listener& listener);

  /// Those of the latest Options.
  std::uint64_t reduction() const { return reduction_; }
  bool is_mean_of_job() const { return is_mean_of_job_; }

  void set_passes(std::optional<int> passes);

  /// How many times a result would be counted if every rank kept it and sent it again. A kept
  /// result is divided by this first.
  void set_copies(double copies) { copies_ = copies; }

  /// The gradient is about to be cleared on purpose.
  void forget();

  Observation observe(const at::Tensor& parameter);

  /// Call it before an exchange reads or writes the gradient. If that still holds the last result,
  /// it is scaled down to this rank's share. Returns the revision.
  std::uint64_t begin_exchange(const at::Tensor& parameter);

  /// After an exchange, which has either left its result in the gradient or not. One that comes
  /// before a closure does not show that the gradient is needed, since the closure may clear it.
  void end_exchange(const at::Tensor& parameter, bool has_result, std::uint64_t joins,
                    bool is_before_closure = false);

  /// From now on, what the user writes is this rank's own gradient, and no edit of the result.
  /// A gradient that an update has used is the result, even if the user has put it elsewhere.
  void note_step(const at::Tensor& parameter, bool was_used);

 private:
  /// Whether the gradient is a result that all ranks hold alike.
  enum class Result : std::uint8_t { No, UntilStep, UnlessWritten };

  struct Subscription {
    Listener* listener;
    std::string name;
    std::uint64_t reduction;
  };

  void before_accumulation(const at::Tensor& parameter) override;
  void after_accumulation(const at::Tensor& parameter, bool has_ddp_hook) override;
  void before_unseen_pass(const at::Tensor& parameter) override;

  bool has_optimizer() const { return !subscriptions_.empty() || !plain_optimizer_.expired(); }
  void begin_pass(const at::Tensor& parameter);
  bool notify_listeners(const at::Tensor& parameter, bool is_last) const;
  void detect_clearing(const at::Tensor& parameter);
  void track_pass(const at::Tensor& parameter);
  void note_commit(const at::Tensor& gradient);
  Need note_commit_of_open();
  void detect_edits(const at::Tensor& gradient);
  void keep_share_of_result(const at::Tensor& parameter, bool in_backward);
  void reset_pass_state();
  void track_step(const at::Tensor& parameter);

  std::atomic<std::uint64_t> reduction_ = 0;
  std::atomic<double> copies_ = 1;
  std::atomic<bool> is_mean_of_job_ = true;

  std::mutex mutex_;  // Guards the rest.
  c10::SmallVector<Subscription, 1> subscriptions_;
  Edits edits_ = Edits::Allowed;
  std::optional<int> fixed_passes_;

  int passes_ = 0;  // Since the last exchange.
  int passes_before_ = 1;
  int kept_passes_ = 0;  // Those of `passes_` since the gradient was cleared.
  int running_ = 0;      // Passes that are adding to it now.
  std::shared_ptr<void> expected_write_;
  std::uint64_t revision_ = 1;
  std::uint64_t arrival_ = 0;
  int task_ = 0;
  bool under_ddp_ = false;
  bool has_alias_ = false;     // Before the last pass.
  bool keeps_memory_ = false;  // The gradient is there already when a step's first pass comes.
  std::uint64_t starts_ = 0;   // Of such first passes. The very first says nothing about the loop.
  std::uint64_t job_ = 0;
  Epoch epoch_;

  StepTracker steps_;
  bool is_in_state_ = false;
  UsedGradient used_;  // These two are only for a parameter in a state.
  ClearingHabit habit_;
  std::weak_ptr<const std::string> plain_optimizer_;
  std::uint32_t last_version_ = 0;  // Of the gradient, as the last pass has left it.
  Location standby_location_;
  std::uint32_t standby_version_ = 0;

  WriteMark after_pass_;
  bool edited_ = false;
  bool cleared_ = false;

  Result result_ = Result::No;
  Location result_location_;
  bool result_was_seen_ = false;  // Hooks saw the gradient that it came from.
  WriteMark after_step_;
};

}  // namespace halay::detail
