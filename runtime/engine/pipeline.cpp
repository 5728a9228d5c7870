#include "runtime/engine/pipeline.h"

#include "runtime/collectives/requests.h"
#include "runtime/core/key.h"
#include "runtime/core/log.h"
#include "runtime/health/signals.h"
#include "support/text.h"

namespace halay {
namespace {

using namespace std::chrono_literals;

constexpr Duration kLostHost = 40s;

Watchdog::Limits limits_of(const Settings& settings) {
  if (settings.stall_check_disable) return {};
  return {std::chrono::ceil<Duration>(settings.stall_check_time),
          std::chrono::ceil<Duration>(settings.stall_shutdown_time), kLostHost};
}

}  // namespace

Pipeline::Pipeline(mpi::Communicator world, const Membership& membership,
                   std::shared_ptr<const Group> all, std::shared_ptr<timeline::Recorder> recorder)
    : membership_(membership),
      world_(std::move(world)),
      tracer_(*recorder, world_.rank()),
      post_(world_, membership),
      gpu_(make_gpu(membership.settings,
                    [bell = post_.doorbells.by_rank[membership.place.rank]] { bell->ring(); })),
      routes_(tracer_),
      stand_ins_(gpu_.get(), membership.place.local_rank),
      mailbox_(world_.duplicate(), post_.doorbells.by_rank, std::move(post_.tubes),
               std::bind_front(&Pipeline::deliver, this)),
      courier_(membership, std::move(recorder),
               [this](int to, std::string_view bytes) {
                 mailbox_.send(to, mpi::Channel::Timeline, bytes);
               }),
      negotiator_(membership.tree, world_.rank(), membership.settings.cache_capacity,
                  [this]() -> Proposal& { return stand_ins_.make(); }),
      watchdog_(membership.tree, world_.rank(), limits_of(membership.settings),
                [this] { return inspect(); }),
      inquiries_(count_inquiries()) {
  fabrics_.push_back(make_fabric(std::move(all)));
  if (world_.rank() != 0) return;
  log(membership.settings.log_level, LogLevel::Info,
      concat("ranks: ", world_.size(), ", hosts: ", membership.tree.host_count(),
             ", CPU back end: ", cpu_backend(),
             ", kernels: ", Reducer(membership.settings.simd).instruction_set()));
}

std::unique_ptr<BackendSet> Pipeline::make_fabric(std::shared_ptr<const Group> team) const {
  const BackendSet::Surroundings around{membership_, post_, gpu_.get()};
  if (team->id == 0) return std::make_unique<BackendSet>(std::move(team), world_, around);
  const mpi::Communicator members = world_.split(team->own < 0 ? -1 : 0);
  return team->own < 0 ? nullptr : std::make_unique<BackendSet>(std::move(team), members, around);
}

void Pipeline::add_set(const Group& team, std::unique_ptr<BackendSet> fabric) {
  negotiator_.add_set(team.id, team.ranks);
  relays_ = negotiator_.relays();
  if (fabric) fabrics_.push_back(std::move(fabric));
}

void Pipeline::close_set(int id) {
  negotiator_.remove_set(id);
  relays_ = negotiator_.relays();
}

bool Pipeline::settle_set(int id, bool free) {
  const BackendSet* fabric = fabric_of(id);
  if (fabric == nullptr || failure_) return true;
  if (routes_.is_busy(*fabric) || (free && gpu_ && gpu_->is_launching())) return false;
  if (!free) return true;
  routes_.forget(*fabric);
  std::erase_if(fabrics_, [&](const auto& each) { return each.get() == fabric; });
  return true;
}

BackendSet* Pipeline::fabric_of(int set) const {
  const auto found = std::ranges::find(fabrics_, set, [](auto& each) { return each->team().id; });
  return found == fabrics_.end() ? nullptr : found->get();
}

bool Pipeline::step(Operations& submitted, Results& results) {
  if (failure_) {
    admit(submitted);
    fail(*failure_, results);
    if (mail_broken_) return false;
  }
  try {
    bool moved = take(submitted);
    if (trouble_) std::rethrow_exception(std::exchange(trouble_, nullptr));
    moved |= mailbox_.progress();
    moved |= courier_.progress();
    keep_watch(results);  // First, so that a failure is not reported as the departures it causes.
    moved |= negotiate(results);
    moved |= !failure_ && advance(results);
    tracer_.update_counter();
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

void Pipeline::leave() {
  leaving_ = true;
  negotiator_.leave();
}

void Pipeline::admit(Operation& operation, Duration now) {
  operation.taken = now;
  operation.number = admitted_++;
  operation.position = unfinished_.size();
  unfinished_.push_back(&operation);
  if (operation.signature.collective == Collective::Join) join_ = &operation;
}

void Pipeline::admit(Operations& submitted) {
  const Duration now = watchdog_clock(Clock::now());
  for (Operation* operation : submitted) admit(*operation, now);
  submitted.clear();
}

bool Pipeline::take(Operations& submitted) {
  if (submitted.empty()) return false;
  const std::size_t first = unfinished_.size();
  admit(submitted);
  last_submitted_ = name_in(unfinished_.back()->key);
  for (std::size_t i = first; i < unfinished_.size(); ++i) {
    prefetch_ahead(unfinished_, i);
    Operation* operation = unfinished_[i];
    tracer_.admit(*operation);
    operation == join_ ? negotiator_.join(*operation) : negotiator_.submit(*operation);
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
  const Clock::time_point now = tracer_.is_on() ? Clock::now() : Clock::time_point{};
  history_.add(round, awake_);
  launched_.clear();
  agreed_.clear();
  bool entered = false;
  for (std::size_t i = 0; i < round.size(); ++i) {
    prefetch_ahead(round, i);
    auto& operation = static_cast<Operation&>(*round[i]);
    if (&operation == join_) {
      all_joined_ = true;
      continue;
    }
    if (operation.signature.device == DeviceKind::Cuda && !std::exchange(entered, true)) {
      enter_device();
    }
    const std::size_t before = launched_.size();
    const std::size_t count = prepare(operation, results) ? tensor_count(operation.signature) : 0;
    for (std::uint32_t index = 0; index < count; ++index) {
      if (operation.item(index).bytes == 0) continue;
      // In place: copying what has just been written stalls the processor.
      launched_.emplace_back(&operation, index, count > 1);
      fill_agreed(operation, index, agreed_.emplace_back());
    }
    operation.incomplete = operation.unretired = launched_.size() - before;
    operation.running = operation.unretired > 0;
    operation.decided = std::max(now, operation.submitted);  // A stand-in is younger.
    tracer_.release(operation);
    if (!operation.running) end_without_data(operation, results);
  }

  for (Fused& fused : fuse(agreed_, membership_.settings.fusion_threshold)) {
    std::vector<Share> shares;
    shares.reserve(fused.members.size());
    for (const std::size_t member : fused.members) shares.push_back(launched_[member]);
    routes_.start(*fabric_of(agreed_[fused.members.front()].team->id), std::move(fused.batch),
                  std::move(shares));
  }
}

// False if the op has failed.
bool Pipeline::prepare(Operation& operation, Results& results) {
  const bool stands_in = operation.team == nullptr;
  if (stands_in) {
    operation.team = &fabric_of(operation.signature.process_set)->team();
    operation.submitted = Clock::now();
    admit(operation, watchdog_clock(operation.submitted));
    ++results.stand_ins;
  }
  if (!operation.error && !operation.absent.empty()) operation.error = object_to_absence(operation);
  if (operation.error) return false;
  if (stands_in) stand_ins_.equip(operation);
  if (!traits_of(operation.signature.collective).uneven) return true;
  settle_rows(operation);
  // A caching allocator may hand out memory that work queued on the caller's stream still uses.
  if (operation.signature.device == DeviceKind::Cuda && !stands_in) {
    operation.ready.push_back(gpu_->mark_again(operation.stream));
  }
  return true;
}

bool Pipeline::advance(Results& results) {
  const bool moved = routes_.advance(results.completed, finished_);
  for (Operation* operation : finished_) retire(*operation, results);
  finished_.clear();
  if (all_joined_ && unfinished_.size() == 1) end_without_data(*join_, results);
  return moved;
}

void Pipeline::enter_device() const {
  if (gpu_) gpu_->enter();
}

void Pipeline::retire(Operation& operation, Results& results) {
  results.retired.push_back(&operation);
  unfinished_.back()->position = operation.position;
  unfinished_[operation.position] = unfinished_.back();
  unfinished_.pop_back();
}

void Pipeline::end_without_data(Operation& operation, Results& results) {
  if (&operation == join_) {
    if (tracer_.is_on() && !operation.error) tracer_.end_join(operation);
    join_ = nullptr;
    all_joined_ = false;
    results.join_ended = true;
  }
  tracer_.release(operation);
  tracer_.record(operation, operation.error ? &*operation.error : nullptr);
  results.completed.push_back(&operation);
  retire(operation, results);
}

void Pipeline::deliver(int from, mpi::Channel channel, std::string_view bytes) {
  if (channel == mpi::Channel::Timeline) return courier_.receive(from, bytes);
  if (closing_) return;
  if (channel == mpi::Channel::Negotiation) return negotiator_.receive(from, bytes);
  watchdog_.receive(from, bytes, alerts_);
}

void Pipeline::abandon_routes(Results& results) {
  // A back end may have thrown after these had ended.
  for (Operation* operation : std::exchange(finished_, {})) retire(*operation, results);
  const BatchesInFlight::Wreck wreck = routes_.abandon();
  data_abandoned_ |= wreck.had_batches;
  for (Operation* operation : wreck.stuck) stuck_.push_back(std::move(operation->owner));
  for (Operation* operation : wreck.spoiled) {
    // Its waiter may have gone on, and so owns its error.
    tracer_.record(*operation, &*failure_);
    results.spoiled.push_back(operation);
    retire(*operation, results);
  }
  if (results.spoiled.empty()) return;
  // The application may never call again, and would then keep what it got.
  const Operation& first = *results.spoiled.front();
  log(membership_.settings.log_level, LogLevel::Error,
      concat("the GPU of rank ", world_.rank(), " did not finish ",
             format_op(first.signature.collective, first.key),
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
  return !failure_ && (routes_.needs_polling() || courier_.needs_polling());
}

bool Pipeline::is_in_lockstep() const {
  return !failure_ && routes_.is_in_lockstep();
}

bool Pipeline::close(bool clean, Duration patience) {
  closing_ = true;
  courier_.finish(failure_ ? "error" : "shutdown", /*send=*/true);
  clean = mailbox_.close(clean && !data_abandoned_,
                         failure_ ? Clock::now() + patience : Clock::time_point::max());
  courier_.close_file();
  return clean;
}

void Pipeline::abandon() noexcept {
  routes_.abandon();
  const bool sends = !std::exchange(closing_, true) && !mail_broken_ && tracer_.is_on();
  try {
    courier_.finish("error", sends);
    while (sends && mailbox_.progress()) {
    }
  } catch (const std::exception&) {
    mail_broken_ = true;  // The file keeps what has reached it.
  }
  courier_.close_file();
}

}  // namespace halay
