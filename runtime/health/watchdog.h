#pragma once

#include <halay/error.h>

#include <functional>
#include <map>

#include "runtime/health/stall_report.h"

namespace halay {

/// Finds out why ops do not finish. Like the Negotiator it is a pure state machine, and it sends
/// nothing within a host while all is well.
///
/// A rank whose oldest op is overdue alerts rank 0, which asks every rank what it is waiting for
/// and writes one report. These messages bypass the tree, so a stopped rank hides no other.
/// A join or a shutdown waits for a slow rank without a limit, so there only silence counts.
/// Rank 0 also asks when it has been blocked for seconds, to find a deadlock, and for an inquiry.
/// Neighbours in the tree that are on different hosts also exchange heartbeats. News of a lost host
/// spreads from neighbour to neighbour, since rank 0 may be on the other side of the break.
class Watchdog {
 public:
  struct Limits {
    Duration report{0};   ///< 0 turns each of these off.
    Duration timeout{0};  ///< For a rank that is silent. Ops come with their Expiry.
    Duration lost_host{0};
  };

  struct Output {
    std::vector<Message> messages;
    std::vector<std::string> warnings;
    std::optional<std::string> answer;  ///< To inquire().
    std::optional<Error> failure;       ///< Fail every op with this.
    std::optional<Error> lost;          ///< This rank has found that a host is gone.

    bool empty() const {
      return messages.empty() && warnings.empty() && !answer && !failure && !lost;
    }
  };

  /// How long rank 0 waits for answers.
  static constexpr Duration kGrace = std::chrono::seconds(1);

  /// `tree` must outlive it. `inspect` gives this rank's state. Time starts at 0.
  Watchdog(const Tree& tree, int rank, Limits limits, std::function<RankState()> inspect);

  struct Waits {
    Duration oldest{0};  ///< The age of this rank's oldest unfinished op.
    Expiry expiry = Expiry::None;
    bool patient = false;  ///< It is in a join or a shutdown.
  };

  /// Call several times a second.
  void tick(Duration now, const Waits& waits, Output& output);

  /// After a tick. `blocked` is as in this rank's state.
  void look_for_deadlock(Duration blocked, Output& output);

  /// Asks what this rank is waiting for, and for whom. The answer comes within three kGrace.
  void inquire(Output& output);

  void receive(int from, std::string_view bytes, Output& output);

  /// This rank or another has found that a host is gone.
  bool has_lost_a_host() const { return has_lost_a_host_; }

  void stop_watching_hosts() { neighbours_.clear(); }

  /// Tells the other ranks that this one cannot go on.
  void share_failure(const Error& error, Output& output);

  /// This rank's application has got the failure. Only the first call counts.
  void acknowledge_failure(Output& output);

  /// Every rank has said that, so none is stopped or stuck in the application's own code.
  bool all_know_of_failure() const { return all_know_; }

 private:
  enum class Tag : std::uint8_t {
    Alert,
    Question,
    Answer,
    Failure,
    Known,
    AllKnow,
    Heartbeat,
    Lost,
    Inquiry,
    Reply
  };

  struct Neighbour {
    int rank;
    Duration last_heard{0};
  };

  static bool reached(Duration age, Duration limit) { return limit.count() > 0 && age >= limit; }

  bool is_overdue(Duration age) const {
    return reached(age, limits_.report) || reached(age, limits_.timeout);
  }
  void watch_own_ops(const Waits& waits, Output& output);
  Expiry expiry_of_silence() const;
  void watch_hosts(Output& output);
  void spread_loss(const Error& error, int from, Output& output);
  void tell_all(const std::string& bytes, Output& output) const;
  void count_acknowledgement(Output& output);
  void start_census(Output& output);
  void start_quiet_census(Output& output);
  void take_inquiry(int from, Output& output);
  void answer_inquiries(const Census& census, Output& output);
  void finish_census(Output& output);
  void complain(const std::string& text, Expiry expiry, Output& output);

  const Tree& tree_;
  int rank_;
  Limits limits_;
  std::function<RankState()> inspect_;
  Duration now_{0};
  bool failed_ = false;
  bool acknowledged_ = false;
  int ranks_that_know_ = 0;
  bool all_know_ = false;

  std::optional<Duration> last_alert_;
  bool awaiting_question_ = false;
  std::optional<Duration> last_report_;
  Duration patient_since_{0};                 // Or since the last census, if that is later.
  std::map<int, Duration> unanswered_since_;  // By rank.

  Census census_;  // Empty unless rank 0 is waiting for answers.
  Duration census_start_{0};
  int answers_ = 0;
  bool ask_again_ = false;
  bool quiet_ = false;  // No stall has caused the census, and it reports none.

  Duration last_look_{0};
  bool deadlocked_ = false;
  std::optional<Duration> inquired_;  // When this rank did, until the answer.
  std::vector<int> inquirers_;

  std::vector<Neighbour> neighbours_;
  Duration last_heartbeat_{0};
  bool has_lost_a_host_ = false;
};

}  // namespace halay
