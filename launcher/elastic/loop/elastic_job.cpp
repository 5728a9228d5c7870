#include "launcher/elastic/loop/elastic_job.h"

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <utility>

#include "launcher/job/job_signals.h"
#include "launcher/supervise/timeline_observer.h"
#include "support/text.h"

namespace halay::launcher {

using namespace std::chrono_literals;

ElasticJob::ElasticJob(const Rules& rules, const Plan& plan, Hub& hub, Daemons::Setup setup,
                       std::string timeline, bool has_caller)
    : hub_(hub),
      signals_(signals_to_handle()),
      relay_(plan, hub, has_caller),
      store_(hub),
      daemons_(std::move(setup)),
      coordinator_(rules),
      grace_(rules.grace_period),
      timeline_(std::move(timeline)) {
  if (has_caller) caller_.emplace(hub, /*ranks=*/0, Relay::window_for(plan.host_of_rank.size()));
  if (rules.has_fixed_hosts()) {
    coordinator_.set_hosts(plan.hosts);
  } else {
    discovery_.emplace(rules.discovery_script, rules.slots_per_host, rules.start_timeout);
  }
}

int ElasticJob::run() {
  while (!coordinator_.is_done() && !grace_.is_long_over(now_)) step();
  discovery_.reset();
  // A daemon on a lost host would never end.
  for (const Duration deadline = now_ + 1s; !daemons_.have_all_ended() && now_ < deadline;) step();
  end_timeline();
  return conclude({relay_, caller_, grace_, now_, [this] { step(); }}, [this] { return judge(); });
}

void ElasticJob::step() {
  Poller poller;
  poller.watch(signals_.file());
  hub_.watch(poller);
  relay_.watch(poller);
  daemons_.watch(poller);
  if (caller_) caller_->watch(poller);
  if (discovery_) discovery_->watch(poller);
  poller.wait(std::max<Duration>(next_tick_ - now_, 0s));
  now_ = clock_.advance();

  take_signals(signals_, hub_, grace_, now_);
  if (relay_.writer().error() == EPIPE) grace_.take_signal(SIGPIPE, now_);
  if (grace_.signal() != 0)
    coordinator_.stop(concat("halayrun has got signal ", grace_.signal(), '.'), now_);
  bool has_news = take_arrivals(poller);
  has_news |= take_news_of_discovery();
  has_news |= take_news_of_daemons();
  relay_.advance(poller, grace_.has_begun());

  const bool is_tick = now_ >= next_tick_;
  if (has_news || is_tick) coordinator_.advance(now_);
  act(coordinator_.take_actions());
  if (caller_) caller_->advance();
  if (caller_ && caller_->is_gone()) grace_.take_signal(SIGHUP, now_);
  if (coordinator_.verdict()) grace_.take_failure(coordinator_.verdict()->what(), now_);
  if (is_tick) {
    next_tick_ = now_ + kTick;
    relay_.console().tick(now_);
    for (const std::string& warning : trace_.take_messages()) say(warning);
    if (grace_.has_begun()) grace_.tick(coordinator_.ranks(), now_);
  }
  for (const StringList& order : grace_.take_orders()) hub_.send_to_all(order);
  if (const std::string lines = grace_.take_messages(); !lines.empty())
    relay_.console().interject(lines);
}

// These three return whether the coordinator has something to decide.
bool ElasticJob::take_arrivals(const Poller& poller) {
  bool has_news = false;
  for (const Hub::Arrival& arrival : hub_.receive(poller)) {
    const StringList report = arrival.message.words();
    const std::string& kind = report[0];
    if (arrival.message.kind == Message::Kind::Timeline) {
      if (const auto state = trace_.take(arrival.rank, arrival.message.bytes))
        hub_.send(arrival.rank, {Message::Kind::Timeline, *state});
    }
    relay_.take(arrival, now_);
    if (caller_) caller_->take(arrival);
    if (kind != "ended") store_.take(arrival);  // Its list of exits would grow for ever.
    coordinator_.take(arrival.rank, report, now_);
    has_news |= !kind.empty() && kind != "alive" && kind != "credit" && kind != "watch";
    has_called_init_ |= kind == "init";
    has_joined_ |= kind == "ready";
    has_timeline_ |= kind == "timeline";
  }
  return has_news;
}

bool ElasticJob::take_news_of_discovery() {
  if (!discovery_) return false;
  const bool has_changed = discovery_->advance(Clock::now());
  if (has_changed) coordinator_.set_hosts(discovery_->hosts());
  for (const std::string& message : discovery_->take_messages()) say(message);
  return has_changed;
}

bool ElasticJob::take_news_of_daemons() {
  const Daemons::News news = daemons_.advance();
  if (!news.text.empty()) relay_.console().interject(news.text);
  for (const std::string& host : news.terminated) coordinator_.take_sigterm(host, now_);
  for (const auto& [number, loss] : news.unstarted) coordinator_.take_unstarted(number, loss, now_);
  return !news.terminated.empty() || !news.unstarted.empty();
}

void ElasticJob::act(const Actions& actions) {
  for (const Actions::Start& start : actions.starts) {
    hub_.expect(start.number);
    relay_.console().show_as(start.number, start.place.rank);
    if (caller_) caller_->add(start.number);
    daemons_.start(start);
  }
  for (const auto& [number, order] : actions.orders) hub_.send(number, Message::of(order));
  for (const int number : actions.cut_off) daemons_.kill(number);
  if (!actions.departures.empty()) trace_.note_departures(actions.departures);
  if (!actions.cause.empty()) trace_.note_cause(actions.cause);
  for (const auto& [number, assignment] : actions.assignments) {
    store_.set(elastic::assignment_key(number), elastic::encode(assignment));
    relay_.console().show_as(number, assignment.rank);
    trace_.note_assignment(number, assignment);
    if (caller_) caller_->take(number, assignment);
  }
  for (const int number : actions.forgotten) {
    hub_.close(number);
    store_.forget(number, elastic::assignment_key(number));
    relay_.forget(number);
    trace_.forget(number);
    if (caller_) caller_->forget(number);
  }
  for (const std::string& line : actions.lines) say(line);
}

void ElasticJob::say(const std::string& line) {
  relay_.console().interject("halayrun: " + line + '\n');
  trace_.note_line(line);
}

void ElasticJob::end_timeline() {
  const std::optional<Failure>& failure = coordinator_.verdict();
  if (grace_.signal() != 0) {
    trace_.end(128 + grace_.signal(), concat("it has got signal ", grace_.signal()));
  } else if (failure) {
    trace_.end(failure->code, failure->what());
  } else {
    trace_.end(EXIT_SUCCESS, "");
  }
  for (const std::string& warning : trace_.take_messages()) say(warning);
}

Outcome ElasticJob::judge() const {
  Outcome outcome{.failure = coordinator_.verdict()};
  if (!timeline_.empty() && !has_timeline_) {
    outcome.missing_timeline =
        explain_missing_timeline(timeline_, has_called_init_, has_called_init_ && !has_joined_);
  }
  return outcome;
}

}  // namespace halay::launcher
