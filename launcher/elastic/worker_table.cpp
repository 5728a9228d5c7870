#include "launcher/elastic/worker_table.h"

#include <sys/wait.h>

#include <csignal>
#include <cstdlib>
#include <utility>

#include "launcher/base/process.h"
#include "support/text.h"

namespace halay::launcher {
namespace {

Loss loss_of_ending(const Worker& worker, int status, Duration now) {
  Loss loss{Loss::Kind::Error, exit_code(status), describe_ending(status), now};
  if (status == 0 && (!worker.has_joined || worker.finishes > 0)) {
    loss.kind = Loss::Kind::Exit;
  } else if (status == 0) {
    loss.code = EXIT_FAILURE;
    loss.what += ", but without shutting down";
  } else if (loss.code == 128 + SIGTERM) {
    loss.kind = Loss::Kind::Sigterm;
  } else if (loss.code == 128 + SIGKILL) {  // Also as a script passes it on.
    loss.kind = Loss::Kind::Kill;
  }
  return loss;
}

}  // namespace

Worker& WorkerTable::add(const Slot& slot, Duration now) {
  const int number = next_number_++;
  return workers_[number] = {.number = number, .slot = slot, .started_at = now};
}

Worker* WorkerTable::find(int number) {
  const auto entry = workers_.find(number);
  return entry == workers_.end() ? nullptr : &entry->second;
}

std::optional<Loss> WorkerTable::take(Worker& worker, const StringList& report, Duration now) {
  const std::string& kind = report[0];
  worker.is_connected = true;
  (kind == "knock" ? worker.last_knock : worker.last_heard) = now;
  if (kind == "alive") worker.is_stopped = report[1] == "1";
  if (kind == "hello" || (kind == "alive" && !worker.is_stopped)) worker.last_running = now;
  if (kind == "init" || kind == "ready" || kind == "enlist") worker.has_joined = true;
  if (kind == "unready" || kind == "finalized") worker.has_joined = false;
  if (kind == "address") worker.address = report[1];
  if (kind == "note") actions_.lines.push_back(worker.name() + ": " + report[1]);
  if (kind == "started" && rules_.verbose)
    actions_.lines.push_back(worker.name() + ": " + report[2]);

  if (kind == "vanished") {
    actions_.orders.push_back({worker.number, {"stop", std::to_string(SIGTERM)}});
    return Loss{Loss::Kind::Kill, EXIT_FAILURE,
                "lost the process that called init(), while its script went on", now};
  }
  if (kind == "problem") {
    worker.has_ended = true;
    return Loss{Loss::Kind::Error, whole_number(report[1]).value_or(1),
                "could not start: " + report[2], now};
  }
  if (kind == "ended") {
    worker.has_ended = true;
    return loss_of_ending(worker, whole_number(report[1]).value_or(0), now);
  }
  if (kind != "done" && kind != "gone") return std::nullopt;
  worker.is_gone = true;
  if (std::exchange(worker.has_ended, true)) return std::nullopt;
  return Loss{Loss::Kind::Kill, 128 + SIGKILL, "was killed together with the supervisor", now};
}

std::optional<Loss> WorkerTable::check(Worker& worker, Duration now) {
  if (worker.is_gone) return std::nullopt;
  if (!worker.is_connected) {
    // One stage is the check of its host, and the other the supervisor's connection.
    const Duration limit = 2 * rules_.start_timeout;
    if (now - worker.started_at < limit) return std::nullopt;
    cut_off(worker);
    return Loss{Loss::Kind::Unreachable, EXIT_FAILURE,
                concat("did not start within ", in_seconds(limit),
                       ". If the host is only slow, raise --start-timeout"),
                now};
  }
  const Duration limit = rules_.silence_timeout;
  // Knocks excuse a connection only for as long as TCP can pause after a cut.
  const Duration knock = std::min(worker.last_knock, worker.last_heard + 2 * limit);
  if (now - std::max(worker.last_heard, knock) >= limit) {
    cut_off(worker);
    return Loss{Loss::Kind::Kill, EXIT_FAILURE, "was silent for " + in_seconds(limit),
                worker.last_heard};
  }
  if (!worker.is_stopped || now - worker.last_running < limit) return std::nullopt;
  worker.kill_at = now;
  worker.is_stopped = false;
  return Loss{Loss::Kind::Kill, 128 + SIGKILL, "was stopped for " + in_seconds(limit),
              worker.last_running};
}

// The order is for a supervisor that hears again, later.
void WorkerTable::cut_off(Worker& worker) {
  actions_.orders.push_back({worker.number, {"kill"}});
  actions_.cut_off.push_back(worker.number);
  worker.has_ended = true;
  worker.is_gone = true;
}

void WorkerTable::retire(Worker& worker, Duration patience, Duration now) {
  worker.stage = Worker::Stage::Out;
  if (!worker.is_connected && !worker.is_gone) cut_off(worker);
  // What a successful program has left behind may go on, as in a fixed job.
  if (patience != Duration::max())
    worker.kill_at = std::min(worker.kill_at.value_or(Duration::max()), now + patience);
}

void WorkerTable::sweep(Duration now) {
  std::erase_if(workers_, [&](auto& entry) {
    const Worker& worker = entry.second;
    if (worker.is_gone) actions_.forgotten.push_back(worker.number);
    return worker.is_gone;
  });
  for (auto& [number, worker] : workers_) {
    if (!worker.kill_at || now < *worker.kill_at) continue;
    worker.kill_at.reset();
    actions_.orders.push_back({number, {"kill"}});
  }
}

RankStates WorkerTable::as_ranks() const {
  RankStates ranks, others;
  for (const auto& [number, worker] : workers_) {
    RankState state{worker.slot.host};
    state.is_connected = worker.is_connected;
    state.has_ended = worker.has_ended;
    if (worker.is_stopped) state.stopped_since = worker.last_running;
    if (!worker.is_member) {
      others.push_back(state);
      continue;
    }
    const auto rank = static_cast<std::size_t>(worker.assignment.rank);
    ranks.resize(std::max(ranks.size(), rank + 1));
    ranks[rank] = state;
  }
  ranks.insert(ranks.end(), others.begin(), others.end());
  return ranks;
}

}  // namespace halay::launcher
