#pragma once

#include <optional>
#include <utility>

#include "launcher/base/failure.h"
#include "launcher/job/waits.h"
#include "launcher/spawn/spawner.h"

namespace halay::launcher {

/// Follows a job by its supervisors' reports and the spawner's messages, and says what went wrong.
/// It is a pure state machine, whose time starts at 0.
class Monitor {
 public:
  /// With `moves_ranks`, the spawner may put a rank on another host than `host_of_rank` says.
  Monitor(const StringList& host_of_rank, Limits limits, bool verbose, bool moves_ranks = false,
          bool has_mpi = true);

  /// See connection.h and Hub::Arrival. Output counts as a report without words.
  void take(int rank, StringList report, Duration now);

  void take(const SpawnerMessage& message);

  /// `status` is as waitpid gives it.
  void take_spawners_end(int status);

  void tick(Duration now);

  /// Lines for the user that have come up since the last call.
  std::string take_messages() { return std::exchange(messages_, {}); }

  const RankStates& ranks() const { return ranks_; }

  /// Why the job cannot go on, as far as is known now. The ranks are told this.
  const std::optional<std::string>& trouble() const { return trouble_; }

  /// The first rank that has ended neither with 0 nor by a signal that asks for that, and how.
  const std::optional<std::string>& bad_ending() const { return bad_ending_; }

  /// Some rank was never started or never left init(), or mpirun has died.
  bool has_failed_in_start() const;

  /// The order for the supervisors if a rank has failed after the end of its timeline.
  std::optional<StringList> blame_for_timeline() const;

  /// Why no rank has started the timeline `path`, unless one has.
  std::optional<std::string> explain_timeline(const std::string& path) const;

  /// At the very end: why the job has failed, unless it has not.
  std::optional<Failure> verdict() const;

  /// Whether that verdict is the way in which a rank has ended.
  bool blames_a_rank() const;

 private:
  using Stage = RankState::Stage;

  void enter(RankState& rank, Stage stage) const;
  void take_notice(RankState& rank, const StringList& notice);
  void take_ending(int rank, int status, bool was_told);
  void take_loss_of_supervisor(int rank);
  void take_loss_of_daemon(const std::vector<int>& ranks);
  void take_exit_of_supervisor(int rank, int code);
  void note_trouble(const std::string& text);
  void blame(std::optional<Failure>& slot, Failure failure);
  Failure explain_lost_host() const;
  void say(const std::string& message) { messages_ += "halayrun: " + message + '\n'; }
  std::string name(int rank) const { return name_rank(ranks_, rank); }

  RankStates ranks_;
  Waits waits_;
  bool verbose_, moves_ranks_, has_mpi_;
  Duration now_{0};
  std::string messages_;
  bool has_called_init_ = false, has_timeline_ = false;

  std::optional<std::string> trouble_, bad_ending_;
  // The first of each kind of cause, in the order in which they count for the verdict.
  std::optional<Failure> given_up_;
  std::string lost_host_;
  bool lacks_daemon_ = false;
  std::optional<Failure> failure_;
  std::optional<int> blamed_rank_;
  std::optional<Failure> killed_supervisor_;
  std::optional<Failure> secondary_failure_;  // Of a rank that another's end may have broken.
  std::optional<int> spawners_status_;
};

}  // namespace halay::launcher
