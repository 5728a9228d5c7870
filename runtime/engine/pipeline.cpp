#include "runtime/engine/pipeline.h"

#include <list>
#include <mutex>

#include "runtime/core/key.h"
#include "runtime/core/log.h"
#include "runtime/transport/fabric.h"
#include "support/coarse_clock.h"
#include "support/text.h"

namespace halay {
namespace {

// Questions come in series. A rank stays alert for the next this long.
constexpr Duration kAlertAfterAnswer = std::chrono::milliseconds(200);

void keep_for_good(std::unique_ptr<Executor> executor) {
  static std::mutex mutex;
  static auto* const in_use_by_a_device = new std::list<std::unique_ptr<Executor>>;
  const std::scoped_lock lock(mutex);
  in_use_by_a_device->push_back(std::move(executor));
}

HostLinks link_host(const std::shared_ptr<Transport>& transport, const Group& world,
                    const Membership& membership, std::shared_ptr<OwnDoorbell> doorbell) {
  ChannelBootstrap setup(Channel(transport, world, Traffic::Setup), membership.settings,
                         [&] { transport->check_peers(); });
  return {setup, membership, std::move(doorbell)};
}

}  // namespace

Pipeline::Pipeline(std::shared_ptr<Transport> transport, const Membership& membership,
                   std::shared_ptr<const Group> world,
                   const std::shared_ptr<timeline::Recorder>& recorder,
                   const std::shared_ptr<OwnDoorbell>& doorbell, Sources& sources)
    : membership_(membership),
      world_(std::move(world)),
      transport_(std::move(transport)),
      links_(link_host(transport_, *world_, membership, doorbell)),
      mailbox_(Channel(transport_, *world_, Traffic::Control), links_,
               bulk_bytes(membership.is_over_tcp), std::bind_front(&Pipeline::deliver, this)),
      timeline_(membership,
                membership.is_guest ? std::make_shared<timeline::Recorder>(0) : recorder,
                [this](int to, std::string_view bytes) {
                  mailbox_.send(to, Topic::Timeline, std::string(bytes));
                }),
      tracer_(*recorder, membership.tree, world_->own),
      unfinished_(tracer_),
      executor_(std::make_unique<Executor>(membership, unfinished_, tracer_,
                                           [doorbell] { doorbell->use()->ring(); })),
      negotiator_(membership.tree, world_->own, membership.settings.cache_capacity,
                  [this]() -> Proposal& { return executor_->make_stand_in(); }),
      sources_(sources),
      matcher_(membership.tree, world_->own),
      streams_(Channel(transport_, *world_, Traffic::PointToPoint), links_,
               bulk_bytes(membership.is_over_tcp)),
      health_(membership, *this) {
  executor_->add_set(
      std::make_unique<BackendSet>(world_, context(), [this] { transport_->check_peers(); }));
  if (world_->own != 0 || membership.is_guest) return;
  log(membership.settings.log_level, LogLevel::Info,
      concat("ranks: ", world_->size(), ", hosts: ", membership.tree.host_count(),
             ", CPU back end: ", cpu_backend(),
             ", kernels: ", Reducer(membership.settings.simd).instruction_set()));
}

Pipeline::~Pipeline() {
  if (!executor_->is_device_stuck()) return;
  keep_for_good(std::move(executor_));
}

void Pipeline::add_set(const Group& members, std::unique_ptr<BackendSet> backends) {
  negotiator_.add_set(members.id, members.ranks);
  if (backends) executor_->add_set(std::move(backends));
}

bool Pipeline::step(Operations& submitted, StepResults& results) {
  if (given_up_) fail(*given_up_, results);
  if (failure_) {
    admit(submitted);
    fail(*failure_, results);
    if (mail_broken_) return false;
  }
  try {
    bool moved = take(submitted);
    if (outside_error_) std::rethrow_exception(std::exchange(outside_error_, nullptr));
    moved |= mailbox_.progress(frames_to_take(/*has_new_op=*/moved));
    moved |= timeline_.progress();
    keep_watch(results);  // First, so that a failure is not reported as the departures it causes.
    moved |= sources_.has_output() && pass_on_answers();
    moved |= pair_and_move(results);
    moved |= negotiate(results);
    moved |= !failure_ && executor_->progress(results);
    tracer_.update_counter();
    return moved;
  } catch (const std::exception& cause) {
    fail_by(cause, results);
    return true;
  }
}

// Several ops gain from being decided together. A lone one should first be sent, and later be
// finished as soon as its message has come.
int Pipeline::frames_to_take(bool has_new_op) const {
  if (unfinished_.all().size() != 1) return Mailbox::kFramesPerCall;
  return has_new_op ? 0 : 1;
}

void Pipeline::leave() {
  leaving_ = true;
  negotiator_.leave();
  matcher_.leave();
}

void Pipeline::admit(Operations& submitted) {
  const Duration now = health_.soon();
  for (Operation* operation : submitted) unfinished_.admit(*operation, now);
  submitted.clear();
}

bool Pipeline::take(Operations& submitted) {
  if (submitted.empty()) return false;
  const Operations& all = unfinished_.all();
  const std::size_t first = all.size();
  admit(submitted);
  last_submitted_ = shown_name(all.back()->key, all.back()->signature);
  for (std::size_t i = first; i < all.size(); ++i) {
    prefetch_ahead(all, i);
    Operation& operation = *all[i];
    tracer_.admit(operation);
    if (&operation == unfinished_.join()) {
      negotiator_.join(operation);
    } else if (traits_of(operation.signature.collective).paired) {
      if (operation.fetch != nullptr) ask(operation);
      matcher_.submit(operation);
    } else {
      // Others that are on their way may be fused with it, which is cheaper than a flight for each.
      const bool is_only_one = all.size() == 1;
      operation.runs_alone = is_only_one || (operation.early && all.size() == first + 1);
      if (is_only_one && !operation.early) send_eagerly(operation, membership_.tree);
      negotiator_.submit(operation);
    }
  }
  return true;
}

void Pipeline::deliver(int from, Topic topic, std::string_view bytes) {
  if (closing_ && topic != Topic::Timeline) return;
  switch (topic) {
    case Topic::Negotiation: negotiator_.receive(from, bytes); break;
    case Topic::Watchdog: health_.receive(from, bytes); break;
    case Topic::PointToPoint:
      if (!failure_) matcher_.receive(from, bytes);
      break;
    case Topic::Timeline: timeline_.receive(from, bytes); break;
    case Topic::Sources:
      if (failure_) break;
      sources_.receive(from, bytes);
      if (!sources_.is_busy()) break;
      is_asked_ = true;
      last_asked_ = health_.now();
      break;
  }
}

void Pipeline::keep_watch(StepResults& results) {
  const bool has_ticked = health_.tick();
  if (health_.has_findings()) {
    if (const std::optional<Error> error = health_.take_findings()) fail(*error, results);
    health_.send_messages();
  }
  if (membership_.is_elastic && coarse_now() - last_look_for_news_ >= kBetweenLooksForNews / 2) {
    last_look_for_news_ = coarse_now();
    transport_->check_peers();
  }
  if (!has_ticked) return;
  timeline_.tick();
  matcher_.tick();
  if (sources_.is_busy() && !failure_) last_asked_ = health_.now();
  if (health_.now() - last_asked_ > kAlertAfterAnswer) is_asked_ = false;
  if (!negotiator_.is_deserted() || !unfinished_.all().empty()) last_company_ = health_.now();
  if (on_desertion_ && health_.now() - last_company_ > std::chrono::seconds(2))
    std::exchange(on_desertion_, nullptr)();
  transport_->check_peers();
}

void Pipeline::ask(Operation& fetch) {
  fetch.running = true;  // It needs no call on the peer, so it is part of no deadlock.
  fetch.decided = fetch.submitted;
  const int peer = fetch.signature.root;
  mailbox_.send(peer, Topic::Sources, std::move(fetch.fetch->question));
  // A rank without ops does not listen.
  if (Doorbell* bell = links_.doorbells()[peer]) bell->wake(Doorbell::kBackground);
}

bool Pipeline::pass_on_answers() {
  Sources::Output output = sources_.flush();
  if (failure_) return false;
  for (Message& message : output.messages)
    mailbox_.send(message.to, Topic::Sources, std::move(message.bytes));
  for (Operation* answer : output.answers) matcher_.submit(*answer);
  for (const auto& [to, tag, reason] : output.refusals) matcher_.decline(to, tag, reason);
  return true;
}

bool Pipeline::pair_and_move(StepResults& results) {
  bool moved = matcher_.has_output();
  if (moved || !streams_.is_idle()) {
    Matcher::Output output = matcher_.flush();
    for (Message& message : output.messages)
      mailbox_.send(message.to, Topic::PointToPoint, std::move(message.bytes));
    for (const Matcher::Match& match : output.matches) {
      match.operation->running = true;
      if (tracer_.is_on()) match.operation->decided = Clock::now();
      streams_.start(match);
    }
    moved |= streams_.progress(output.ended);
    for (Operation* operation : output.ended) {
      if (operation->fetch != nullptr && operation->signature.collective == Collective::Send) {
        sources_.retire(*operation);
      } else {
        unfinished_.end_without_data(*operation, results);
      }
    }
  }
  // Once all have left, no rank answers an offer.
  negotiator_.hold_end(!matcher_.is_idle() || !streams_.is_idle(),
                       matcher_.has_sends() || !streams_.is_idle());
  return moved;
}

bool Pipeline::negotiate(StepResults& results) {
  Negotiator::Output& decisions = negotiator_.flush();
  for (Message& message : decisions.messages) {
    mailbox_.send(message.to, Topic::Negotiation, std::move(message.bytes));
  }
  for (const Round& round : decisions.rounds) {
    health_.remember(round);
    executor_->start(round, health_, results);
  }
  return !decisions.rounds.empty();
}

void Pipeline::fail(const Error& error, StepResults& results) {
  if (!failure_) {
    failure_ = error;
    negotiator_.withdraw_all();
    matcher_.withdraw_all();
    data_abandoned_ |= streams_.abandon();
    data_abandoned_ |= executor_->abandon(error, results);
  }
  if (unfinished_.all().empty()) return;
  executor_->enter_device();
  unfinished_.fail_all(*failure_, results);
}

// After the first exception, messages go on, so that the ranks can part in order. A second one
// can only come from those.
void Pipeline::fail_by(const std::exception& cause, StepResults& results) {
  const auto* own = dynamic_cast<const Error*>(&cause);
  const Error error(ErrorCode::Aborted,
                    concat(membership_.tree.describe({world_->own}),
                           " cannot go on: ", own != nullptr ? own->reason() : cause.what()));
  mail_broken_ = failure_.has_value();
  data_abandoned_ = true;
  health_.share_failure(error);
  fail(error, results);
}

Workload Pipeline::survey(Duration now) {
  Workload workload = unfinished_.survey(now);
  workload.all_have_left = negotiator_.finished();
  if (workload.patient_call.empty() && leaving_ && !workload.all_have_left) {
    workload.patient_call = "shutdown()";
  }
  return workload;
}

void Pipeline::describe(RankState& state, Duration now) const {
  state.last_submitted = last_submitted_;
  state.awaited_in.clear();
  if (unfinished_.join() == nullptr) {
    for (const auto& set : executor_->sets()) state.awaited_in.push_back(set->members().id);
  }
  unfinished_.describe(state, now);
}

void Pipeline::send_health_message(int to, std::string_view bytes) {
  mailbox_.send(to, Topic::Watchdog, std::string(bytes));
}

bool Pipeline::needs_polling(bool expecting_messages) const {
  if (mail_broken_) return false;
  if (mailbox_.in_transit() || (expecting_messages && mailbox_.hears_distant_ranks())) return true;
  return !failure_ &&
         (executor_->needs_polling() || streams_.needs_polling() || timeline_.needs_polling());
}

bool Pipeline::close(bool clean, Duration patience) {
  closing_ = true;
  timeline_.finish(failure_ ? "error" : "shutdown", /*send=*/true);
  clean = mailbox_.close(Channel(transport_, *world_, Traffic::Setup), clean && !data_abandoned_,
                         failure_ ? Clock::now() + patience : Clock::time_point::max());
  timeline_.close_file();
  // NCCL's orderly end would wait for a rank that is lost just now.
  if (membership_.is_elastic) executor_->stop_backends();
  return clean;
}

void Pipeline::abandon() noexcept {
  const bool sends = !std::exchange(closing_, true) && !mail_broken_ && tracer_.is_on();
  try {
    streams_.abandon();
    executor_->stop_backends();
    timeline_.finish("error", sends);
    while (sends && mailbox_.progress()) {
    }
  } catch (const std::exception&) {
    mail_broken_ = true;  // The file keeps what has reached it.
  }
  timeline_.close_file();
  transport_->abort();
}

}  // namespace halay
