#pragma once

#include <halay/hooks.h>

#include <mutex>
#include <thread>

#include "runtime/core/call_in_progress.h"
#include "runtime/engine/pipeline.h"
#include "runtime/engine/submission_queue.h"

namespace halay {

/// Decides which thread steps the Pipeline. A caller that waits does so itself; while none does,
/// the background thread takes over. Thread-safe.
///
/// The background thread often shares a core with the computation, so waking it for each gradient
/// would cost more than reducing them. A submission wakes it at once; those that follow within
/// kGather are taken together, unless one finds a backlog or a caller starts to wait.
class Driver {
 public:
  /// How the pipeline stands after a step.
  struct Step {
    bool moved = false;
    bool polling = false;
    bool lockstep = false;
    bool finished = false;
    bool failed = false;
    bool in_doubt = false;  ///< It has failed, and not every rank is known to be responsive.
    bool cut_off = false;   ///< See Pipeline::is_cut_off().
    bool expects_questions = false;  ///< See Pipeline::expects_distant_questions().
  };

  /// Starts the background thread. `may_spin` is false where ranks outnumber cores.
  Driver(std::unique_ptr<Pipeline> pipeline, SubmissionQueue& queue,
         std::shared_ptr<OwnDoorbell> doorbell, bool may_spin, bool is_elastic);
  Driver(const Driver&) = delete;
  Driver& operator=(const Driver&) = delete;
  ~Driver() { stop(); }

  /// After a submission for which its caller will not wait at once.
  void notify(bool is_backlog) {
    if (callers_ > 0) {
      doorbell_->use()->ring(Doorbell::kCallers);  // The last of them hands over what is left.
    } else if (is_backlog && !urgent_) {
      urgent_ = true;
      nudged_ = true;
      doorbell_->use()->wake(Doorbell::kBackground);
    } else {
      hand_over();
    }
  }

  /// Steps until `done`, which gets the last step. With `interruptible`, a long wait calls the
  /// interruption check, which may throw.
  void drive_until(const std::function<bool(const Step&)>& done, bool interruptible = false);
  void drive_until_complete(const Operation& operation);

  /// Calls `notify` once the op is complete, and has the background thread see to it at once.
  void on_complete(const Operation& operation, std::function<void()> notify);

  /// One step, unless another thread is in one.
  void poll();

  /// Runs `action` on the pipeline between two steps. It does not once the pipeline is gone.
  void between_steps(const std::function<void(Pipeline&)>& action);

  /// Gives the pipeline what is queued, and tells it that nothing more will come.
  void leave();

  /// Ends the background thread. One thread at a time may call these three.
  void stop();
  bool is_stopped() const { return !background_.joinable(); }

  /// After stop(). Later steps do nothing, and say that the pipeline has finished.
  std::unique_ptr<Pipeline> take_pipeline();

 private:
  static constexpr Duration kGather = std::chrono::microseconds(1000);

  Step step(std::unique_lock<std::mutex> driving, Doorbell& bell, bool take_submissions);
  Step step(Doorbell& bell, bool take_submissions) {
    return step(std::unique_lock(mutex_), bell, take_submissions);
  }

  template <typename Done>
  void drive(const Done& done, bool interruptible);
  template <typename Done>
  bool drive_until_check(const Done& done, Clock::time_point& idle_since, bool interruptible);
  void hand_over() {
    if (!nudged_) nudged_ = true;
    if (dormant_ && dormant_.exchange(false)) doorbell_->use()->wake(Doorbell::kBackground);
  }
  /// Whether messages from other ranks are urgent.
  bool is_needed() const { return queue_.unfinished() > 0 || relays_ || is_asked_; }
  void notify_watchers();
  void step_while_moving(Doorbell& bell);
  void run_in_background();

  SubmissionQueue& queue_;
  const std::shared_ptr<OwnDoorbell> doorbell_;
  const bool may_spin_;
  const Duration longest_sleep_of_caller_;

  std::mutex mutex_;  // Guards the next three. Taken before the queue's.
  std::unique_ptr<Pipeline> pipeline_;
  Operations taken_;  // Empty between steps.
  bool leaving_ = false;

  std::mutex watchers_mutex_;  // Guards the next.
  std::vector<std::pair<const Operation*, std::function<void()>>> watchers_;

  // Sequentially consistent, all of them: each side writes one and then reads another.
  std::atomic<int> callers_ = 0;        // Threads that are driving while they wait.
  std::atomic<bool> nudged_ = false;    // The background thread has something to look at,
  std::atomic<bool> urgent_ = false;    // which should not wait for kGather to pass.
  std::atomic<bool> dormant_ = false;   // It will not wake by itself within kGather.
  std::atomic<bool> relays_ = false;    // See Pipeline::relays().
  std::atomic<bool> is_asked_ = false;  // See Pipeline::is_asked().
  std::atomic<bool> is_watched_ = false;
  std::atomic<bool> stopping_ = false;

  std::thread background_;
};

}  // namespace halay
