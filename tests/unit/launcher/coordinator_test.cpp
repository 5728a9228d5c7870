// The rounds of an elastic job, with workers that are only modelled.

#include "launcher/elastic/coordinator.h"

#include <gtest/gtest.h>
#include <sys/wait.h>

#include <csignal>
#include <map>
#include <random>
#include <set>

#include "support/text.h"
#include "tests/support/errors.h"

namespace halay::launcher {
namespace {

using namespace std::chrono_literals;
using Status = elastic::Assignment::Status;

Rules elastic_rules(int np, int min_np, int max_np, bool discovers = false) {
  Rules rules;
  rules.np = np;
  rules.min_np = min_np;
  rules.max_np = max_np;
  rules.silence_timeout = 5s;
  if (discovers) rules.discovery_script = "script";
  return rules;
}

// A worker and its supervisor, which follow runtime/elastic/protocol.h.
struct ModelWorker {
  enum class State { New, InInit, Standby, Waiting, Syncing, Training, Finishing };

  Slot slot;
  State state = State::New;
  std::optional<elastic::Assignment> assignment{};
  int round = 0;
  elastic::Commit commit{};
  bool is_busy = false;  // Its supervisor is heard, but it does nothing.
  bool is_stopped = false, is_silent = false;
};

class ModelJob {
 public:
  using State = ModelWorker::State;

  ModelJob(const Rules& rules, const std::vector<Host>& hosts) : coordinator(rules), rules_(rules) {
    coordinator.set_hosts(hosts);
    run(100ms);
  }

  void report(int number, const StringList& words) {
    coordinator.take(number, words, now);
    decide();
  }

  void end(int number, int status) {
    workers.erase(number);
    report(number, {"ended", std::to_string(status), "0"});
    report(number, {"done"});
  }

  void kill(int number) { end(number, SIGKILL); }
  void fail(int number, int code) { end(number, W_EXITCODE(code, 0)); }

  void run(Duration time) {
    for (const Duration until = now + time; now < until;) {
      now += 10ms;
      decide();
      for (const int number : numbers()) move(number);
      vote();
    }
  }

  void move(int number) {
    if (!workers.contains(number) || workers.at(number).is_silent) return;
    ModelWorker& worker = workers.at(number);
    if (worker.state == State::New) report(number, {"hello"});
    coordinator.take(number, {"alive", worker.is_stopped ? "1" : "0"}, now);
    if (!workers.contains(number) || worker.is_busy || worker.is_stopped) return;
    if (worker.state == State::New) {
      worker.state = State::InInit;
      report(number, {"init"});
    } else if (worker.assignment) {
      follow(number, worker, elastic::Assignment(*worker.assignment));
    }
  }

  // The members commit together, if all of them can.
  void vote() {
    const std::vector<int> voters = ranks;
    bool changes = false;
    for (const int number : voters) {
      if (!workers.contains(number)) return;
      const ModelWorker& worker = workers.at(number);
      if (worker.state != State::Training || worker.round != round || worker.is_busy ||
          worker.is_stopped || worker.is_silent || !worker.assignment->failure.empty()) {
        return;
      }
      changes |= worker.assignment->wants_change;
    }
    if (!commits && !changes) return;
    for (const int number : voters) ++workers.at(number).commit.index;
    for (const int number : voters) {
      if (!workers.contains(number)) continue;
      if (changes) {
        enlist(number, "");
      } else if (finishes) {
        workers.at(number).state = State::Finishing;
        report(number, {"finish", concat(workers.at(number).round, " 1")});
      }
    }
  }

  void enlist(int number, const std::string& reason) {
    ModelWorker& worker = workers.at(number);
    worker.state = State::Waiting;
    report(number, {"enlist", concat(worker.round, ' ', worker.commit.round, ' ',
                                     worker.commit.index, ' ', reason)});
  }

