#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "launcher/base/failure.h"
#include "launcher/elastic/actions.h"
#include "launcher/elastic/change_log.h"
#include "launcher/elastic/deadlines.h"
#include "launcher/elastic/failure_streak.h"
#include "launcher/elastic/founders.h"
#include "launcher/elastic/partitions.h"
#include "launcher/elastic/round.h"
#include "launcher/elastic/slot_pool.h"
#include "launcher/elastic/worker_table.h"

namespace halay::launcher {

/// Decides who trains in each round of an elastic job; see runtime/elastic/protocol.h. It is a pure
/// state machine, whose time starts at 0: call advance() after events, and several times a second.
class Coordinator {
 public:
  explicit Coordinator(Rules rules) : rules_(std::move(rules)) {}
  Coordinator(const Coordinator&) = delete;
  Coordinator& operator=(const Coordinator&) = delete;

  /// All that the job may use from now on, each name once.
  void set_hosts(const std::vector<Host>& hosts);

  /// See connection.h and Hub::Arrival. Output counts as a report without words.
  void take(int number, StringList report, Duration now);

  /// The worker's supervisor will never connect. It is ignored if that has connected already.
  void take_unstarted(int number, Loss loss, Duration now);

  /// The daemon of this host has got SIGTERM.
  void take_sigterm(const std::string& host, Duration now);

  /// The user ends the job, so no round follows. The members end by the GracePeriod's orders.
  void stop(const std::string& reason, Duration now);

  void advance(Duration now);

  Actions take_actions() { return std::exchange(actions_, {}); }

  /// Why the job has failed, as soon as it has.
  const std::optional<Failure>& verdict() const { return verdict_; }

  /// The job has ended, and so have all of its workers.
  bool is_done() const { return phase_ >= Phase::Finishing && workers_.is_empty(); }

  RankStates ranks() const { return workers_.as_ranks(); }

 private:
  using Stage = Worker::Stage;

  enum class Phase {
    AwaitingSlots,
    Running,
    Finishing,  // A member's program has ended well.
    Over,
  };

  void take_notice(Worker& worker, const StringList& notice);
  void take_init(Worker& worker);
  void take_grouping(Worker& worker);
  void take_second_program(Worker& worker);
  void take_enlistment(Worker& worker, const std::string& text);
  void take_resumption(Worker& worker);
  void take_sigterm(Worker& worker);
  void take_loss(Worker& worker, const Loss& loss);
  void take_good_end(const Worker& worker, const std::string& what);
  void lose_member(const Worker& worker, const Loss& loss);
  void lose_newcomer(const Worker& worker, const Loss& loss, const SlotPool::Penalty& penalty);
  void fail_round(const std::string& text, Duration since);

  void start_workers();
  void follow_cuts();
  void follow_finish();
  void close_round();
  void dismiss_leavers();
  void try_next_round();
  void wait_for_ranks(int present, int needed);
  void form_round(const Workers& members);
  bool are_newcomers_ready();
  void publish();

  void enter(Worker& worker, Stage stage) const;
  void dismiss(Worker& worker);
  void end(const std::string& reason);
  void give_up(const Failure& failure);
  void say(std::string line) { actions_.lines.push_back(std::move(line)); }
  Workers members() { return workers_.select(&Worker::is_survivor); }
  Workers likely_order();

  const Rules rules_;
  Actions actions_;
  WorkerTable workers_{rules_, actions_};
  SlotPool slots_{rules_};
  FailureStreak streak_;
  ChangeLog log_;
  ChangeLog departures_;  // Of those that have left in order since the last round has formed.
  Deadlines deadlines_{rules_, actions_, workers_, slots_, log_};
  Partitions partitions_{rules_, actions_, workers_};

  Duration now_{0};
  Phase phase_ = Phase::AwaitingSlots;
  Round round_;
  Founders founders_{round_};
  std::string end_reason_;
  Duration ended_at_{0};
  std::optional<Failure> verdict_;
};

}  // namespace halay::launcher
