#pragma once

// An elastic job with a real Coordinator, and workers that are only modelled.

#include <gtest/gtest.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "launcher/elastic/coordinator.h"
#include "support/text.h"

namespace halay::launcher::model {

using namespace std::chrono_literals;
using Numbers = std::vector<int>;
using Status = elastic::Assignment::Status;

inline Rules elastic_rules(int np, int min_np, int max_np, bool discovers = false) {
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
  StringList probe{};  // The last such order.
  StringList unreached{};
  bool is_busy = false;  // Its supervisor is heard, but it does nothing.
  bool is_stopped = false, is_silent = false;
  bool handles_sigterm = false;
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

  // Between each host of `some` and each of `others`, which have names of one letter.
  void cut(const std::string& some, const std::string& others) {
    for (const char one : some) {
      for (const char other : others) cuts[{std::min(one, other), std::max(one, other)}] = now;
    }
  }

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
    if (worker.state == State::New) coordinator.take(number, {"address", "1,somewhere"}, now);
    if (workers.contains(number)) answer_probe(number, worker);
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
      for (const int other : voters) {
        if (workers.contains(other) && cut_since(worker.slot.host, workers.at(other).slot.host))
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
  std::map<std::string, Duration> cuts;  // When each began, by its two hosts.
  bool commits = true, finishes = false;
  bool newcomers_are_busy = false;

 private:
  std::optional<Duration> cut_since(const std::string& one, const std::string& other) const {
    const auto found = cuts.find(std::min(one, other) + std::max(one, other));
    return found == cuts.end() ? std::nullopt : std::optional(found->second);
  }

  // As a PeerProbe does.
  void answer_probe(int number, ModelWorker& worker) {
    if (worker.probe.empty()) return;
    const StringList peers = unpack(worker.probe[2]);
    StringList list;
    for (std::size_t i = 0; i < peers.size(); i += 2) {
      const std::optional<Duration> since = cut_since(worker.slot.host, peers[i]);
      if (!since) continue;
      std::string state = "unconfirmed";
      if (now - *since >= rules_.silence_timeout / 2) state = "failing";
      if (now - *since >= rules_.silence_timeout) state = "lost";
      append(list, {peers[i], state});
    }
    const StringList answer{"unreached", worker.probe[1], pack(list)};
    if (std::exchange(worker.unreached, answer) != answer) coordinator.take(number, answer, now);
  }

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
      if (order[0] == "probe" && workers.contains(number)) workers.at(number).probe = order;
      if (order[0] == "stop" && workers.contains(number) && workers.at(number).handles_sigterm)
        continue;
      if (order[0] == "probe" || workers.erase(number) == 0) continue;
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
    for (const auto& [number, worker] : workers) {
      // One that was dropped for a cut may have made a commit that the others have missed.
      if (!cut_since(worker.slot.host, source.slot.host)) {
        EXPECT_LE(worker.commit, source.commit);
      }
    }
    EXPECT_TRUE(round == 1 || source.round > 0 || source.state == State::InInit);
  }

  Rules rules_;
};

}  // namespace halay::launcher::model
