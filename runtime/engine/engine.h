#pragma once

#include <future>
#include <map>
#include <mutex>
#include <thread>

#include "runtime/engine/operation_table.h"
#include "runtime/engine/pipeline.h"

namespace halay {

/// The threads around a Pipeline. A caller that waits drives the pipeline itself; while none does,
/// the background thread takes over. All members are thread-safe.
///
/// The background thread often shares a core with the computation, so waking it for each gradient
/// would cost more than reducing them. A submission wakes it at once; those that follow within
/// kGather are taken together, unless one finds kEagerBytes queued or a caller starts to wait.
class Engine {
 public:
  Engine(mpi::Communicator world, Membership membership);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine();

  /// With `will_wait`, the caller promises to call wait() next, and nobody is woken.
  Operation& submit(const Request& request, bool will_wait);
  /// Throws only if the op's result was spoiled after it was complete.
  void wait(Operation& operation);
  bool poll(const Operation& operation);

  void check(const Request& request) const;
  std::string automatic_name(int set);

  /// Throws InvalidArgument if there is no such set.
  std::shared_ptr<Group> team(int id) const;

  /// Held through a join and through a change of the sets or the timeline, which take several
  /// calls.
  std::mutex& changes() { return changes_mutex_; }

  /// The steps of such a change, in their order. All ranks take each between two collectives.
  void start_building_set(std::vector<int> ranks);
  bool is_set_built(Duration patience);
  std::shared_ptr<Group> add_built_set();
  void bar_set(Group& team, bool barred);
  void close_set(int id);
  void free_set(int id);

  /// Null unless exactly these ranks are a set.
  std::shared_ptr<Group> find_set(const std::vector<int>& ranks) const;

  /// See TimelineService. The second waits for `patience` at most.
  void order_timeline(const TimelineCommand& order);
  std::optional<int> timeline_verdict(Duration patience);

  void bind_gpu(int device_index);
  std::uint64_t joins() const { return joins_; }

  /// Waits for all ranks. After a failure that some rank's application has not got, and so may be
  /// stuck, it waits only for kPatienceAfterFailure.
  void shutdown();

  /// Stops without waiting for any rank, for a process that is about to end the job.
  void abandon();

  /// True if the calling thread was inside an engine when a signal handler took it over.
  static bool interrupted_a_call();

  bool running() const { return accepting_; }
  const Membership& membership() const { return membership_; }
  std::string_view cpu_backend() const { return cpu_backend_; }
  std::string_view gpu_backend() const;

 private:
  static constexpr Duration kGather = std::chrono::microseconds(1000);
  static constexpr std::size_t kEagerBytes = std::size_t{1} << 20;
  static constexpr Duration kPatienceAfterFailure = std::chrono::seconds(10);

  struct Step {
    bool moved = false;
    bool polling = false;
    bool lockstep = false;
    bool finished = false;
    bool in_doubt = false;  // It has failed, and not every rank is known to be responsive.
  };

  struct Set {
    std::shared_ptr<Group> team;
    std::uint64_t unnamed = 0;  // Ops since the last join.
  };

  void check(const Request& request, const Group& team) const;
  void check_open();
  [[noreturn]] static void throw_no_such_set(int id);
  std::shared_ptr<Fence> mark_ready(const Request& request);
  std::string next_name(int set);
  Operation& claim(const Request& request);
  void end_join();
  void settle_set(int id, bool free);

  Step step(std::unique_lock<std::mutex> driving, bool take_submissions);
  Step step(bool take_submissions) {
    return step(std::unique_lock(drive_mutex_), take_submissions);
  }

  template <typename Done>
  void drive_until(Done done, bool interruptible = false);
  // False if it has only paused, for the check of interruption.h.
  template <typename Done>
  bool drive(Done& done, Clock::time_point& idle_since, bool interruptible);
  void hand_over();
  void step_while_moving();
  void run_in_background();
  void stop(bool cleanly);

  const Membership membership_;
  const std::shared_ptr<Group> everyone_;
  const std::shared_ptr<timeline::Recorder> recorder_;
  std::mutex changes_mutex_;  // Guards these four. Taken before the others.
  std::shared_ptr<Group> new_team_;
  std::future<std::unique_ptr<BackendSet>> building_;
  std::unique_ptr<BackendSet> new_fabric_;
  int last_set_ = 0;

  std::mutex drive_mutex_;  // Guards the pipeline. Taken before queue_mutex_.
  std::unique_ptr<Pipeline> pipeline_;
  Operations taken_;  // Empty between steps. It trades places with queue_, so both keep their room.
  bool leaving_ = false;

  const Doorbells doorbells_;
  Doorbell& bell_;
  const std::string_view cpu_backend_;

  mutable std::mutex queue_mutex_;  // Guards the members down to the blank line.
  Gpu* gpu_;
  Operations queue_;
  std::size_t queued_bytes_ = 0;
  OperationTable operations_;
  std::map<int, Set> sets_;
  bool joining_ = false;
  std::optional<Error> failure_;

  // Sequentially consistent, all of them: each side writes one and then reads another.
  std::atomic<bool> accepting_ = true;
  std::atomic<bool> queued_ = false;
  std::atomic<std::size_t> unfinished_ = 0;  // Submitted and not retired.
  std::atomic<int> callers_ = 0;             // Threads in drive_until().
  std::atomic<bool> nudged_ = false;         // The background thread has something to look at,
  std::atomic<bool> urgent_ = false;         // which should not wait for kGather to pass.
  std::atomic<bool> dormant_ = false;        // It will not wake by itself within kGather.
  std::atomic<bool> failure_seen_ = false;   // By the application.
  std::atomic<bool> stopping_ = false;
  std::atomic<bool> relays_ = false;  // See Pipeline::relays().
  std::atomic<std::uint64_t> joins_ = 0;

  std::mutex shutdown_mutex_;
  std::thread background_;
};

}  // namespace halay
