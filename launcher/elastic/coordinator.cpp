#include "launcher/elastic/coordinator.h"

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <sstream>
#include <string_view>

#include "support/text.h"

namespace halay::launcher {
namespace {

using namespace std::chrono_literals;
using Status = elastic::Assignment::Status;

// For a worker that has never trained, and so has nothing to save.
constexpr Duration kTimeForNewcomer = 2s;

// When the user ends the job, a worker that waits for a round must get the signal before the error.
// Otherwise the signal would interrupt the code that handles the error, such as a save.
constexpr Duration kTimeForSignal = 2s;

std::string without_full_stop(std::string text) {
  if (text.ends_with('.')) text.pop_back();
  return text;
}

}  // namespace

// Events.

void Coordinator::set_hosts(const std::vector<Host>& hosts) {
  slots_.set_hosts(hosts);
  slots_.mark_unlisted(workers_.select(&Worker::is_in));
}

void Coordinator::take(int number, StringList report, Duration now) {
  now_ = now;
  Worker* worker = workers_.find(number);
  if (worker == nullptr || worker->is_gone) return;
  report.resize(3);
  if (const std::optional<Loss> loss = workers_.take(*worker, report, now)) {
    take_loss(*worker, *loss);
  } else if (worker->is_in()) {
    take_notice(*worker, report);
  }
}

void Coordinator::take_unstarted(int number, Loss loss, Duration now) {
  now_ = now;
  Worker* worker = workers_.find(number);
  if (worker == nullptr || worker->is_connected) return;
  worker->has_ended = true;
  worker->is_gone = true;
  loss.since = now;
  take_loss(*worker, loss);
}

void Coordinator::take_sigterm(const std::string& host, Duration now) {
  now_ = now;
  for (Worker* worker : workers_.select(&Worker::is_in)) {
    if (worker->slot.host == host) take_sigterm(*worker);
  }
}

void Coordinator::stop(const std::string& reason, Duration now) {
  now_ = now;
  end(reason);
}

void Coordinator::take_notice(Worker& worker, const StringList& notice) {
  const std::string& kind = notice[0];
  if (kind == "init") take_init(worker);
  if (kind == "enlist") take_enlistment(worker, notice[1]);
  if (kind == "ready") worker.has_returned_from_init = true;
  if (kind == "leaving") take_sigterm(worker);
  if (kind == "grouped") take_grouping(worker);
  if (kind == "unreached") partitions_.take_report(worker, notice);
  if (kind != "resumed" && kind != "finish") return;
  std::istringstream fields(notice[1]);
  int round = 0;
  if (!(fields >> round) || round != round_.number || !worker.is_in_round()) return;
  if (kind == "resumed") {
    take_resumption(worker);
  } else {
    fields >> worker.finishes;
  }
}

void Coordinator::take_init(Worker& worker) {
  if (worker.trains_since) take_second_program(worker);
  if (worker.stage != Stage::Starting) return;
  if (round_.number == 0) {
    enter(worker, Stage::Enlisted);
    if (!round_.first_enlisted_at) round_.first_enlisted_at = now_;
    return;
  }
  enter(worker, Stage::Standby);
  const Workers order = likely_order();
  const auto place = std::ranges::find(order, &worker);
  if (place != order.end()) worker.assignment = places_of(order)[place - order.begin()];
}

// A program that has formed a group of its own has overcome the failure before that.
void Coordinator::take_grouping(Worker& worker) {
  if (!founders_.take_grouping(worker)) return;
  round_.cause.reset();
  deadlines_.end_shortage();
}

// A script around the program has started another process, which calls init() in the same place.
void Coordinator::take_second_program(Worker& worker) {
  if (worker.finishes > 0 && worker.is_in_round()) {
    // A newcomer would run the first program, and get the state of the second.
    if (phase_ == Phase::Running) {
      say(worker.name() +
          " has started another program. From now on no worker joins, and a failure ends the job.");
    }
    take_good_end(worker, "started another program");
    return;
  }
  worker.commit = {};
  worker.restart_round = round_.number;
  lose_member(worker, {Loss::Kind::Error, EXIT_FAILURE, "started its program again", now_});
}

void Coordinator::take_enlistment(Worker& worker, const std::string& text) {
  std::istringstream fields(text);
  int round = -1;
  elastic::Commit commit;
  std::string reason;
  if (!(fields >> round >> commit.round >> commit.index)) return;
  std::getline(fields >> std::ws, reason);
  if (worker.stage == Stage::Standby && round == 0) enter(worker, Stage::Enlisted);
  if (!worker.is_in_round() || round != round_.number) return;
  enter(worker, Stage::Enlisted);
  if (commit.round > worker.restart_round) worker.commit = std::max(worker.commit, commit);
  if (!round_.first_enlisted_at) round_.first_enlisted_at = now_;
  log_.note_halt(now_);
  if (reason.empty() || !round_.failure.empty()) return;
  round_.complaint = {concat(worker.name(), " reported: ", without_full_stop(reason)), EXIT_FAILURE,
                      /*is_from_outside=*/false};
  fail_round(round_.complaint->text, now_);
}

void Coordinator::take_resumption(Worker& worker) {
  worker.has_resumed = true;
  if (!worker.trains_since) worker.trains_since = now_;
  deadlines_.note_training(worker, now_);
  const int resumed =
      workers_.count([](const Worker& each) { return each.is_in_round() && each.has_resumed; });
  if (resumed < round_.size || !round_.failure.empty()) return;
  if (const auto line = log_.take_resumption(round_.number, round_.size, now_)) say(*line);
}

void Coordinator::take_sigterm(Worker& worker) {
  if (std::exchange(worker.got_sigterm, true)) return;
  slots_.take_sigterm(worker.slot.machine, now_);
}

void Coordinator::take_loss(Worker& worker, const Loss& loss) {
  if (!worker.is_in()) {
    if (loss.kind == Loss::Kind::Exit) worker.kill_at.reset();
    return;
  }
  const bool has_finished = worker.finishes > 0 && worker.finishes == round_.finished;
  // A newcomer that ends before its first sync has skipped all its calls of run().
  const bool is_needed = worker.is_member
                             ? round_.number == 1 || worker.trains_since || worker.is_founder
                             : founders_.is_part_of_job(worker);
  if (loss.kind == Loss::Kind::Exit && is_needed && (has_finished || !worker.got_sigterm)) {
    workers_.retire(worker, Duration::max(), now_);
    take_good_end(worker, "exited with code 0");
    return;
  }
  workers_.retire(worker, rules_.grace_period, now_);
  if (loss.kind == Loss::Kind::Sigterm) take_sigterm(worker);
  if (phase_ == Phase::Over) {
    if (worker.is_member) fail_round(worker.name() + ' ' + without_full_stop(loss.what), now_);
    if (!verdict_ && loss.kind == Loss::Kind::Error && loss.code != 128 + SIGINT &&
        loss.code != 128 + SIGHUP)
      say(concat(worker.name(), ' ', without_full_stop(loss.what), '.'));
    return;
  }
  SlotPool::Penalty penalty;
  if (!worker.is_leaving()) penalty = slots_.take_failure(worker, loss.kind, now_);
  if (worker.is_member) {
    lose_member(worker, loss);
  } else {
    lose_newcomer(worker, loss, penalty);
  }
  if (!penalty.ban.empty()) say(penalty.ban);
}

// The others may still be in their last op, so this does not fail the round.
void Coordinator::take_good_end(const Worker& worker, const std::string& what) {
  if (round_.first_to_end.empty()) {
    round_.first_to_end = worker.name();
    round_.first_ending = what;
  }
  phase_ = std::max(phase_, Phase::Finishing);
}

void Coordinator::lose_member(const Worker& worker, const Loss& loss) {
  const std::string what = without_full_stop(loss.what);
  log_.note(worker, what);
  const Cause cause{worker.name() + ' ' + what, std::max(loss.code, 1),
                    loss.kind != Loss::Kind::Error};
  if (!round_.cause) round_.cause = cause;
  fail_round(cause.text, loss.since);
}

void Coordinator::lose_newcomer(const Worker& worker, const Loss& loss,
                                const SlotPool::Penalty& penalty) {
  const Cause cause{worker.name() + ' ' + without_full_stop(loss.what), std::max(loss.code, 1),
                    loss.kind != Loss::Kind::Error};
  bool is_hopeless = !cause.is_from_outside && penalty.keeps_failing && penalty.ban.empty() &&
                     deadlines_.has_shortage() && rules_.has_fixed_hosts();
  if (round_.number == 0 && loss.kind == Loss::Kind::Unreachable) {
    // A wrong name in a fixed list is a mistake, and no passing fault.
    is_hopeless =
        rules_.has_fixed_hosts() && slots_.count_slots() - worker.slot.sharers < rules_.np;
  } else if (round_.number == 0 && !round_.cause) {
    round_.cause = cause;
  }
  if (const std::optional<Failure> failure = founders_.take_loss(worker, loss)) {
    give_up(*failure);
  } else if (is_hopeless) {
    give_up({cause.code, cause.text + '.'});
  } else if (penalty.pause > 0s && penalty.ban.empty()) {
    say(concat(cause.text, ". Its slot pauses for ", in_seconds(penalty.pause), '.'));
  } else {
    say(cause.text + '.');
  }
}

void Coordinator::fail_round(const std::string& text, Duration since) {
  log_.note_halt(since);
  if (round_.failure.empty()) round_.failure = text + '.';
}

// Decisions.

void Coordinator::advance(Duration now) {
  now_ = now;
  for (Worker* worker : workers_.select([](const Worker&) { return true; })) {
    if (const std::optional<Loss> loss = workers_.check(*worker, now)) take_loss(*worker, *loss);
  }
  if (phase_ == Phase::Running) {
    for (const auto& [worker, loss] : deadlines_.find_late(round_, now)) {
      worker->kill_at = now;
      take_loss(*worker, loss);
    }
    follow_cuts();
    close_round();
  }
  follow_finish();
  dismiss_leavers();
  start_workers();
  if (phase_ == Phase::Running) try_next_round();
  publish();
  workers_.sweep(now);
}

void Coordinator::start_workers() {
  if (phase_ > Phase::Running) return;
  const int wanted = rules_.max_np - workers_.count(&Worker::stays);
  if (wanted <= 0) return;
  const std::vector<Slot> free = slots_.find_free(
      workers_.select([](const Worker& worker) { return !worker.has_ended; }), wanted, now_);
  const bool are_founders = phase_ == Phase::AwaitingSlots;
  if (are_founders && std::ssize(free) < rules_.np) {
    wait_for_ranks(static_cast<int>(free.size()), rules_.np);
    return;
  }
  if (free.empty()) return;
  if (are_founders) {
    phase_ = Phase::Running;
    deadlines_.end_shortage();
  }
  for (const Slot& slot : free) {
    Worker& worker = workers_.add(slot, now_);
    if (are_founders) founders_.add(worker);
  }
  const Workers order = likely_order();
  const std::vector<elastic::Assignment> places = places_of(order);
  for (std::size_t rank = order.size() - free.size(); rank < order.size(); ++rank) {
    Worker& worker = *order[rank];
    worker.assignment = places[rank];
    actions_.starts.push_back({worker.number, worker.slot, worker.assignment});
    if (rules_.verbose && !are_founders) say(concat("starting ", worker.name(), '.'));
  }
}

void Coordinator::follow_cuts() {
  partitions_.advance();
  if (const std::optional<std::string> cut = partitions_.find_cut_among_members(now_)) {
    if (round_.failure.empty()) round_.complaint = {*cut, EXIT_FAILURE, /*is_from_outside=*/true};
    round_.suspects_network = true;
    fail_round(*cut, now_ - rules_.silence_timeout);
  }
  for (const auto& [worker, loss] : partitions_.choose_losers(now_)) {
    take_loss(*worker, loss);
    dismiss(*worker);
  }
}

void Coordinator::follow_finish() {
  const Workers training = workers_.select(&Worker::is_in_round);
  round_.count_finishes(training);
  if (phase_ != Phase::Finishing) return;
  if (const auto failure = round_.judge_end(training, !members().empty())) give_up(*failure);
}

void Coordinator::close_round() {
  if (phase_ != Phase::Running || round_.number == 0 || workers_.count(&Worker::is_in_round) > 0)
    return;
  elastic::Commit newest;
  const Workers survivors = members();
  for (const Worker* worker : survivors) newest = std::max(newest, worker->commit);
  const std::optional<Cause>& cause = round_.cause ? round_.cause : round_.complaint;
  if (!std::exchange(round_.is_closed, true)) {
    if (!round_.cause && round_.complaint) {
      log_.note(round_.complaint->text);
      round_.suspects_network = true;
    }
    if (round_.suspects_network) partitions_.check_again();
    const std::int64_t commits = newest.round == round_.number ? newest.index - 1 : 0;
    const std::optional<Failure> failure = streak_.take_round(commits, cause);
    // Only survivors tell of their commits, which would have ended the streak.
    if (failure && !survivors.empty()) {
      give_up(*failure);
      return;
    }
    if (rules_.reset_limit && round_.number > *rules_.reset_limit && !survivors.empty()) {
      give_up({cause ? cause->code : EXIT_FAILURE,
               concat("the job would need more than ", counted(*rules_.reset_limit, "reset"),
                      " (--reset-limit)", cause ? ", since " + cause->text : "", '.')});
      return;
    }
  }
  if (newest != elastic::Commit{}) return;
  // While one is still in init(), nothing has been trained, and it can start as rank 0.
  const auto fresh = std::ranges::find(survivors, false, &Worker::has_returned_from_init);
  if (fresh != survivors.end()) {
    (*fresh)->commit = {0, 1};
    return;
  }
  // Without survivors, the commits of this round are unknown, and so is an earlier failure's part.
  const std::optional<Cause>& first =
      survivors.empty() || !streak_.first() ? cause : streak_.first();
  give_up({first ? first->code : EXIT_FAILURE,
           concat(survivors.empty() ? "no rank is left" : "no rank that holds the state is left",
                  first ? ". The first failure: " + first->text : "", '.')});
}

void Coordinator::dismiss_leavers() {
  if (phase_ == Phase::Over) return;
  for (Worker* worker : workers_.select(&Worker::is_in)) {
    const bool is_spare = phase_ == Phase::Finishing && !founders_.is_part_of_job(*worker);
    if (worker->is_member || !(worker->is_leaving() || is_spare)) continue;
    founders_.take_dismissal(*worker);
    dismiss(*worker);
  }
  if (!round_.is_closed || phase_ != Phase::Running) return;
  const Workers survivors = members();
  // The only holder of the newest state stays for one more round.
  const Worker* source = std::ranges::max(survivors, {}, [](const Worker* worker) {
    return std::pair(worker->commit, !worker->is_leaving());
  });
  for (Worker* worker : survivors) {
    if (!worker->is_leaving() || worker == source) continue;
    const char* what = worker->got_sigterm ? "left on SIGTERM" : "left, being no longer listed";
    log_.note(*worker, what);
    departures_.note(*worker, what);
    dismiss(*worker);
  }
}

void Coordinator::try_next_round() {
  const bool is_start = round_.number == 0;
  if (is_start ? workers_.count(&Worker::is_starting_founder) > 0 : !round_.is_closed) return;
  // Where a cut fails each connection at once, the rounds would use up their chances in no time.
  if (round_.suspects_network && !partitions_.are_members_confirmed()) return;
  Workers enlisted = workers_.select(&Worker::is_enlisted);
  if (!is_start) enlisted = partitions_.admit(enlisted);
  const auto present = static_cast<int>(enlisted.size());
  const bool has_leaver = std::ranges::any_of(enlisted, &Worker::is_leaving);
  int needed = std::max(rules_.min_np, has_leaver ? 2 : 1);
  if (is_start) needed = std::max(needed, rules_.np - founders_.count_dropouts());
  if (has_leaver && rules_.has_fixed_hosts() && slots_.has_one_slot()) {
    give_up({128 + SIGTERM,
             enlisted.front()->name() + " has got SIGTERM, and no other slot can take over."});
  } else if (present < needed) {
    wait_for_ranks(present, needed);
  } else if (is_start || std::ssize(members()) >= needed || are_newcomers_ready()) {
    form_round(choose_members(enlisted, rules_.max_np));
  }
}

void Coordinator::wait_for_ranks(int present, int needed) {
  const std::optional<std::string> text =
      deadlines_.wait_for({present, needed, phase_ == Phase::AwaitingSlots}, round_, now_);
  if (!text) return;
  const std::optional<Cause>& cause = round_.number == 0 ? round_.cause : streak_.first();
  give_up({EXIT_FAILURE, *text + (cause ? concat(" The first failure: ", cause->text, '.') : "")});
}

void Coordinator::form_round(const Workers& members) {
  for (Worker* worker : workers_.select(&Worker::is_member)) {
    if (!worker->is_in()) worker->is_member = false;
  }
  if (round_.number > 0 && round_.cause) actions_.cause = round_.cause->text + '.';
  round_ = {.number = round_.number + 1, .size = static_cast<int>(members.size())};
  const std::vector<elastic::Assignment> places = places_of(members);
  for (int rank = 0; rank < round_.size; ++rank) {
    Worker& worker = *members[rank];
    worker.assignment = places[rank];
    worker.assignment.status = Status::Member;
    worker.assignment.round = round_.number;
    if (!std::exchange(worker.is_member, true) && round_.number > 1) log_.note(worker, "joined");
    worker.finishes = 0;
    worker.has_resumed = false;
    enter(worker, Stage::InRound);
  }
  actions_.departures = departures_.take_list();
  deadlines_.end_shortage();
  if (rules_.verbose) say(concat("round ", round_.number, " has ", name_workers(members), '.'));
}

bool Coordinator::are_newcomers_ready() {
  return launcher::are_newcomers_ready(partitions_.admit(workers_.select(&Worker::is_in)), now_);
}

void Coordinator::publish() {
  const bool can_change = phase_ == Phase::Running && round_.number > 0;
  const bool has_leaver = std::ranges::any_of(members(), &Worker::is_leaving);
  const bool adds_workers =
      can_change && (round_.size < rules_.max_np || has_leaver) && are_newcomers_ready();
  const bool wants_change =
      adds_workers || (can_change && (has_leaver || round_.first_enlisted_at));
  for (Worker* worker : workers_.select([](const Worker& each) { return !each.has_ended; })) {
    elastic::Assignment& assignment = worker->assignment;
    if (worker->is_in_round()) {
      assignment.wants_change = wants_change;
      assignment.adds_workers = adds_workers;
      assignment.finished = round_.finished;
      assignment.failure = round_.failure;
    }
    const bool is_left_to_save =
        !verdict_ && (worker->is_in_round() || now_ - ended_at_ < kTimeForSignal);
    if (phase_ == Phase::Over && worker->is_in() && !is_left_to_save) {
      assignment.status = Status::Over;
      assignment.failure = end_reason_;
    }
    // A candidate for the first round gets no answer until that has formed.
    const bool has_answer = assignment.status != Status::Standby ||
                            (round_.number > 0 && worker->stage != Stage::Starting);
    if (!has_answer || worker->published == assignment) continue;
    worker->published = assignment;
    actions_.assignments.emplace_back(worker->number, assignment);
  }
}

void Coordinator::enter(Worker& worker, Stage stage) const {
  worker.stage = stage;
  worker.stage_since = now_;
}

void Coordinator::dismiss(Worker& worker) {
  worker.assignment.status = Status::Dismissed;
  if (worker.stage == Stage::Starting && worker.is_connected)
    actions_.orders.push_back({worker.number, {"stop", std::to_string(SIGTERM)}});
  const bool has_trained = worker.is_member || founders_.has_trained_in_group(worker);
  workers_.retire(worker,
                  std::min(rules_.grace_period, has_trained ? Duration::max() : kTimeForNewcomer),
                  now_);
}

void Coordinator::end(const std::string& reason) {
  if (std::exchange(phase_, Phase::Over) == Phase::Over) return;
  end_reason_ = reason;
  ended_at_ = now_;
  for (Worker* worker : workers_.select(&Worker::is_in)) {
    const bool is_needed = worker->is_member || founders_.is_part_of_job(*worker);
    if (!is_needed || !worker->is_connected) dismiss(*worker);
  }
}

void Coordinator::give_up(const Failure& failure) {
  if (phase_ == Phase::Over) return;
  verdict_ = failure;
  std::string events = log_.take_events();
  if (!events.empty()) events.pop_back();
  if (std::string_view(failure.what()).find(events) == std::string_view::npos) say(events);
  end(failure.what());
}

// The members count even if they are leaving, so that no newcomer takes itself for rank 0.
Workers Coordinator::likely_order() {
  Workers order = members();
  for (Worker* worker : workers_.select(&Worker::stays)) {
    if (!worker->is_member) order.push_back(worker);
  }
  return order;
}

}  // namespace halay::launcher
