#include "launcher/elastic/partitions.h"

#include <algorithm>
#include <cstdlib>
#include <functional>
#include <set>
#include <tuple>

#include "support/text.h"

namespace halay::launcher {
namespace {

// What one machine, or several, would bring to the next round.
struct Side {
  std::set<std::string> machines;
  int members = 0, workers = 0;  // Those that stay.
  elastic::Commit commit;
  int oldest = 0;

  void add(const Side& other) {
    oldest = machines.empty() ? other.oldest : std::min(oldest, other.oldest);
    machines.insert(other.machines.begin(), other.machines.end());
    members += other.members;
    workers += other.workers;
    commit = std::max(commit, other.commit);
  }

  auto worth() const { return std::tuple(members, workers, commit, -oldest); }
};

using Conflicts = std::map<std::string, std::set<std::string>>;

// A cut may fall inside a commit, which then only one side makes. As when that side is killed, the
// commit before it is as good.
bool holds_state(const Side& side, const elastic::Commit& newest) {
  const elastic::Commit least{newest.round, std::max<std::int64_t>(newest.index - 1, 1)};
  return side.commit >= std::min(least, newest);
}

// The largest set without a conflict is hard to find in general. This one grows greedily from each
// holder of the state, which is exact if the machines fall into separate groups.
Side choose_side(const Workers& workers, const Conflicts& conflicts) {
  std::map<std::string, Side> by_name;
  elastic::Commit newest;
  // Without rounds, the founders are the job, and may be training in a group of their own.
  const bool has_rounds = std::ranges::any_of(workers, &Worker::is_member);
  for (const Worker* worker : workers) {
    const bool trains = has_rounds ? worker->is_member : worker->is_founder;
    const int stays = worker->stays() ? 1 : 0;
    // A member that is still in init() can start the training, as the first rank 0 would have.
    const bool is_fresh = trains && !worker->has_returned_from_init;
    const elastic::Commit commit = std::max(worker->commit, {0, is_fresh ? 1 : 0});
    by_name[worker->slot.machine].add({.machines = {worker->slot.machine},
                                       .members = trains ? stays : 0,
                                       .workers = stays,
                                       .commit = commit,
                                       .oldest = worker->number});
    newest = std::max(newest, commit);
  }
  std::vector<Side> machines;
  machines.reserve(by_name.size());
  for (auto& [name, machine] : by_name) machines.push_back(std::move(machine));
  std::ranges::sort(machines, std::greater(), &Side::worth);

  Side best, tried;
  for (const Side& seed : machines) {
    if (!holds_state(seed, newest) || tried.machines.contains(*seed.machines.begin())) continue;
    Side side;
    std::set<std::string> barred;
    const auto take = [&](const Side& machine) {
      const std::string& name = *machine.machines.begin();
      if (!barred.insert(name).second) return;
      side.add(machine);
      if (const auto others = conflicts.find(name); others != conflicts.end())
        barred.insert(others->second.begin(), others->second.end());
    };
    take(seed);
    std::ranges::for_each(machines, take);
    tried.add(side);
    if (best.machines.empty() || side.worth() > best.worth()) best = side;
  }
  return best;
}

std::set<std::string> machines_of(const Workers& workers) {
  std::set<std::string> machines;
  for (const Worker* worker : workers) machines.insert(worker->slot.machine);
  return machines;
}

}  // namespace

void Partitions::take_report(const Worker& worker, const StringList& report) {
  const auto entry = machines_.find(worker.slot.machine);
  if (entry == machines_.end() || entry->second.prober != worker.number) return;
  Machine& machine = entry->second;
  machine.answered = whole_number(report[1]).value_or(0);
  machine.unreached.clear();
  const StringList list = unpack(report[2]);
  for (std::size_t i = 0; i + 1 < list.size(); i += 2) {
    const auto other = machines_.find(list[i]);
    if (other == machines_.end() || other->second.listed_in > machine.answered) continue;
    Reach reach = Reach::Unconfirmed;
    if (list[i + 1] == "failing") reach = Reach::Failing;
    if (list[i + 1] == "lost") reach = Reach::Lost;
    machine.unreached.emplace(list[i], reach);
  }
}

void Partitions::advance() {
  std::set<std::string> vacant;
  for (const auto& [name, machine] : machines_) {
    const Worker* prober = workers_.find(machine.prober);
    if (prober != nullptr && prober->is_in()) continue;
    vacant.insert(name);
    if (prober != nullptr && !prober->has_ended)
      actions_.orders.push_back({prober->number, {"probe", "", ""}});
  }
  bool has_changed = !vacant.empty();
  for (const Worker* worker : workers_.select(&Worker::is_in)) {
    if (worker->address.empty()) continue;
    const std::string& name = worker->slot.machine;
    has_changed |= machines_.try_emplace(name, Machine{worker->number, serial_ + 1}).second;
    if (vacant.erase(name) > 0) machines_.at(name).prober = worker->number;
  }
  for (const std::string& name : vacant) {
    machines_.erase(name);
    for (auto& [other, machine] : machines_) machine.unreached.erase(name);
  }
  if (has_changed) send_orders();
}

void Partitions::send_orders() {
  ++serial_;
  for (const auto& [own, machine] : machines_) {
    StringList list;
    for (const auto& [name, other] : machines_) {
      if (name != own) append(list, {name, workers_.find(other.prober)->address});
    }
    actions_.orders.push_back({machine.prober, {"probe", std::to_string(serial_), pack(list)}});
  }
}

void Partitions::check_again() {
  advance();
  send_orders();
  checked_in_ = serial_;
}

bool Partitions::are_members_confirmed() {
  const std::set<std::string> own = machines_of(workers_.select(&Worker::is_survivor));
  return own.size() < 2 ||
         std::ranges::all_of(
             machines_,
             [&](const auto& entry) {
               const auto& [name, machine] = entry;
               const auto is_own = [&](const auto& other) { return own.contains(other.first); };
               return !own.contains(name) || (machine.answered >= checked_in_ &&
                                              std::ranges::none_of(machine.unreached, is_own));
             });
}

// Without a probe, nothing speaks against it.
bool Partitions::reaches(const std::string& from, const std::string& to) const {
  const auto source = machines_.find(from), target = machines_.find(to);
  if (source == machines_.end() || target == machines_.end()) return true;
  return source->second.answered >= target->second.listed_in &&
         !source->second.unreached.contains(to);
}

Workers Partitions::admit(Workers workers) const {
  std::set<std::string> admitted;
  for (const Worker* worker : workers) {
    if (worker->is_member) admitted.insert(worker->slot.machine);
  }
  for (const Worker* worker : workers) {
    const std::string& name = worker->slot.machine;
    const auto is_linked = [&](const std::string& other) {
      return reaches(name, other) && reaches(other, name);
    };
    if (!admitted.contains(name) && std::ranges::all_of(admitted, is_linked)) admitted.insert(name);
  }
  std::erase_if(workers,
                [&](const Worker* worker) { return !admitted.contains(worker->slot.machine); });
  return workers;
}

// A machine that halayrun does not hear either is about to be given up as silent.
Partitions::Cuts Partitions::find_cuts(Reach least, Duration now) {
  const auto is_heard = [&](const std::string& name) {
    return now - workers_.find(machines_.at(name).prober)->last_heard < rules_.silence_timeout / 2;
  };
  Cuts cuts;
  for (const auto& [name, machine] : machines_) {
    for (const auto& [other, reach] : machine.unreached) {
      if (reach >= least && is_heard(name) && is_heard(other)) cuts.emplace_back(name, other);
    }
  }
  return cuts;
}

const std::string& Partitions::host_of(const std::string& machine) {
  return workers_.find(machines_.at(machine).prober)->slot.host;
}

std::optional<std::string> Partitions::find_cut_among_members(Duration now) {
  const Cuts cuts = find_cuts(Reach::Lost, now);
  if (cuts.empty()) return std::nullopt;
  const std::set<std::string> own = machines_of(workers_.select(&Worker::is_survivor));
  for (const auto& [from, to] : cuts) {
    if (!own.contains(from) || !own.contains(to)) continue;
    return concat(host_of(std::min(from, to)), " and ", host_of(std::max(from, to)),
                  " could not reach each other for ", in_seconds(rules_.silence_timeout));
  }
  return std::nullopt;
}

Partitions::Losses Partitions::choose_losers(Duration now) {
  const Cuts lost = find_cuts(Reach::Lost, now);
  if (lost.empty()) return {};
  // The probes of one cut reach the limit at different times, so the choice also heeds those that
  // are about to. But only a cut that has lasted for the whole time costs a host.
  Conflicts conflicts;
  for (const auto& [from, to] : find_cuts(Reach::Failing, now)) {
    conflicts[from].insert(to);
    conflicts[to].insert(from);
  }
  const Workers workers = workers_.select(&Worker::is_in);
  const Side kept = choose_side(workers, conflicts);
  std::map<std::string, std::string> missed;  // For each machine that goes, one that stays.
  for (const auto& [from, to] : lost) {
    if (kept.machines.contains(to)) missed.emplace(from, to);
    if (kept.machines.contains(from)) missed.emplace(to, from);
  }
  const bool is_round_running = std::ranges::any_of(workers, &Worker::is_in_round);
  Losses losers;
  for (Worker* worker : workers) {
    const auto other = missed.find(worker->slot.machine);
    if (other == missed.end() || (worker->is_member && is_round_running)) continue;
    const Duration limit = rules_.silence_timeout;
    const std::string what =
        concat("was cut off from ", host_of(other->second), " for ", in_seconds(limit));
    losers.emplace_back(worker, Loss{Loss::Kind::Cut, EXIT_FAILURE, what, now - limit});
  }
  return losers;
}

}  // namespace halay::launcher
