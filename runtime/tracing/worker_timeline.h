#pragma once

#include <sys/types.h>

#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "runtime/core/membership.h"
#include "runtime/elastic/timeline_protocol.h"
#include "support/clock.h"
#include "timeline/record/link.h"
#include "timeline/record/recorder.h"
#include "timeline/record/scheduler.h"

namespace halay {

/// A worker's part in the timeline of an elastic job; see runtime/elastic/timeline_protocol.h. Its
/// recorder outlasts the runtimes, of which each round has a new one. Thread-safe.
class WorkerTimeline {
 public:
  /// That of this process, which is never destroyed. Null unless it is a worker.
  static WorkerTimeline* instance();

  const std::shared_ptr<timeline::Recorder>& recorder() const { return recorder_; }

  /// The runtime of a round has started. From now on this worker records the running timeline, or
  /// else that of its settings. Returns 0, or the errno of that file.
  int begin_round(const Membership& membership);

  /// That runtime has ended. Hands all events over, but does not wait for halayrun.
  void end_round(std::string_view reason);

  /// To change the timeline, one member calls open(), then all follow(), and then one close_old().
  /// open() returns 0 or an errno.
  int open(const std::string& path, std::size_t max_bytes);
  void follow();
  void close_old();

  /// The steps of halay/rounds.h. These two do nothing in a process that is no worker.
  enum class Step { Enlisted, Entered, Resumed, Voted, Committed, Finished };
  static void note(Step step);
  static void note_assigned(int round);

 private:
  using Lock = std::unique_lock<std::mutex>;
  using State = elastic::TimelineState;

  // Where the time of this round has gone, as far as the timeline covers it. All its time from
  // `from` to `kept` is in the state, and what follows is lost if the round fails.
  struct Account {
    Clock::time_point from, kept;
    Duration syncing{}, committing{};
    std::int64_t commits = 0;
    std::int64_t kept_steps = 0;
  };

  WorkerTimeline(int worker, int socket);

  void serve();
  void take_answer(const State& state, Clock::time_point now);
  std::optional<State> ask(Lock& lock, std::string_view kind, const std::string& text);
  void send(const std::string& message);
  void ship();
  std::string ping_text() const;
  void follow(Lock& lock, const State& state);
  bool find_origin(Lock& lock, const State& first);
  void record_begin();
  void record_end(std::string_view reason);
  void take_step(Step step);
  void record_sync(Clock::time_point now);
  void record_commit(Clock::time_point now);
  void keep(Clock::time_point now);
  timeline::Args with_account(timeline::Args args) const;

  const pid_t owner_;
  const int socket_;
  const std::shared_ptr<timeline::Recorder> recorder_;

  std::mutex mutex_;  // Guards the rest.
  std::condition_variable answered_;
  bool is_connected_ = true;
  std::int64_t asked_ = 0;  // The stamp of the request that a caller waits for.
  std::optional<State> answer_;
  Clock::time_point answer_time_;
  int unanswered_ = 0;

  State timeline_;  // The one that is being recorded.
  std::optional<timeline::OriginFinder> finder_;
  std::optional<timeline::SchedulerSampler> scheduler_;
  std::optional<timeline::LinkFinder> link_;

  int round_ = 0;
  std::optional<Membership> membership_;  // During a round.
  const char* pause_name_ = "START";      // Of the time since `left_at_`.
  bool is_training_ = false;
  Clock::time_point left_at_ = Clock::now();
  Clock::time_point enlisted_at_, assigned_at_, sync_begin_, voted_at_;
  std::optional<Account> account_;
};

/// The one that owns `recorder`, or null.
inline WorkerTimeline* timeline_of_worker(const timeline::Recorder& recorder) {
  return recorder.owner() == timeline::Recorder::Owner::Worker ? WorkerTimeline::instance()
                                                               : nullptr;
}

}  // namespace halay
