#pragma once

#include "runtime/core/process.h"
#include "runtime/engine/process_set_table.h"

namespace halay {

/// A rank's runtime behind the public classes: what is submitted, who drives, and the process sets.
/// It starts and ends those parts. Thread-safe.
class Engine {
 public:
  /// Every rank must construct it. A guest gives the recorder of its host.
  Engine(std::shared_ptr<Transport> transport, Membership membership,
         std::shared_ptr<timeline::Recorder> recorder = nullptr);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine();

  /// With `will_wait`, the caller promises to call wait() next, and nobody is woken. `fetch` turns
  /// a receive into a question to its peer, and the request's owner must hold it.
  Operation& submit(const Request& request, bool will_wait, Fetch* fetch = nullptr);
  /// Throws only if the op's result was spoiled after it was complete.
  void wait(Operation& operation);
  bool poll(const Operation& operation);
  void wait_for(Operation& operation, Duration limit);
  void on_complete(Operation& operation, std::function<void()> notify);

  /// Throws InvalidArgument for a request that is wrong whatever its buffers.
  static void check(const Request& request, const Group& members);

  /// Held through a join and through a change of the sets or the timeline, which take several
  /// calls. Taken before any other lock.
  std::mutex& changes() { return changes_mutex_; }

  /// Tells the other ranks that this one submits nothing more.
  void leave();

  /// Fails every op, on all ranks.
  void abort();

  /// Waits for all ranks, and then frees all that the engine has. After a failure that some rank's
  /// application has not got, and so may be stuck, it waits only for kPatienceAfterFailure.
  void shutdown();

  /// Fails every op and frees all that the engine has, without waiting for any rank. False if a
  /// device that is stuck may still write to the ops' buffers.
  bool drop(const Error& error);

  /// Returns once the device has passed every op whose wait may have returned. Throws the runtime's
  /// failure.
  void wait_for_device();

  /// For a process that is ending: stops without waiting for any rank, and frees nothing.
  void abandon();

  /// Its shutdown has found that some rank is gone or cannot be reached.
  bool was_cut_off() const { return was_cut_off_; }

  /// This process is a fork of the one that made it, and must leave it alone.
  bool is_inherited() const { return generation_ != fork_generation(); }
  /// Throws InvalidUsage if so.
  void require_own_process() const { require_generation(generation_); }

  const Membership& membership() const { return membership_; }
  std::string_view cpu_backend() const { return cpu_backend_; }
  const std::shared_ptr<timeline::Recorder>& recorder() const { return recorder_; }
  SubmissionQueue& queue() { return queue_; }
  Driver& driver() { return driver_; }
  ProcessSetTable& sets() { return sets_; }
  const std::shared_ptr<Sources>& sources() const { return sources_; }

 private:
  static constexpr Duration kPatienceAfterFailure = std::chrono::seconds(10);

  bool wait_for_all_to_leave();
  void free_pipeline(bool all_have_left);

  const int generation_ = fork_generation();
  const Membership membership_;
  const std::shared_ptr<Group> world_;
  const std::shared_ptr<timeline::Recorder> recorder_;
  const std::shared_ptr<OwnDoorbell> doorbell_ = std::make_shared<OwnDoorbell>();
  const std::shared_ptr<Sources> sources_ =
      std::make_shared<Sources>(membership_.place.rank, doorbell_);
  std::unique_ptr<Pipeline> idle_pipeline_;  // Before the driver has it, and after abandon().
  const std::string_view cpu_backend_;
  SubmissionQueue queue_;
  Driver driver_;
  ProcessSetTable sets_;
  std::mutex changes_mutex_;
  std::timed_mutex shutdown_mutex_;
  std::atomic<bool> is_abandoned_ = false;
  std::atomic<bool> was_cut_off_ = false;
};

}  // namespace halay
