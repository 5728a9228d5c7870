#pragma once

#include "runtime/engine/executor.h"
#include "runtime/ipc/mailbox.h"
#include "runtime/point_to_point/sources.h"
#include "runtime/point_to_point/streams.h"
#include "runtime/tracing/timeline_service.h"

namespace halay {

/// halayrun's news rings no doorbell. So an elastic worker looks for it this often while it waits.
inline constexpr Duration kBetweenLooksForNews = std::chrono::milliseconds(10);

/// One step of a rank's progress: messages, health, negotiation and then data. It has no thread and
/// never waits. The Driver calls step() on whichever thread is driving, one at a time.
class Pipeline final : HealthMonitor::Subject {
 public:
  /// Every rank must construct it. `membership` and `sources` must outlive it.
  Pipeline(std::shared_ptr<Transport> transport, const Membership& membership,
           std::shared_ptr<const Group> world, const std::shared_ptr<timeline::Recorder>& recorder,
           const std::shared_ptr<OwnDoorbell>& doorbell, Sources& sources);
  Pipeline(const Pipeline&) = delete;
  Pipeline& operator=(const Pipeline&) = delete;
  ~Pipeline();

  /// For a new set's back ends. Any thread may use it while this object lives.
  BackendSet::Context context() const { return {membership_, transport_, links_, gpu()}; }

  /// `backends` is null on a rank outside the set.
  void add_set(const Group& members, std::unique_ptr<BackendSet> backends);

  /// Fails the set's ops that are not decided. No rank may have submitted any for a while: see
  /// Negotiator::remove_set().
  void close_set(int id) { negotiator_.remove_set(id); }

  bool settle_set(int id, bool free) { return executor_->settle_set(id, free); }

  /// Whether other ranks may need this one while it has no op of its own.
  bool relays() const { return negotiator_.relays(); }

  /// Another rank is fetching from this one, or has just been and so may go on.
  bool is_asked() const { return is_asked_; }

  /// A question may come that will not ring the doorbell.
  bool expects_distant_questions() const {
    return sources_.is_in_use() && mailbox_.hears_distant_ranks();
  }

  /// Takes all of `submitted`, and does a bounded piece of work. False if nothing could be done.
  bool step(Operations& submitted, StepResults& results);

  /// For an exception from work that was done outside a step.
  void fail_at_next_step(std::exception_ptr cause) { outside_error_ = std::move(cause); }

  /// The next step fails every op. It does not tell the other ranks.
  void give_up(const Error& error) { given_up_ = error; }

  /// See Runtime::when_deserted().
  void when_deserted(std::function<void()> action) { on_desertion_ = std::move(action); }

  std::optional<int> departed() { return negotiator_.departed(); }

  /// This rank will submit nothing more.
  void leave();

  /// Every rank has left, and all of this rank's ops have retired, and its answers too.
  bool finished() const {
    return negotiator_.finished() && unfinished_.all().empty() && streams_.is_idle();
  }

  /// True while something is awaited that will not ring the doorbell.
  bool needs_polling(bool expecting_messages) const;

  bool is_in_lockstep() const {
    return !failure_ &&
           (executor_->is_in_lockstep() || (!streams_.is_idle() && !streams_.needs_polling()));
  }

  /// Set once every op fails.
  const std::optional<Error>& failure() const { return failure_; }

  /// Some rank is gone or cannot be reached, so there is no point in waiting for all.
  bool is_cut_off() const { return mail_broken_ || health_.has_lost_a_host(); }

  /// After finished(). Every rank must call it. False if messages may be left, or if some rank is
  /// not `clean`. After a failure it waits only for `patience`.
  bool close(bool clean, Duration patience);

  /// Unless close() has returned true: stops the back ends and saves the timeline, without waiting
  /// for any rank.
  void abandon() noexcept;

  bool is_device_stuck() const { return executor_->is_device_stuck(); }

  const UnfinishedOps& unfinished() const { return unfinished_; }
  HealthMonitor& health() { return health_; }
  TimelineService& timeline() { return timeline_; }
  Gpu* gpu() const { return executor_->gpu(); }
  std::string_view cpu_backend() const { return executor_->sets().front()->cpu_backend(); }

 private:
  Workload survey(Duration now) override;
  void describe(RankState& state, Duration now) const override;
  void send_health_message(int to, std::string_view bytes) override;

  void admit(Operations& submitted);
  bool take(Operations& submitted);
  int frames_to_take(bool has_new_op) const;
  void deliver(int from, Topic topic, std::string_view bytes);
  void keep_watch(StepResults& results);
  bool negotiate(StepResults& results);
  void ask(Operation& fetch);
  bool pass_on_answers();
  bool pair_and_move(StepResults& results);
  void fail(const Error& error, StepResults& results);
  void fail_by(const std::exception& cause, StepResults& results);

  const Membership& membership_;
  std::shared_ptr<const Group> world_;
  std::shared_ptr<Transport> transport_;
  HostLinks links_;
  Mailbox mailbox_;
  TimelineService timeline_;
  Tracer tracer_;
  UnfinishedOps unfinished_;
  std::unique_ptr<Executor> executor_;
  Negotiator negotiator_;
  Sources& sources_;
  Matcher matcher_;
  Streams streams_;
  HealthMonitor health_;

  std::string last_submitted_;
  std::function<void()> on_desertion_;
  Duration last_company_{0};
  Clock::time_point last_look_for_news_;
  Duration last_asked_{0};
  bool is_asked_ = false;
  bool leaving_ = false;
  bool closing_ = false;

  std::exception_ptr outside_error_;
  std::optional<Error> given_up_;
  std::optional<Error> failure_;
  bool data_abandoned_ = false;
  bool mail_broken_ = false;
};

}  // namespace halay
