#pragma once

#include <halay/runtime.h>

#include <atomic>
#include <memory>
#include <optional>
#include <string>

#include "runtime/elastic/protocol.h"
#include "runtime/transport/store/round_transport.h"

namespace halay::elastic {

/// Whether an error of this kind may be the doing of another rank or of the network.
bool is_failure_of_round(const Error& error);

/// This process's way through the rounds of an elastic job. halay/rounds.h describes the steps.
/// One thread at a time may take them.
class Worker {
 public:
  static Worker& get();

  /// For init(). It and rejoin() need Instances::lock().
  void start(const std::optional<Settings>& settings);

  /// False if this worker is dismissed.
  bool rejoin();

  /// For the constructor of the runtime that those two are starting. Throws InvalidUsage in any
  /// other.
  std::shared_ptr<Engine> start_engine();

  void abandon(const std::string& reason);

  /// 0 on standby.
  int round() const { return round_; }

  /// Why this worker cannot take part in another round, if so.
  std::optional<std::string> obstacle() const;

  /// It has got SIGTERM in this round, which halayrun may not know yet.
  bool wants_to_leave() const;

  Commit last_commit() const { return commit_; }

  /// The number of the last commit in this round.
  std::int64_t commit_index() const { return commit_.round == round_ ? commit_.index : 0; }

  /// A rank in a join misses commits, so the next one counts on from a number that all have agreed.
  void note_vote(std::int64_t index) { voted_index_ = index; }
  void note_commit();

  void finish();

 private:
  void leave_round();
  void enlist();
  bool take_place(const Assignment& assignment);
  template <typename Condition>
  Assignment await(Condition is_wanted);

  std::optional<Settings> settings_;
  bool has_started_ = false;
  bool is_running_ = false;  // It has a runtime that it has yet to leave.
  bool is_enlisted_ = false;
  bool is_device_stuck_ = false;
  bool was_leaving_ = false;  // It had got SIGTERM before this round.
  std::atomic<int> round_ = 0;
  Commit commit_;
  std::int64_t voted_index_ = 0;
  int finishes_ = 0;
  std::string failure_;  // Of the round, for the next enlist().

  std::optional<Assignment> place_to_take_;
  std::weak_ptr<RoundTransport> transport_;
  std::shared_ptr<RoundTransport> lingering_;  // Of a round that this rank has left in order.
};

}  // namespace halay::elastic