  std::vector<int> numbers() const {
    std::vector<int> all;
    all.reserve(workers.size());
    for (const auto& [number, worker] : workers) all.push_back(number);
    return all;
  }

  std::string verdict() const {
    const std::optional<Failure>& failure = coordinator.verdict();
    return failure ? concat(failure->code, ": ", failure->what()) : "";
  }

  Coordinator coordinator;
  Duration now{0};
  std::map<int, ModelWorker> workers;
  std::set<int> known;  // To the coordinator.
  int round = 0;
  std::vector<int> ranks;  // The workers of that round.
  std::vector<int> sizes;  // Of all rounds.
  std::string lines;
  bool commits = true, finishes = false;
  bool newcomers_are_busy = false;

 private:
  void follow(int number, ModelWorker& worker, const elastic::Assignment& assignment) {
    if (assignment.status == Status::Over) {
      fail(number, 1);
    } else if (assignment.status == Status::Dismissed || assignment.finished > 0) {
      fail(number, 0);
    } else if (assignment.status == Status::Standby) {
      if (worker.state == State::Standby) enlist(number, "");
      if (worker.state != State::InInit) return;
      worker.state = State::Standby;
      report(number, {"ready"});
    } else if (assignment.round > worker.round) {
      worker.round = assignment.round;
      worker.state = State::Syncing;
      if (assignment.round == 1 && assignment.rank == 0) worker.commit = {0, 1};
      report(number, {"ready"});
    } else if (!assignment.failure.empty()) {
      if (worker.state != State::Waiting) enlist(number, assignment.failure);
    } else if (worker.state == State::Syncing) {
      worker.state = State::Training;
      worker.commit = {worker.round, 1};
      report(number, {"resumed", std::to_string(worker.round)});
    }
  }

  void decide() {
    coordinator.advance(now);
    const Actions actions = coordinator.take_actions();
    for (const Actions::Start& start : actions.starts)
      workers[start.number] = {.slot = start.slot, .is_busy = newcomers_are_busy};
    for (const int number : actions.cut_off) workers.erase(number);
    for (const Actions::Start& start : actions.starts) take_start(start);
    std::map<int, int> next;  // By rank.
    for (const auto& [number, assignment] : actions.assignments) {
      if (assignment.status == Status::Member && assignment.round > round)
        next[assignment.rank] = number;
      if (assignment.status == Status::Standby) {
        EXPECT_GT(assignment.rank, 0);
      }
      if (workers.contains(number)) workers.at(number).assignment = assignment;
    }
    if (!next.empty()) take_round(next);
    for (const int number : actions.forgotten) EXPECT_EQ(known.erase(number), 1);
    for (const std::string& line : actions.lines) lines += line + '\n';
    for (const auto& [number, order] : actions.orders) {
      if (workers.erase(number) == 0) continue;
      const int signal = order[0] == "kill" ? SIGKILL : SIGTERM;
      coordinator.take(number, {"ended", std::to_string(signal), "1"}, now);
      coordinator.take(number, {"done"}, now);
    }
  }

  void take_start(const Actions::Start& start) {
    for (const auto& [number, other] : workers) {
      EXPECT_FALSE(number != start.number && other.slot.machine == start.slot.machine &&
                   other.slot.index == start.slot.index);
    }
    EXPECT_TRUE(known.insert(start.number).second);
  }

  void take_round(const std::map<int, int>& next) {
    ++round;
    ranks.clear();
    for (const auto& [rank, number] : next) ranks.push_back(number);
    const auto size = static_cast<int>(ranks.size());
    sizes.push_back(size);
    EXPECT_GE(size, rules_.min_np);
    EXPECT_LE(size, std::max(rules_.max_np, 2));
    const ModelWorker& source = workers.at(ranks.front());
    for (const int number : ranks) {
      const ModelWorker& worker = workers.at(number);
      EXPECT_TRUE(worker.state == State::Waiting || worker.state == State::InInit);
      EXPECT_EQ(worker.assignment->round, round);
      EXPECT_EQ(worker.assignment->size, size);
      EXPECT_EQ(worker.assignment->slot, worker.slot.index);
    }
    for (const auto& [number, worker] : workers) EXPECT_LE(worker.commit, source.commit);
    EXPECT_TRUE(round == 1 || source.round > 0 || source.state == State::InInit);
  }

