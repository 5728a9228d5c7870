#pragma once

#include <optional>
#include <string>
#include <vector>

#include "launcher/base/strings.h"
#include "runtime/elastic/protocol.h"

namespace halay::launcher {

/// Room for one worker.
struct Slot {
  std::string host;     ///< As the user has spelled it.
  std::string machine;  ///< The same for all names of one host.
  int index = 0;        ///< On the machine. It is the worker's local rank, for life.
  int sharers = 1;      ///< The number of slots among which the machine's cores are divided.
};

/// How a worker has dropped out without being dismissed.
struct Loss {
  enum class Kind {
    Exit,         ///< Its program has ended well.
    Error,        ///< By its own doing, which a retry is likely to repeat.
    Kill,         ///< From outside: killed, stopped or cut off.
    Sigterm,      ///< It was asked to leave, and has not waited for a commit.
    Unreachable,  ///< Its host has failed the check.
    Cut,          ///< Its host reaches halayrun, but not the hosts that go on.
  };

  Kind kind;
  int code;           ///< halayrun's, if the job ends of this.
  std::string what;   ///< "exited with code 3"
  Duration since{0};  ///< When it has last been of use.
};

/// What halayrun knows of one process of an elastic job. Times count from the job's start.
struct Worker {
  enum class Stage {
    Starting,  ///< It has not called init().
    Standby,
    Enlisted,  ///< It waits for the next round.
    InRound,
    Out,  ///< It is lost or dismissed, though it may still run.
  };

  int number = 0;  ///< A lower one is older.
  Slot slot;
  Duration started_at{0};
  bool is_founder = false;  ///< Among the first that were started, or taken in by them.

  Stage stage = Stage::Starting;
  Duration stage_since{0};
  bool is_member = false;  ///< Of the last round that has formed.
  elastic::Commit commit{};
  int restart_round = -1;  ///< The last in which its script has started its program again.
  int finishes = 0;        ///< In this round.
  bool has_returned_from_init = false;
  bool has_resumed = false;
  std::optional<Duration> trains_since{};
  bool is_named_as_late = false;
  bool got_sigterm = false;
  bool is_unlisted = false;  ///< The discovery script no longer names its slot.
  elastic::Assignment assignment{};
  std::optional<elastic::Assignment> published{};

  // Of its process and its supervisor.
  bool is_connected = false;
  std::string address{};    ///< At which other hosts can probe its own.
  bool has_joined = false;  ///< It has called init(), and has not shut down.
  bool is_stopped = false;
  bool has_ended = false;
  bool is_gone = false;  ///< Nothing more will be heard of it.
  Duration last_heard{0}, last_knock{0}, last_running{0};
  std::optional<Duration> kill_at{};

  bool is_in() const { return stage != Stage::Out; }
  bool is_in_round() const { return stage == Stage::InRound; }
  bool is_enlisted() const { return stage == Stage::Enlisted; }
  bool is_starting_founder() const { return is_founder && stage == Stage::Starting; }
  bool is_survivor() const { return is_member && is_in(); }
  bool is_leaving() const { return got_sigterm || is_unlisted; }
  bool stays() const { return is_in() && !is_leaving(); }
  bool is_coming() const { return stage == Stage::Starting || stage == Stage::Standby; }

  /// "rank 2 (node1)", or "a new worker (node1, slot 0)".
  std::string name() const;
};

using Workers = std::vector<Worker*>;

/// "rank 0 (node0), ranks 2-3 (node1)"
std::string name_workers(const Workers& workers);

/// The place of each one in a round of these workers, in this order.
std::vector<elastic::Assignment> places_of(const Workers& workers);

}  // namespace halay::launcher
