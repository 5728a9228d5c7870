#pragma once

#include "runtime/collectives/fusion.h"
#include "runtime/engine/batches_in_flight.h"
#include "runtime/engine/stand_ins.h"
#include "runtime/health/history.h"
#include "runtime/health/watchdog.h"
#include "runtime/ipc/mailbox.h"
#include "runtime/tracing/timeline_service.h"

namespace halay {

/// Takes ops through negotiation, fusion and a back end. It has no thread and never waits: the
/// Engine calls step() on whichever thread is driving, one at a time.
class Pipeline {
 public:
  /// What a step hands back. The caller deals with it outside its lock.
  struct Results {
    Operations completed;       ///< Their waiters may go on.
    Operations retired;         ///< Their buffers are no longer in use.
    Operations spoiled;         ///< They were complete, but the device never finished them.
    std::size_t stand_ins = 0;  ///< How many ops the pipeline has made by itself.
    bool join_ended = false;
  };

  /// Every rank must construct it. `membership` must outlive it.
  Pipeline(mpi::Communicator world, const Membership& membership, std::shared_ptr<const Group> all,
           std::shared_ptr<timeline::Recorder> recorder);

  /// Every rank must call it, and it blocks until they do. Null for a rank outside the set. Unlike
  /// the other members, it may run while a step does.
  std::unique_ptr<BackendSet> make_fabric(std::shared_ptr<const Group> team) const;

  void add_set(const Group& team, std::unique_ptr<BackendSet> fabric);

  /// Fails the set's ops that are not decided. No rank may have submitted any for a while: see
  /// Negotiator::remove_set().
  void close_set(int id);

  /// Whether a closed set's back ends are at rest. If so, and with `free`, they go.
  bool settle_set(int id, bool free);

  /// Whether other ranks may need this one while it has no op of its own.
  bool relays() const { return relays_; }

  /// Takes all of `submitted`, and does a bounded piece of work. False if nothing could be done.
  bool step(Operations& submitted, Results& results);

  /// For an exception from work that was done outside a step.
  void fail_at_next_step(std::exception_ptr cause) { trouble_ = std::move(cause); }

  /// This rank will submit nothing more.
  void leave();

  /// Every rank has left, and all of this rank's ops have retired.
  bool finished() const { return negotiator_.finished() && unfinished_.empty(); }

  /// True while something is awaited that will not ring the doorbell.
  bool needs_polling(bool expecting_messages) const;

  /// True while a batch moves through shared memory, where other ranks answer within microseconds.
  bool is_in_lockstep() const;

  /// Set once every op fails.
  const std::optional<Error>& failure() const { return failure_; }

  /// The application knows of the failure, so this rank is not the one that hangs.
  void acknowledge_failure() { watchdog_.acknowledge_failure(alerts_); }
  bool all_know_of_failure() const { return watchdog_.all_know_of_failure(); }

  /// After finished(). Every rank must call it. False if MPI may still use this object's memory,
  /// which must then be leaked, or if some rank is not `clean`. After a failure it waits only for
  /// `patience`.
  bool close(bool clean, Duration patience);

  /// Instead of close(), when the other ranks cannot be waited for: saves the timeline.
  void abandon() noexcept;

  TimelineService& courier() { return courier_; }
  const Doorbells& doorbells() const { return post_.doorbells; }
  Gpu* gpu() const { return gpu_.get(); }
  std::string_view cpu_backend() const { return fabrics_.front()->cpu_backend(); }

 private:
  BackendSet* fabric_of(int set) const;
  void admit(Operation& operation, Duration now);
  void admit(Operations& submitted);
  bool take(Operations& submitted);
  bool negotiate(Results& results);
  void launch(const Round& round, Results& results);
  bool prepare(Operation& operation, Results& results);
  bool advance(Results& results);
  void retire(Operation& operation, Results& results);
  void end_without_data(Operation& operation, Results& results);

  void deliver(int from, mpi::Channel channel, std::string_view bytes);
  Duration watchdog_clock(Clock::time_point now) const;
  void keep_watch(Results& results);
  void tick(Clock::time_point now);
  bool is_blocked() const;
  std::string_view patient_call() const;
  RankState inspect() const;
  void fail(const Error& error, Results& results);
  void abandon_routes(Results& results);
  void enter_device() const;

  const Membership& membership_;
  mpi::Communicator world_;
  Tracer tracer_;
  HostLinks post_;
  std::unique_ptr<Gpu> gpu_;
  std::vector<std::unique_ptr<BackendSet>> fabrics_;  // Of this rank's sets, oldest first.
  BatchesInFlight routes_;
  StandIns stand_ins_;
  mpi::Mailbox mailbox_;
  TimelineService courier_;
  Negotiator negotiator_;
  Watchdog watchdog_;
  Watchdog::Output alerts_;

  Operations unfinished_;       // In no order.
  std::vector<Agreed> agreed_;  // These three only lend a step their room.
  std::vector<Share> launched_;
  Operations finished_;
  Operation* join_ = nullptr;  // While this rank is in one.
  bool all_joined_ = false;    // It only waits for this rank's other ops.
  bool leaving_ = false;
  bool relays_ = false;
  std::uint64_t admitted_ = 0;
  std::string last_submitted_;

  Clock::time_point last_tick_ = Clock::now();
  Duration awake_{0};  // The watchdog's clock at that tick. It stands still while the job does.
  Duration blocked_since_{0};
  std::pair<std::uint64_t, std::size_t> ops_at_tick_;  // Admitted and unfinished.
  unsigned inquiries_;
  History history_;

  std::exception_ptr trouble_;
  std::optional<Error> failure_;
  std::vector<std::shared_ptr<void>> stuck_;  // The owners of buffers that a device may still use.
  bool data_abandoned_ = false;
  bool mail_broken_ = false;
  bool closing_ = false;
};

}  // namespace halay