  Rules rules_;
};

using Numbers = std::vector<int>;

TEST(Coordinator, GoesOnAtOnceWithoutAKilledRankAndFillsItsSlot) {
  ModelJob job(elastic_rules(3, 2, 3), {{"a", 3}});
  job.kill(0);
  EXPECT_TRUE(
      test::mentions(job.workers.at(1).assignment->failure, {"rank 0 (a) was ended by signal 9"}));
  job.run(30ms);
  EXPECT_EQ(job.ranks, (Numbers{1, 2}));
  EXPECT_TRUE(test::mentions(job.lines, {"causes. Round 2 goes on with 2 ranks; 0.03 s lost.\n"}));
  job.run(1s);
  EXPECT_EQ(job.ranks, (Numbers{1, 2, 3}));
  EXPECT_EQ(job.workers.at(3).slot.index, 0);
  EXPECT_TRUE(test::mentions(job.lines, {"\nrank 2 (a) joined. Round 3 goes on with 3 ranks"}));
  job.finishes = true;
  job.run(100ms);
  EXPECT_TRUE(job.coordinator.is_done());
  EXPECT_EQ(job.verdict(), "");
}

TEST(Coordinator, MakesTheHolderOfTheNewestCommitRankZero) {
  ModelJob job(elastic_rules(4, 2, 4), {{"a", 4}});
  ++job.workers.at(2).commit.index;
  job.kill(1);
  job.run(30ms);
  EXPECT_EQ(job.ranks, (Numbers{2, 0, 3}));
}

TEST(Coordinator, LetsTheOthersTrainWhileANewcomerStarts) {
  ModelJob job(elastic_rules(2, 2, 4, true), {{"a", 2}});
  job.newcomers_are_busy = true;
  job.coordinator.set_hosts({{"a", 2}, {"b", 2}});
  job.run(1s);
  job.workers.at(2).is_busy = false;
  job.run(9s);
  EXPECT_EQ(job.round, 1) << "it waits for its partner";
  job.run(2s);
  EXPECT_EQ(job.ranks, (Numbers{0, 1, 2}));
}

TEST(Coordinator, FollowsTheHostsUpToTheResetLimit) {
  for (const int limit : {1, 2}) {
    Rules rules = elastic_rules(2, 2, 4, true);
    rules.reset_limit = limit;
    ModelJob job(rules, {{"a", 2}});
    job.coordinator.set_hosts({{"a", 2}, {"b", 2}});
    job.run(100ms);
    job.coordinator.set_hosts({{"b", 2}});
    job.run(100ms);
    if (limit == 1) {
      EXPECT_EQ(job.verdict(), "1: the job would need more than 1 reset (--reset-limit).");
      continue;
    }
    EXPECT_EQ(job.sizes, (Numbers{2, 4, 2}));
    EXPECT_EQ(job.numbers(), (Numbers{2, 3}));
    EXPECT_TRUE(test::mentions(job.lines, {"ranks 0-1 (a) left, being no longer listed. Round 3"}));
  }
}

TEST(Coordinator, KeepsALeaverUntilAnotherHoldsTheState) {
  for (const int size : {1, 2}) {
    ModelJob job(elastic_rules(size, size, size, true), {{"a", size}});
    job.coordinator.set_hosts({{"b", size}});
    job.run(300ms);
    EXPECT_EQ(job.sizes, (Numbers{size, 2, size}));
    for (const auto& [number, worker] : job.workers) EXPECT_EQ(worker.slot.host, "b");
  }
}

TEST(Coordinator, NeverLetsANewcomerLead) {
  ModelJob job(elastic_rules(2, 2, 2), {{"a", 2}});
  job.kill(0);
  job.workers.at(1).is_busy = true;
  job.run(1s);
  job.enlist(1, "a failure");
  ASSERT_EQ(job.ranks, (Numbers{1, 2}));
  job.kill(1);
  job.run(100ms);
  EXPECT_TRUE(test::mentions(job.verdict(), {"137: no rank that holds the state is left"}));
}

TEST(Coordinator, SurvivesTheLossOfRankZeroInInit) {
  ModelJob job(elastic_rules(3, 2, 3, true), {});
  job.coordinator.set_hosts({{"a", 3}});
  job.run(10ms);
  ASSERT_EQ(job.round, 1);
  job.kill(0);
  for (const int number : {1, 2}) {
    job.workers.at(number).round = 1;
    job.enlist(number, "a failure");
  }
  EXPECT_EQ(job.ranks, (Numbers{1, 2}));
}

TEST(Coordinator, WaitsBelowTheMinimumAndSaysForWhat) {
  Rules rules = elastic_rules(3, 3, 3, true);
  rules.timeout = 4s;
  ModelJob job(rules, {{"a", 2}, {"b", 1}});
  job.coordinator.set_hosts({{"a", 2}});
  job.run(3s);
  EXPECT_EQ(job.lines,
            "rank 2 (b) left, being no longer listed. Waiting up to 4 s for 1 more rank, since "
            "--min-np is 3.\n");
  job.coordinator.set_hosts({{"a", 2}, {"c", 1}});
  job.run(3s);
  EXPECT_EQ(job.sizes, (Numbers{3, 3}));
  job.coordinator.set_hosts({{"a", 2}});
  job.run(3s);
  EXPECT_EQ(job.verdict(), "");
  job.run(2s);
  EXPECT_TRUE(
      test::mentions(job.verdict(), {"1: giving up after waiting 4 s (--elastic-timeout)"}));
  EXPECT_TRUE(job.coordinator.is_done());
}

TEST(Coordinator, LetsTheUsersSignalReachAWaitingRankBeforeTheError) {
  ModelJob job(elastic_rules(2, 2, 2), {{"a", 2}});
  job.newcomers_are_busy = true;
  job.kill(1);
  job.run(1s);
  job.coordinator.stop("a signal", job.now);
  job.run(1s);
  EXPECT_EQ(job.numbers(), Numbers{0});
  job.run(2s);
  EXPECT_TRUE(job.coordinator.is_done());
}

TEST(Coordinator, NamesANewcomerThatComesTooLate) {
  Rules rules = elastic_rules(2, 2, 2);
  rules.timeout = 4s;
  ModelJob job(rules, {{"a", 2}});
  job.newcomers_are_busy = true;
  job.kill(1);
  job.run(5s);
  EXPECT_TRUE(test::mentions(job.verdict(), {"Still starting: a new worker (a, slot 1).",
                                             "The first failure: rank 1 (a)"}));
}

TEST(Coordinator, NamesAndThenReplacesANewcomerThatHangs) {
  Rules rules = elastic_rules(2, 1, 2, true);
  rules.timeout = 100s;
  ModelJob job(rules, {});
  job.newcomers_are_busy = true;
  job.coordinator.set_hosts({{"a", 2}});
  job.run(20500ms);  // A newcomer gets the time that the first workers have taken, too.
  for (const int number : {0, 1}) job.workers.at(number).is_busy = false;
  job.run(100ms);
  job.kill(1);
  job.run(80s);
  EXPECT_FALSE(test::mentions(job.lines, {"has yet to"}));
  job.run(40s);
  EXPECT_TRUE(test::mentions(job.lines, {"(a, slot 1) has yet to call init(), 80 s after its"}));
  EXPECT_EQ(job.numbers(), (Numbers{0, 2}));
  job.newcomers_are_busy = false;
  job.run(2s);
  EXPECT_TRUE(test::mentions(job.lines, {"(a, slot 1) did not call init() within 120 s"}));
  EXPECT_EQ(job.ranks, (Numbers{0, 3}));
}

TEST(Coordinator, TakesNoStateFromAProgramThatItsScriptHasStartedAgain) {
  ModelJob job(elastic_rules(2, 2, 2), {{"a", 2}});
  job.newcomers_are_busy = true;
  job.kill(1);
  job.run(1s);
  job.report(0, {"init"});
  EXPECT_TRUE(test::mentions(job.verdict(), {"no rank that holds the state is left"}));

  ModelJob alone(elastic_rules(1, 1, 1), {{"a", 1}});
  alone.report(0, {"init"});
  alone.run(100ms);
  EXPECT_TRUE(test::mentions(alone.verdict(), {"rank 0 (a) started its program again"}));
}

// Its workers never call init(). The first has been killed, and the other has taken in worker 2.
void replace_one_in_own_group(ModelJob& job) {
  job.newcomers_are_busy = true;
  job.coordinator.set_hosts({{"a", 2}});
  job.run(100ms);
  for (const int number : {0, 1}) job.report(number, {"grouped"});
  job.kill(0);
  job.run(1s);
  for (const int number : {1, 2}) job.report(number, {"grouped"});
}

TEST(Coordinator, KeepsAWorkerThatAProgramHasTakenIntoItsOwnGroup) {
  ModelJob job(elastic_rules(2, 1, 2, true), {});
  replace_one_in_own_group(job);
  job.end(1, 0);
  job.run(60s);
  ASSERT_EQ(job.numbers(), (Numbers{2}));
  job.end(2, 0);
  EXPECT_TRUE(job.coordinator.is_done());
  EXPECT_EQ(job.verdict(), "");
}

TEST(Coordinator, EndsWhenAllOfAProgramsOwnGroupFail) {
  ModelJob job(elastic_rules(2, 1, 2, true), {});
  replace_one_in_own_group(job);
  job.fail(1, 3);
  EXPECT_EQ(job.verdict(), "");
  job.fail(2, 4);
  EXPECT_TRUE(test::mentions(job.verdict(), {"3: all ranks have failed. The first: rank 1 (a)"}));
}

TEST(Coordinator, AdmitsNoNewcomerToASecondProgram) {
  ModelJob job(elastic_rules(2, 2, 3, true), {{"a", 2}});
  for (const int number : {0, 1}) job.workers.at(number).is_busy = true;
  for (const int number : {0, 1}) job.report(number, {"finish", "1 1"});
  job.report(0, {"init"});
  job.coordinator.set_hosts({{"a", 3}});
  job.run(1s);
  EXPECT_EQ(job.numbers(), (Numbers{0, 1}));
  for (const int number : {0, 1}) job.report(number, {"finish", "1 2"});
  for (const int number : {0, 1}) job.fail(number, 0);
  EXPECT_TRUE(job.coordinator.is_done());
  EXPECT_EQ(job.verdict(), "");
}

TEST(Coordinator, GivesUpOnFailuresWithNoCommitBetweenThem) {
  for (const auto& [status, limit] : {std::pair{W_EXITCODE(7, 0), 3}, {SIGKILL, 10}}) {
    ModelJob job(elastic_rules(12, 1, 12), {{"a", 12}});
    job.commits = false;
    int failures = 0;
    for (; job.verdict().empty() && failures < 11; ++failures) {
      job.end(failures == 0 ? 11 : job.ranks.back(), status);
      job.newcomers_are_busy = true;
      job.run(40ms);
    }
    EXPECT_EQ(failures, limit);
    EXPECT_TRUE(test::mentions(
        job.verdict(), {concat(limit == 3 ? 7 : 137, ": giving up after ", limit,
                               " failures with no commit between them. The first: rank 11")}));
  }
}

TEST(FailureStreak, EndsALoopThatCommitsBeforeItsFailingStep) {
  FailureStreak streak;
  const Cause cause{"rank 0 exited with code 5", 5, false};
  for (int round = 0; round < 100; ++round) ASSERT_FALSE(streak.take_round(1 + round % 2, cause));
  int rounds = 1;
  while (!streak.take_round(1, cause) && rounds < 100) ++rounds;
  EXPECT_LE(rounds, 20);
}

// The pauses before a host's worker is replaced, if each is killed after it has trained for `life`.
Numbers pauses_in_ms(ModelJob& job, const std::string& host, int kills, Duration life) {
  Numbers pauses;
  for (int turn = 0; turn < kills; ++turn) {
    job.run(life);
    const int victim = job.ranks.back();
    EXPECT_EQ(job.workers.at(victim).slot.host, host);
    job.kill(victim);
    const Duration start = job.now;
    while (job.known.size() < 2 && job.now - start < 70s) job.run(10ms);
    pauses.push_back(static_cast<int>((job.now - start) / 1ms));
  }
  return pauses;
}

TEST(Coordinator, PausesLongerEachTimeAndNeverBansTheOnlyHost) {
  ModelJob job(elastic_rules(2, 1, 2), {{"a", 2}});
  EXPECT_EQ(pauses_in_ms(job, "a", 7, 1s), (Numbers{250, 500, 1000, 2000, 4000, 8000, 16000}));
  EXPECT_EQ(pauses_in_ms(job, "a", 2, 61s), (Numbers{250, 250}));
}

TEST(Coordinator, BansAHostThatKeepsFailing) {
  Rules rules = elastic_rules(2, 1, 2);
  ModelJob for_good(rules, {{"a", 1}, {"b", 1}});
  EXPECT_EQ(pauses_in_ms(for_good, "b", 5, 1s), (Numbers{250, 500, 1000, 2000, 70000}));
  EXPECT_TRUE(test::mentions(for_good.lines, {"b is banned from now on"}));

  rules.cooldown = {10s, 15s};
  ModelJob job(rules, {{"a", 1}, {"b", 1}});
  EXPECT_EQ(pauses_in_ms(job, "b", 5, 1s).back(), 10000);
  EXPECT_EQ(pauses_in_ms(job, "b", 5, 1s).back(), 15000);
}

TEST(Coordinator, EvictsAStoppedRankAndASilentOne) {
  for (const bool is_stopped : {true, false}) {
    ModelJob job(elastic_rules(3, 2, 3), {{"a", 3}});
    (is_stopped ? job.workers.at(1).is_stopped : job.workers.at(1).is_silent) = true;
    job.run(4900ms);
    EXPECT_EQ(job.round, 1);
    job.run(200ms);
    EXPECT_EQ(job.numbers(), (Numbers{0, 2}));
    EXPECT_TRUE(test::mentions(job.lines, {"for 5 s. Round 2 goes on with 2 ranks; 5.02 s lost."}));
  }
}

TEST(Coordinator, NamesAndThenEvictsAMemberThatNeverEnlists) {
  Rules rules = elastic_rules(3, 1, 3);
  rules.timeout = 100s;
  ModelJob job(rules, {{"a", 3}});
  job.workers.at(1).is_busy = true;
  job.kill(2);
  job.run(59s);
  EXPECT_EQ(job.lines, "");
  job.run(40s);
  EXPECT_TRUE(test::mentions(job.lines, {"has waited 60 s for rank 1 (a)"}));
  EXPECT_EQ(job.round, 1);
  job.run(1100ms);
  EXPECT_EQ(job.ranks, (Numbers{0, 3}));
}

TEST(Coordinator, KeepsNewWorkersFromAHostThatHasGotSigterm) {
  ModelJob job(elastic_rules(3, 1, 3), {{"a", 2}, {"b", 1}});
  job.coordinator.take_sigterm("a", job.now);
  job.run(59s);
  EXPECT_EQ(job.numbers(), Numbers{2});
  EXPECT_TRUE(
      test::mentions(job.lines, {"ranks 0-1 (a) left on SIGTERM. Round 2 goes on with 1 rank;"}));
  job.run(2s);
  EXPECT_EQ(job.sizes, (Numbers{3, 1, 3}));
}

TEST(Coordinator, DoesNotWaitForASlotThatCannotCome) {
  ModelJob job(elastic_rules(1, 1, 1), {{"a", 1}});
  job.report(0, {"leaving"});
  job.run(100ms);
  EXPECT_EQ(job.verdict(), "143: rank 0 (a) has got SIGTERM, and no other slot can take over.");
}

TEST(Coordinator, FailsTheJobIfARankFailsAfterItsTraining) {
  ModelJob job(elastic_rules(2, 1, 2), {{"a", 2}});
  for (const int number : {0, 1}) job.report(number, {"finish", "1 1"});
  job.fail(1, 0);
  job.fail(0, 9);
  EXPECT_EQ(job.verdict(), "9: rank 0 (a) exited with code 9.");
}

TEST(Coordinator, DoesNotLetOthersWaitForARankThatHasExited) {
  ModelJob job(elastic_rules(2, 1, 2), {{"a", 2}});
  job.report(1, {"finalized"});
  job.fail(1, 0);
  EXPECT_EQ(job.workers.at(0).assignment->failure, "");
  job.report(0, {"finish", "1 1"});
  EXPECT_TRUE(
      test::mentions(job.verdict(), {"1: rank 1 (a) exited with code 0 while other ranks"}));
}

TEST(Coordinator, KeepsItsRulesUnderRandomFaults) {
  int successes = 0, rounds = 0;
  for (unsigned seed = 0; seed < 200 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto draw = [&](std::size_t count) { return static_cast<int>(random() % count); };
    Rules rules = elastic_rules(3, 1 + draw(3), 3 + draw(5), true);
    rules.silence_timeout = 300ms;
    rules.timeout = 20s;
    rules.start_timeout = 200ms;
    rules.cooldown = {100ms, 300ms};
    const std::vector<Host> all{{"a", 3}, {"b", 2}, {"c", 2}};
    ModelJob job(rules, all);
    for (int turn = 0; turn < 2000 && job.verdict().empty(); ++turn) {
      // The workers move in any order, so that faults fall into every stage of a recovery.
      const Numbers numbers = job.numbers();
      const int number = numbers[draw(numbers.size())];
      const int fault = draw(600);
      if (fault == 0) job.kill(number);
      if (fault == 1) job.fail(number, 3);
      if (fault == 2) job.workers.at(number).is_stopped = true;
      if (fault == 3) job.workers.at(number).is_silent = true;
      if (fault == 4 && job.workers.at(number).round > 0) job.report(number, {"leaving"});
      if (fault == 5) job.coordinator.take_sigterm(all[draw(3)].name, job.now);
      if (fault == 6) job.coordinator.set_hosts({all[draw(2)], {"c", 1 + draw(3)}});
      if (fault == 7 && job.workers.at(number).state == ModelWorker::State::Training)
        job.enlist(number, "a connection has broken");
      if (fault > 7 && fault < 500) job.move(number);
      if (fault >= 500) job.run(10ms);
      ASSERT_LE(job.known.size(), 8);
    }
    job.coordinator.set_hosts(all);
    job.run(2s);
    if (job.verdict().empty()) {
      ++successes;
      EXPECT_EQ(job.sizes.back(), rules.max_np) << job.lines;
    }
    job.finishes = true;
    job.run(1s);
    EXPECT_TRUE(job.coordinator.is_done()) << job.lines;
    EXPECT_TRUE(job.known.empty());
    rounds += job.round;
  }
  EXPECT_GT(successes, 100);
  EXPECT_GT(rounds, 2000);
}

}  // namespace
}  // namespace halay::launcher
