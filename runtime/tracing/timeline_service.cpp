#include "runtime/tracing/timeline_service.h"

#include <system_error>
#include <utility>

#include "runtime/core/log.h"
#include "runtime/core/supervisor_link.h"
#include "runtime/tracing/process_description.h"
#include "runtime/tracing/worker_timeline.h"
#include "support/text.h"
#include "support/thread.h"
#include "timeline/record/late_exit.h"
#include "timeline/record/stages.h"

namespace halay {
namespace {

std::int64_t count_of(Clock::time_point time) {
  return time.time_since_epoch().count();
}

Clock::time_point read_time(Reader& in) {
  return Clock::time_point(Clock::duration(in.get<std::int64_t>()));
}

std::unique_ptr<timeline::TraceFile> replace_file(std::unique_ptr<timeline::TraceFile> old,
                                                  const std::string& path, LogLevel level) {
  enter_background_thread("halay-timeline");
  old.reset();
  if (path.empty()) return nullptr;
  return std::make_unique<timeline::TraceFile>(path, [path, level](const std::string& reason) {
    log(level, LogLevel::Warning,
        concat("cannot write the timeline ", quote(path), ": ", reason,
               ". The job goes on without it."));
  });
}

}  // namespace

TimelineService::TimelineService(const Membership& membership,
                                 std::shared_ptr<timeline::Recorder> recorder, Send send)
    : membership_(membership), recorder_(std::move(recorder)), send_(std::move(send)) {}

template <typename... Values>
void TimelineService::tell(int to, const Values&... values) {
  std::string bytes = Writer().put(values...).take();
  if (to == membership_.place.rank) {
    own_mail_.push_back(std::move(bytes));
  } else {
    send_(to, bytes);
  }
}

void TimelineService::read_own_mail() {
  while (!own_mail_.empty()) {
    const std::string bytes = std::move(own_mail_.front());
    own_mail_.pop_front();
    handle(membership_.place.rank, bytes);
  }
}

void TimelineService::order(const TimelineCommand& order) {
  verdict_.reset();
  tell(0, Tag::Order, order.path, order.max_bytes, order.at_init);
  read_own_mail();
}

void TimelineService::receive(int from, std::string_view bytes) {
  handle(from, bytes);
  read_own_mail();
}

void TimelineService::handle(int from, std::string_view bytes) {
  Reader in(bytes);
  const auto tag = in.get<Tag>();
  if (finished_ && tag != Tag::Lines && tag != Tag::Full) return;
  switch (tag) {
    case Tag::Lines:
      if (file_) file_->append(in.get<std::string>());
      return;
    case Tag::Full:
      if (std::exchange(warned_, true)) return;
      return log(membership_.settings.log_level, LogLevel::Warning,
                 "the timeline is full, and drops further events. Record fewer steps with "
                 "start_timeline(), or raise HALAY_TIMELINE_MAX_BYTES.");
    case Tag::Order:
      in.fill(order_.path, order_.max_bytes, order_.at_init);
      orderer_ = from;
      starting_ = false;
      awaited_ = membership_.place.size;
      for (int rank = 0; rank < membership_.place.size; ++rank) tell(rank, Tag::Stop);
      return;
    case Tag::Stop:
      stop("stop");
      ship();
      return tell(0, Tag::Done);
    case Tag::Start: return receive_start(in);
    case Tag::Done: return count_done();
    case Tag::Verdict: verdict_ = in.get<int>(); return;
    case Tag::Ping:
      return tell(from, Tag::Pong, in.get<std::int64_t>(), (Clock::now() - origin_).count());
    case Tag::Pong: return receive_pong(in);
    case Tag::Origin: return receive_origin(in);
  }
}

void TimelineService::count_done() {
  if (--awaited_ > 0) return;
  if (starting_) {
    tell(orderer_, Tag::Verdict, 0);
    return;
  }
  next_file_ = std::async(std::launch::async, replace_file, std::move(file_), order_.path,
                          membership_.settings.log_level);
}

bool TimelineService::take_next_file() {
  if (finished_ || next_file_.wait_for(Duration(0)) != std::future_status::ready) return false;
  int error = 0;
  try {
    file_ = next_file_.get();
  } catch (const std::system_error& cause) {
    error = cause.code().value();
  }
  if (file_) {
    start_hosts();
  } else {
    tell(orderer_, Tag::Verdict, error);
  }
  read_own_mail();
  return true;
}

void TimelineService::start_hosts() {
  origin_ = Clock::now();
  starting_ = true;
  warned_ = false;
  awaited_ = membership_.place.size;
  std::error_code ignored;
  const std::string path = std::filesystem::absolute(order_.path, ignored);
  for (int host = 0; host < membership_.tree.host_count(); ++host) {
    tell(membership_.tree.ranks_of(host).front(), Tag::Start, order_.max_bytes, order_.at_init,
         path);
  }
}

void TimelineService::receive_start(Reader& in) {
  in.fill(order_.max_bytes, order_.at_init, file_path_);
  if (membership_.place.rank == 0) {
    spread_origin(origin_);
    return;
  }
  finder_.emplace();
  ping();
}

void TimelineService::ping() {
  pinging_ = true;
  tell(0, Tag::Ping, count_of(Clock::now()));
}

// A ping of an earlier timeline went before this rank's stop, so its answer came before the start.
void TimelineService::receive_pong(Reader& in) {
  pinging_ = false;
  if (!finder_) return;
  const Clock::time_point sent = read_time(in);
  if (finder_->add(sent, Duration(in.get<std::int64_t>()), Clock::now())) {
    spread_origin(finder_->origin());
  }
  if (!finder_->is_known()) ping();
}

void TimelineService::spread_origin(Clock::time_point origin) {
  const bool starts = !recorder_->is_on();
  for (const int rank :
       membership_.tree.ranks_of(membership_.tree.host_of(membership_.place.rank))) {
    tell(rank, Tag::Origin, count_of(origin), starts, order_.max_bytes, order_.at_init, file_path_);
  }
}

void TimelineService::receive_origin(Reader& in) {
  const Clock::time_point origin = read_time(in);
  if (!in.get<bool>()) {
    recorder_->move_origin(origin);
    return;
  }
  in.fill(order_.max_bytes, order_.at_init, file_path_);
  recorder_->start(origin, order_.max_bytes / membership_.place.size,
                   describe_process(membership_).add("from_init", order_.at_init ? 1 : 0));
  timeline::note_no_late_exit();
  if (is_supervised()) tell_launcher("traced");
  scheduler_.emplace();
  if (membership_.tree.host_count() > 1) link_.emplace();
  timeline::start_stages(recorder_);
  said_full_ = false;
  ship();  // So that even the shortest trace names its ranks.
  tell(0, Tag::Done);
}

void TimelineService::tick() {
  if (!recorder_->is_on() || timeline_of_worker(*recorder_) != nullptr) return;
  if (scheduler_ && !said_full_) scheduler_->sample(*recorder_);
  ship();
  if (finder_ && !pinging_ && !said_full_) ping();
  read_own_mail();
}

void TimelineService::stop(std::string_view reason) {
  if (recorder_->is_on() && reason != "error") {
    const Duration end = recorder_->timestamp(Clock::now());
    // Only the ranks of rank 0's machine are sure to see the same file under that path.
    if (is_supervised()) {
      tell_launcher("traced", concat(membership_.place.rank, ' ', end.count(), ' ', file_path_));
    } else if (membership_.machine == 0) {
      timeline::note_late_exit_in(file_path_, membership_.place.rank, end);
    }
  }
  timeline::Args totals = timeline::stop_stages(*recorder_);
  if (link_) link_->describe(totals);
  recorder_->stop(reason, std::move(totals));
  link_.reset();
  scheduler_.reset();
  finder_.reset();
}

void TimelineService::ship() {
  const std::string lines = recorder_->take();
  if (lines.empty()) return;
  tell(0, Tag::Lines, lines);
  if (recorder_->is_full() && !std::exchange(said_full_, true)) tell(0, Tag::Full);
}

void TimelineService::finish(std::string_view reason, bool send) {
  if (std::exchange(finished_, true)) return;
  if (WorkerTimeline* worker = timeline_of_worker(*recorder_)) {
    worker->end_round(reason);
    return;
  }
  stop(reason);
  if (send || membership_.place.rank == 0) ship();
  read_own_mail();
}

void TimelineService::close_file() {
  next_file_ = {};
  file_.reset();
}

}  // namespace halay
