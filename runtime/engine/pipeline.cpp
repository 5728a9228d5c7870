#include "runtime/engine/pipeline.h"

#include <cstdlib>
#include <numeric>

#include "runtime/common/log.h"
#include "runtime/common/text.h"

namespace halay {
namespace {

using namespace std::chrono_literals;

constexpr Duration kTick = 50ms;
// A longer gap between ticks means that the process was suspended, which is nobody's stall.
constexpr Duration kLongestTick = 2s;
constexpr Duration kLostHost = 40s;

Watchdog::Limits limits_of(const Settings& settings) {
  if (settings.stall_check_disable) return {};
  return {std::chrono::ceil<Duration>(settings.stall_check_time),
          std::chrono::ceil<Duration>(settings.stall_shutdown_time), kLostHost};
}

}  // namespace

Pipeline::Pipeline(mpi::Communicator world, const Membership& membership)
    : membership_(membership),
      world_(std::move(world)),
      tracer_(Tracer::open(world_, membership)),
      fabric_(world_, membership, tracer_ ? &tracer_->recorder() : nullptr),
      mailbox_(world_.duplicate(), fabric_.doorbells().by_rank, fabric_.take_tubes(),
               std::bind_front(&Pipeline::deliver, this)),
      negotiator_(membership.tree, world_.rank(), membership.settings.cache_capacity),
      watchdog_(membership.tree, world_.rank(), limits_of(membership.settings),
                [this] { return inspect(); }) {
  if (tracer_) tracer_->ship(mailbox_);  // So that even the shortest trace names its ranks.
}

bool Pipeline::step(Operations& submitted, Results& results) {
  if (failure_) {
    admit(submitted);
    fail(*failure_, results);
    if (mail_broken_) return false;
  }
  try {
    bool moved = take(submitted);
    moved |= mailbox_.progress();
    keep_watch(results);  // First, so that a failure is not reported as the departures it causes.
    moved |= negotiate(results);
    for (Route& route : routes_) moved |= !failure_ && advance(route, results);
    return moved;
  } catch (const std::exception& cause) {
    const auto* own = dynamic_cast<const Error*>(&cause);
    const Error error(ErrorCode::Aborted,
                      concat(membership_.tree.describe({world_.rank()}),
                             " cannot go on: ", own != nullptr ? own->reason() : cause.what()));
    mail_broken_ = failure_.has_value();
    data_abandoned_ = true;
    watchdog_.share_failure(error, alerts_);
    fail(error, results);
    return true;
  }
}

void Pipeline::admit(Operations& submitted) {
  const Duration now = watchdog_clock(Clock::now());
  for (Operation* operation : submitted) {
    operation->taken = now;
    operation->number = admitted_++;
    operation->position = unfinished_.size();
    unfinished_.push_back(operation);
  }
  submitted.clear();
}

bool Pipeline::take(Operations& submitted) {
  if (submitted.empty()) return false;
  const std::size_t first = unfinished_.size();
  admit(submitted);
  last_submitted_ = unfinished_.back()->name;
  for (std::size_t i = first; i < unfinished_.size(); ++i) {
    prefetch_ahead(unfinished_, i);
    negotiator_.submit(*unfinished_[i]);
  }
  return true;
}

bool Pipeline::negotiate(Results& results) {
  const Negotiator::Output decisions = negotiator_.flush();
  for (const Message& message : decisions.messages) {
    mailbox_.send(message.to, mpi::Channel::Negotiation, message.bytes);
  }
  for (const Round& round : decisions.rounds) launch(round, results);
  return !decisions.rounds.empty();
}

void Pipeline::launch(const Round& round, Results& results) {
  const Clock::time_point now = tracer_ ? Clock::now() : Clock::time_point{};
  launched_.clear();
  agreed_.clear();
  bool entered = false;
  for (std::size_t i = 0; i < round.size(); ++i) {
    prefetch_ahead(round, i);
    auto& operation = static_cast<Operation&>(*round[i]);
    if (operation.signature.device == DeviceKind::Cuda && !std::exchange(entered, true)) {
      enter_device();
    }
    if (!operation.error && operation.allocate) allocate_gathered(operation);
    if (operation.error || operation.bytes == 0) {
      end_without_data(operation, results);
      continue;
    }
    operation.running = true;
    operation.decided = now;
    launched_.push_back(&operation);
    agreed_.push_back({&operation.signature, operation.input, operation.output, operation.bytes,
                       operation.votes, operation.parts});
  }

  for (Fused& fused :
       fuse(agreed_, world_.rank(), world_.size(), membership_.settings.fusion_threshold)) {
    Backend& backend = fabric_.route(fused.batch, agreed_[fused.members.front()].signature->device);
    auto route = std::ranges::find(routes_, &backend, &Route::backend);
    if (route == routes_.end()) route = routes_.insert(route, {&backend, {}});
    Flight& flight = route->flights.emplace_back(Flight{std::move(fused.batch), {}});
    flight.batch.id = ++batches_;
    flight.operations.reserve(fused.members.size());
    for (const std::size_t member : fused.members) {
      flight.operations.push_back(launched_[member]);
      std::ranges::move(launched_[member]->ready, std::back_inserter(flight.batch.ready));
    }
    backend.start(flight.batch);
  }
}

void Pipeline::allocate_gathered(Operation& operation) const {
  operation.bytes *= std::reduce(operation.votes.begin(), operation.votes.end());
  operation.output = static_cast<std::byte*>(operation.allocate(operation.bytes));
  if (operation.output == nullptr && operation.bytes > 0) {
    throw Error(ErrorCode::Aborted, concat(format_op(Collective::Allgather, operation.name),
                                           " got no memory for ", operation.bytes, " bytes"));
  }
  // A caching allocator may hand out memory that work queued on the caller's stream still uses.
  if (operation.signature.device == DeviceKind::Cuda) {
    operation.ready.push_back(fabric_.device_backend()->mark_again(operation.stream));
  }
}

bool Pipeline::advance(Route& route, Results& results) {
  if (route.flights.empty()) return false;
  const bool moved = route.backend->progress();
  for (; route.completed < route.flights.size(); ++route.completed) {
    const auto& [batch, operations] = route.flights[route.completed];
    if (batch.state == Batch::State::Running) break;
    if (batch.done) {
      for (Operation* operation : operations) operation->done = batch.done;
    }
    results.completed.insert(results.completed.end(), operations.begin(), operations.end());
  }
  while (route.completed > 0 && route.flights.front().batch.state == Batch::State::Finished) {
    const auto& [batch, operations] = route.flights.front();
    if (tracer_) tracer_->record(batch, route.backend->name(), operations);
    for (Operation* operation : operations) retire(*operation, results);
    route.flights.pop_front();
    --route.completed;
  }
  return moved;
}

void Pipeline::enter_device() const {
  if (DeviceBackend* device = fabric_.device_backend()) device->enter();
}

void Pipeline::retire(Operation& operation, Results& results) {
  results.retired.push_back(&operation);
  unfinished_.back()->position = operation.position;
  unfinished_[operation.position] = unfinished_.back();
  unfinished_.pop_back();
}

void Pipeline::end_without_data(Operation& operation, Results& results) {
  if (tracer_) tracer_->record(operation, operation.error ? &*operation.error : nullptr);
  results.completed.push_back(&operation);
  retire(operation, results);
}

void Pipeline::deliver(int from, mpi::Channel channel, std::string_view bytes) {
  if (channel == mpi::Channel::Timeline) return tracer_->receive(bytes);
  if (closing_) return;
  if (channel == mpi::Channel::Negotiation) return negotiator_.receive(from, bytes);
  watchdog_.receive(from, bytes, alerts_);
}

Duration Pipeline::watchdog_clock(Clock::time_point now) const {
  return awake_ + std::min<Duration>(now - last_tick_, kLongestTick);
}

void Pipeline::keep_watch(Results& results) {
  const Clock::time_point now = Clock::now();
  if (now - last_tick_ >= kTick) {
    awake_ = watchdog_clock(now);
    last_tick_ = now;
    Duration oldest = 0s;
    for (Operation* operation : unfinished_) {
      if (operation->speculative && !operation->running) operation->taken = awake_;
      oldest = std::max(oldest, awake_ - operation->taken);
    }
    // Ranks that have finished send no heartbeats, while this one may still be moving data.
    if (negotiator_.finished()) watchdog_.stop_watching_hosts();
    watchdog_.tick(awake_, oldest, alerts_);
    if (tracer_) tracer_->ship(mailbox_);
    if (world_.size() > 1) unlink_openmp_marker();  // OpenMP starts at its first use.
  }
  if (alerts_.empty()) return;

  const Watchdog::Output alerts = std::exchange(alerts_, {});
  const LogLevel level = membership_.settings.log_level;
  for (const std::string& warning : alerts.warnings) log(level, LogLevel::Warning, warning);
  if (alerts.lost) {
    // The application may not call again for a long time, and MPI_Abort needs the lost host.
    log(level, LogLevel::Error, alerts.lost->reason());
    abandon();
    std::_Exit(EXIT_FAILURE);
  }
  if (alerts.failure) fail(*alerts.failure, results);
  for (const Message& message : alerts.messages) {
    mailbox_.send(message.to, mpi::Channel::Watchdog, message.bytes);
  }
}

RankState Pipeline::inspect() const {
  RankState state;
  state.last_submitted = last_submitted_;
  Operations oldest_first = unfinished_;
  std::ranges::sort(oldest_first, {}, &Operation::number);
  for (const Operation* op : oldest_first) {
    state.add(op->name, op->signature.collective, std::max<Duration>(awake_ - op->taken, 0s),
              op->running);
  }
  return state;
}

void Pipeline::abandon_routes(Results& results) {
  for (Route& route : routes_) {
    const bool let_go = route.backend->abandon();
    data_abandoned_ |= !route.flights.empty();
    for (std::size_t i = 0; i < route.flights.size(); ++i) {
      for (Operation* operation : route.flights[i].operations) {
        if (!let_go) stuck_.push_back(std::move(operation->owner));
        if (i >= route.completed) continue;
        // Its waiter may have gone on, and so owns its error.
        if (tracer_) tracer_->record(*operation, &*failure_);
        results.spoiled.push_back(operation);
        retire(*operation, results);
      }
    }
  }
  if (results.spoiled.empty()) return;
  // The application may never call again, and would then keep what it got.
  const Operation& first = *results.spoiled.front();
  log(membership_.settings.log_level, LogLevel::Error,
      concat("the GPU of rank ", world_.rank(), " did not finish ",
             format_op(first.signature.collective, first.name),
             ", so its result and all later ones are undefined: ", failure_->reason()));
}

void Pipeline::fail(const Error& error, Results& results) {
  if (!failure_) {
    failure_ = error;
    negotiator_.withdraw_all();
    abandon_routes(results);
  }
  if (!unfinished_.empty()) enter_device();
  while (!unfinished_.empty()) {
    unfinished_.front()->error = failure_;
    end_without_data(*unfinished_.front(), results);
  }
}

bool Pipeline::needs_polling(bool expecting_messages) const {
  if (mail_broken_) return false;
  if (mailbox_.in_transit() || (expecting_messages && mailbox_.hears_distant_ranks())) return true;
  return !failure_ &&
         std::ranges::any_of(routes_, [](const Route& r) { return r.backend->needs_polling(); });
}

bool Pipeline::is_in_lockstep() const {
  return !failure_ && std::ranges::any_of(routes_, [this](const Route& route) {
    return !route.flights.empty() && fabric_.is_lockstep(*route.backend);
  });
}

bool Pipeline::close(Duration patience) {
  closing_ = true;
  if (tracer_) tracer_->ship_last(mailbox_);
  const bool clean = mailbox_.close(!data_abandoned_,
                                    failure_ ? Clock::now() + patience : Clock::time_point::max());
  if (tracer_) tracer_->close_file();
  return clean;
}

void Pipeline::abandon() noexcept {
  for (const Route& route : routes_) route.backend->abandon();
  if (std::exchange(closing_, true) || !tracer_) return;
  try {
    if (!mail_broken_) {
      tracer_->ship_last(mailbox_);
      while (mailbox_.progress()) {
      }
    }
  } catch (const std::exception&) {
    mail_broken_ = true;  // The file keeps what has reached it.
  }
  tracer_->close_file();
}

}  // namespace halay
