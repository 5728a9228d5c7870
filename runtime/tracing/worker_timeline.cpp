#include "runtime/tracing/worker_timeline.h"

#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <thread>
#include <utility>

#include "runtime/core/supervisor_link.h"
#include "runtime/elastic/protocol.h"
#include "runtime/tracing/process_description.h"
#include "support/environment.h"
#include "support/text.h"
#include "support/thread.h"
#include "timeline/record/stages.h"

namespace halay {
namespace {

constexpr std::chrono::milliseconds kShipmentPeriod{100};
constexpr std::chrono::milliseconds kPatienceWithLauncher{10'000};
constexpr std::size_t kPieceOfShipment = std::size_t{32} << 10;

Clock::time_point time_of_stamp(std::int64_t stamp) {
  return Clock::time_point(Clock::duration(stamp));
}

std::int64_t stamp_now() {
  return Clock::now().time_since_epoch().count();
}

std::string request_for(const std::string& path, std::size_t max_bytes) {
  std::error_code ignored;
  return concat(max_bytes, ' ',
                std::filesystem::absolute(path, ignored).lexically_normal().string());
}

}  // namespace

WorkerTimeline* WorkerTimeline::instance() {
  static WorkerTimeline* const instance = []() -> WorkerTimeline* {
    const std::string worker = variable(elastic::kWorkerVariable);
    if (worker.empty() || !is_supervised()) return nullptr;
    const int socket = connect_to_launcher(variable(elastic::kTimelineSocket));
    if (socket < 0) return nullptr;
    return new WorkerTimeline(static_cast<int>(std::strtol(worker.c_str(), nullptr, 10)), socket);
  }();
  return instance != nullptr && instance->owner_ == getpid() ? instance : nullptr;
}

WorkerTimeline::WorkerTimeline(int worker, int socket)
    : owner_(getpid()),
      socket_(socket),
      recorder_(std::make_shared<timeline::Recorder>(worker, timeline::Recorder::Owner::Worker)) {
  std::thread([this] { serve(); }).detach();
}

// The engine's own ticks would stop between rounds, and notice an answer too late to time it.
void WorkerTimeline::serve() {
  enter_background_thread("halay-timeline");
  std::array<char, 256> buffer{};
  for (Clock::time_point shipped;;) {
    pollfd answers{socket_, POLLIN, 0};
    poll(&answers, 1, static_cast<int>(kShipmentPeriod.count()));
    const ssize_t length = recv(socket_, buffer.data(), buffer.size(), 0);
    const bool has_ended = length == 0 || (length < 0 && errno != EAGAIN && errno != EINTR);
    const Clock::time_point now = Clock::now();
    const std::scoped_lock lock(mutex_);
    if (has_ended) {
      is_connected_ = false;
      answered_.notify_all();
      return;
    }
    if (length > 0) take_answer(State::decode(std::string(buffer.data(), length)), now);
    // One shipment at a time, so that events do not pile up before the supervisor's reports.
    if (!recorder_->is_on() || unanswered_ > 0 || now - shipped < kShipmentPeriod) continue;
    shipped = now;
    if (scheduler_ && !recorder_->is_full()) scheduler_->sample(*recorder_);
    ship();
  }
}

void WorkerTimeline::take_answer(const State& state, Clock::time_point now) {
  --unanswered_;
  if (state.sent == asked_) {
    answer_ = state;
    answer_time_ = now;
    answered_.notify_all();
  }
  if (!finder_ || state.id != timeline_.id) return;
  recorder_->set_room(state.room);
  if (finder_->add(time_of_stamp(state.sent), Duration(state.now), now))
    recorder_->move_origin(finder_->origin());
}

std::optional<WorkerTimeline::State> WorkerTimeline::ask(Lock& lock, std::string_view kind,
                                                         const std::string& text) {
  asked_ = stamp_now();
  answer_.reset();
  ++unanswered_;
  send(concat(kind, ' ', asked_, ' ', text));
  answered_.wait_for(lock, kPatienceWithLauncher, [this] { return answer_ || !is_connected_; });
  return answer_;
}

// A supervisor always reads, unless it has been stopped together with this process.
void WorkerTimeline::send(const std::string& message) {
  while (is_connected_ && ::send(socket_, message.data(), message.size(), MSG_NOSIGNAL) < 0) {
    pollfd room{socket_, POLLOUT, 0};
    is_connected_ = (errno == EAGAIN || errno == EINTR) &&
                    poll(&room, 1, static_cast<int>(kPatienceWithLauncher.count())) != 0;
  }
}

std::string WorkerTimeline::ping_text() const {
  return concat(timeline_.id, ' ', recorder_->is_full());
}

void WorkerTimeline::ship() {
  const std::string lines = recorder_->take();
  for (std::size_t done = 0; done < lines.size(); done += kPieceOfShipment)
    send("lines " + lines.substr(done, kPieceOfShipment));
  ++unanswered_;
  send(concat("ping ", stamp_now(), ' ', ping_text()));
}

int WorkerTimeline::begin_round(const Membership& membership) {
  Lock lock(mutex_);
  const Settings& settings = membership.settings;
  const std::optional<State> state =
      settings.timeline.empty()
          ? ask(lock, "ping", ping_text())
          : ask(lock, "want", request_for(settings.timeline, settings.timeline_max_bytes));
  if (state && state->error != 0) return state->error;
  if (state) follow(lock, *state);
  membership_ = membership;
  const Clock::time_point now = Clock::now();
  recorder_->mark({pause_name_, left_at_, now}, timeline::Args().add("round", round_));
  if (enlisted_at_ > left_at_ && assigned_at_ > enlisted_at_)
    recorder_->mark({"WAIT_FOR_ROUND", enlisted_at_, assigned_at_}, {});
  sync_begin_ = now;
  record_begin();
  return 0;
}

void WorkerTimeline::end_round(std::string_view reason) {
  const std::scoped_lock lock(mutex_);
  if (!membership_) return;
  record_end(reason);
  if (recorder_->is_on()) ship();
  membership_.reset();
  is_training_ = false;
  left_at_ = Clock::now();
  pause_name_ = reason == "error" ? "RECOVERY" : "CHANGE";
}

int WorkerTimeline::open(const std::string& path, std::size_t max_bytes) {
  Lock lock(mutex_);
  const std::optional<State> state = ask(lock, "open", request_for(path, max_bytes));
  return state ? state->error : ETIMEDOUT;
}

void WorkerTimeline::follow() {
  Lock lock(mutex_);
  const std::optional<State> state = ask(lock, "ping", ping_text());
  if (!state || state->id == timeline_.id) return;
  follow(lock, *state);
  if (membership_) record_begin();
}

void WorkerTimeline::close_old() {
  Lock lock(mutex_);
  ask(lock, "close", "");
}

void WorkerTimeline::follow(Lock& lock, const State& state) {
  if (state.id == timeline_.id) return;
  if (recorder_->is_on()) {
    if (membership_) record_end("stop");
    recorder_->stop("stop");
    ship();
  }
  finder_.reset();
  timeline_ = {};
  // Its answers also show that the last shipment has arrived.
  if (!find_origin(lock, state)) return;
  timeline_ = state;
  recorder_->start(finder_.value().origin(), state.room, {});
}

// False if that timeline is not running.
bool WorkerTimeline::find_origin(Lock& lock, const State& first) {
  timeline::OriginFinder finder;
  while (!finder.is_known()) {
    const std::optional<State> state = ask(lock, "ping", ping_text());
    if (!state || state->id == 0 || state->id != first.id) return false;
    finder.add(time_of_stamp(state->sent), Duration(state->now), answer_time_);
    finder.settle_if_possible(time_of_stamp(state->origin));  // On halayrun's machine, it is exact.
  }
  finder_ = finder;
  return true;
}

void WorkerTimeline::record_begin() {
  if (!recorder_->is_on() || !membership_) return;
  timeline::Args args = describe_process(*membership_);
  args.add("from_init", timeline_.from_init ? 1 : 0);
  args.add("round", round_).add("rank", membership_->place.rank);
  const bool has_waited = enlisted_at_ > left_at_;  // The first round's members do not enlist.
  args.add("waited_us", has_waited ? assigned_at_ - enlisted_at_ : Duration(0));
  recorder_->begin_round(args);
  scheduler_.emplace();
  if (membership_->tree.host_count() > 1) link_.emplace();
  timeline::start_stages(recorder_);
  const Clock::time_point now = Clock::now();
  if (is_training_) account_ = {now, now};
  ship();  // So that even a worker which is killed at once has its track.
}

void WorkerTimeline::record_end(std::string_view reason) {
  const Clock::time_point now = Clock::now();
  if (is_training_ && reason == "stop") keep(now);
  const std::int64_t steps = timeline::progress_now().steps;
  timeline::Args totals = with_account(timeline::stop_stages(*recorder_));
  if (account_) totals.add("steps_since_commit", steps - account_->kept_steps);
  if (link_) link_->describe(totals);
  recorder_->end_round(std::move(totals.add("reason", reason)));
  link_.reset();
  scheduler_.reset();
  account_.reset();
}

timeline::Args WorkerTimeline::with_account(timeline::Args args) const {
  if (!account_) return args;
  args.add("from_us", recorder_->timestamp(account_->from));
  args.add("kept_us", recorder_->timestamp(account_->kept));
  args.add("sync_us", account_->syncing).add("commit_us", account_->committing);
  return std::move(args.add("commits", account_->commits));
}

void WorkerTimeline::keep(Clock::time_point now) {
  if (!account_) return;
  account_->kept = now;
  account_->kept_steps = timeline::progress_now().steps;
}

void WorkerTimeline::note(Step step) {
  if (WorkerTimeline* own = instance()) own->take_step(step);
}

void WorkerTimeline::note_assigned(int round) {
  WorkerTimeline* own = instance();
  if (own == nullptr) return;
  const std::scoped_lock lock(own->mutex_);
  own->assigned_at_ = Clock::now();
  own->round_ = round;
}

void WorkerTimeline::take_step(Step step) {
  const std::scoped_lock lock(mutex_);
  const Clock::time_point now = Clock::now();
  switch (step) {
    case Step::Enlisted: enlisted_at_ = now; return;
    case Step::Entered: sync_begin_ = now; return;
    case Step::Resumed: record_sync(now); return;
    case Step::Voted: voted_at_ = now; return;
    case Step::Committed: record_commit(now); return;
    case Step::Finished:
      keep(now);
      is_training_ = false;
      return;
  }
}

void WorkerTimeline::record_sync(Clock::time_point now) {
  is_training_ = membership_.has_value();
  if (!is_training_ || !recorder_->is_on()) return;
  if (!account_) account_ = {sync_begin_, now};
  account_->syncing += now - sync_begin_;
  keep(now);
  recorder_->mark({"SYNC", sync_begin_, now}, with_account({}));
}

// The vote is an op like any other, and its wait belongs to the step.
void WorkerTimeline::record_commit(Clock::time_point now) {
  if (!account_) return;
  const Clock::time_point begin = std::max(voted_at_, account_->kept);
  account_->committing += now - begin;
  ++account_->commits;
  keep(now);
  recorder_->frequent_mark({"COMMIT", begin, now}, with_account({}));
}

}  // namespace halay
