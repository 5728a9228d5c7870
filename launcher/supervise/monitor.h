#pragma once

#include <functional>
#include <optional>
#include <utility>
#include <vector>

#include "launcher/base/failure.h"
#include "launcher/base/strings.h"
#include "launcher/output/frames.h"
#include "launcher/supervise/mpirun_messages.h"

namespace halay::launcher {

/// Follows a job by its supervisors' reports and mpirun's own messages, and says what went wrong.
/// It is a pure state machine, whose time starts at 0.
class Monitor {
 public:
  /// A limit of 0 is off.
  struct Limits {
    Duration start{0};
    Duration lost_host{0};
    Duration init_report{0};
    Duration init_timeout{0};
  };

  /// With `moves_ranks`, mpirun may put a rank on another host than `host_of_rank` says.
  Monitor(const StringList& host_of_rank, Limits limits, bool verbose, bool moves_ranks = false);

  /// Needs every chunk, since plain output also shows that a rank's host is alive.
  void take(const Chunk& chunk, Duration now);

  void tick(Duration now);

  /// Lines for the user that have come up since the last call.
  std::string take_messages() { return std::exchange(messages_, {}); }

  /// A rank has failed, so mpirun is ending the job.
  bool has_failed() const;

  /// The last frame has come from every rank, or from one that has failed.
  bool has_all_output() const { return has_all_output_; }

  /// mpirun does not know that the job must end, or has failed to end it.
  bool has_given_up() const;

  /// Once mpirun has exited with `code`: why the job has failed, unless it has not. A code of
  /// 128 + N stands for a rank's signal, unless mpirun itself `was_killed`.
  std::optional<Failure> finish(int code, bool was_killed = false);

 private:
  enum class Stage { NotStarted, Started, InInit, Ready, Finalized };

  struct Rank {
    std::string host;
    std::string machine{};  // What the host calls itself.
    std::string unread{};
    Stage stage = Stage::NotStarted;
    bool is_stopped = false;
    bool is_broken = false;  // A connection has failed in it, perhaps by another's end.
    bool has_ended = false;
    bool left_cleanly = false;
    bool is_done = false;
    Duration last_heard{0};

    bool is_silent() const { return !has_ended && !is_broken; }
    bool has_skipped_init() const { return left_cleanly && stage == Stage::Started; }
  };

  // A rank whose end mpirun has not reported yet: it waits out kAbortDelay, or was killed.
  struct Abort {
    int rank;
    Duration since;
    int signal = 0;  // Of a crash or a kill.
  };

  void take_report(int rank, StringList report);
  void take_ending(int rank, int status, bool ordered);
  void blame_crash_before(int rank);
  void blame(int rank, Failure failure);
  Failure explain_ending(int rank, int status) const;
  bool is_crashing() const;
  void take_mpirun_messages(const std::vector<MpirunMessage>& messages);
  void watch_start();
  void watch_hosts();
  void watch_init();
  Failure explain_skipped_init(int code) const;
  Failure explain_lost_host() const;
  Failure explain_killed_supervisor(int signal) const;
  Failure explain_abort(int rank, int code) const;
  std::string name_host(const std::string& host) const;
  void say(const std::string& message) { messages_ += "halayrun: " + message + '\n'; }
  std::string name(int rank) const;
  std::string describe(const std::function<bool(const Rank&)>& is_meant) const;

  std::vector<Rank> ranks_;
  bool moves_ranks_;
  Limits limits_;
  bool verbose_;
  Duration now_{0}, last_start_{0}, last_init_report_{0}, last_text_{0};
  std::optional<Duration> first_init_;
  std::optional<Failure> failure_, given_up_;
  std::optional<int> blamed_rank_;  // Set if blame() has made failure_.
  // The first failure of a broken rank. It is reported only if no other failure is known.
  std::optional<Failure> secondary_failure_;
  std::optional<Abort> abort_, crash_;
  // The first rank whose supervisor was killed. It is reported only if no rank has failed by
  // itself, since mpirun also kills supervisors when it ends a job.
  std::optional<Abort> kill_;
  std::optional<int>
      left_without_shutdown_;  // It has exited with 0 between init() and MPI_Finalize.
  bool has_all_output_ = false;
  bool lacks_daemon_ = false;
  bool has_hang_up_ = false;  // A broken rank has lost its connection to another.
  std::string lost_host_, link_;
  MpirunMessageParser parser_;
  std::string messages_;
};

}  // namespace halay::launcher
