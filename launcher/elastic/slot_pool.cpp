#include "launcher/elastic/slot_pool.h"

#include <set>
#include <utility>

#include "launcher/hosts/ssh.h"
#include "support/text.h"

namespace halay::launcher {
namespace {

using namespace std::chrono_literals;

constexpr Duration kFirstPause = 250ms, kLongestPause = 60s;

// A host that is still booting must not use up its chances within seconds.
constexpr Duration kFirstPauseOfHost = 5s;

// A worker that has trained this long clears the record of its slot.
constexpr Duration kHealthyTime = 60s;

constexpr Duration kTimeToGoDown = 60s;

constexpr int kFailuresForBan = 5;

Duration doubled(Duration time, int times, Duration most) {
  for (; times > 0 && time < most; --times) time *= 2;
  return std::min(time, most);
}

}  // namespace

void SlotPool::set_hosts(const std::vector<Host>& hosts) {
  hosts_.clear();
  for (auto& [name, machine] : machines_) machine.slots = 0;
  for (const Host& host : hosts) {
    hosts_.push_back({host, lower_case(name_for_mpirun(host.name))});
    int& slots = machines_[hosts_.back().machine].slots;
    slots = std::min(slots + host.slots, rules_.max_np);
  }
  std::erase_if(machines_, [](const auto& entry) {
    return entry.second.slots == 0 && entry.second.bans == 0;
  });
}

void SlotPool::mark_unlisted(Workers workers) const {
  std::map<std::string, int> room;
  for (const Entry& host : hosts_) room[host.name] += host.slots;
  std::ranges::stable_sort(workers, {}, [](const Worker* worker) { return worker->slot.index; });
  for (Worker* worker : workers) worker->is_unlisted = room[worker->slot.host]-- <= 0;
}

std::vector<Slot> SlotPool::find_free(const Workers& running, int most, Duration now) const {
  std::map<std::string, int> on_host;
  std::set<std::pair<std::string, int>> taken;
  for (const Worker* worker : running) {
    ++on_host[worker->slot.host];
    taken.emplace(worker->slot.machine, worker->slot.index);
  }
  std::vector<Slot> free;
  for (const Entry& host : hosts_) {
    const Machine& machine = machines_.at(host.machine);
    if (!machine.is_open(now)) continue;
    int room = host.slots - on_host[host.name];
    for (int index = 0; index < machine.slots && room > 0 && std::ssize(free) < most; ++index) {
      const auto pause = machine.pauses.find(index);
      if (pause != machine.pauses.end() && now < pause->second.until) continue;
      if (!taken.emplace(host.machine, index).second) continue;
      free.push_back({host.name, host.machine, index, machine.slots});
      --room;
    }
  }
  return free;
}

int SlotPool::count_slots() const {
  int slots = 0;
  for (const auto& [name, machine] : machines_) {
    if (machine.banned_until != Duration::max()) slots += machine.slots;
  }
  return slots;
}

SlotPool::Penalty SlotPool::take_failure(const Worker& worker, Loss::Kind kind, Duration now) {
  const auto entry = machines_.find(worker.slot.machine);
  if (entry == machines_.end()) return {};
  Machine& machine = entry->second;
  Pause& pause = machine.pauses[worker.slot.index];
  if (worker.trains_since && now - *worker.trains_since >= kHealthyTime) pause.failures = 0;
  // No pause is longer than a ban.
  const Duration longest =
      rules_.cooldown ? std::min(rules_.cooldown->most, kLongestPause) : kLongestPause;
  const bool is_of_host = kind == Loss::Kind::Unreachable || kind == Loss::Kind::Cut;
  const Duration first = is_of_host ? kFirstPauseOfHost : kFirstPause;
  Penalty penalty{.ban = "", .pause = doubled(first, pause.failures++, longest)};
  pause.until = now + penalty.pause;
  penalty.keeps_failing = pause.failures >= kFailuresForBan;
  const bool has_others = std::ranges::any_of(machines_, [&](const auto& other) {
    return &other.second != &machine && other.second.slots > 0 && now >= other.second.banned_until;
  });
  if (penalty.keeps_failing && has_others && now >= machine.banned_until)
    penalty.ban = ban(worker.slot, now);
  return penalty;
}

std::string SlotPool::ban(const Slot& slot, Duration now) {
  Machine& machine = machines_.at(slot.machine);
  const int failures = machine.pauses[slot.index].failures;
  std::string length = "from now on";
  machine.banned_until = Duration::max();
  if (rules_.cooldown) {
    const Duration time = doubled(rules_.cooldown->least, machine.bans, rules_.cooldown->most);
    machine.banned_until = now + time;
    length = "for " + in_seconds(time);
  }
  ++machine.bans;
  machine.pauses.clear();
  return concat(slot.host, " is banned ", length, ", since ", failures,
                " workers in a row have failed in its slot ", slot.index, '.');
}

void SlotPool::take_sigterm(const std::string& machine, Duration now) {
  if (const auto entry = machines_.find(machine); entry != machines_.end())
    entry->second.leaves_until = now + (rules_.cooldown ? rules_.cooldown->least : kTimeToGoDown);
}

std::string SlotPool::explain_closed_hosts(Duration now) const {
  constexpr int kNamed = 8;
  std::string text;
  int named = 0;
  for (const Entry& host : hosts_) {
    const Machine& machine = machines_.at(host.machine);
    if (machine.is_open(now) || ++named > kNamed) continue;
    if (now < machine.banned_until) {
      text += concat(' ', host.name, " is banned.");
    } else {
      text += concat(
          ' ', host.name, " has got SIGTERM, and gets no workers for ",
          in_seconds(std::chrono::ceil<std::chrono::seconds>(machine.leaves_until - now)), '.');
    }
  }
  return text;
}

}  // namespace halay::launcher
