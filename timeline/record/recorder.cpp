#include "timeline/record/recorder.h"

#include <utility>

namespace halay::timeline {
namespace {

constexpr int kIdsOfARow = 1'000'000;
constexpr std::size_t kMostWaitRows = 1000, kMostDeviceRows = 100;
constexpr std::ptrdiff_t kBytesOfLastNotes = 640;
constexpr std::chrono::microseconds kWidestGapInWork{20};

// The first row that is free at that time, or else the number of a new one.
std::size_t find_free_row(const std::vector<Time>& rows, Time time) {
  return std::ranges::find_if(rows, [&](Time free) { return free <= time; }) - rows.begin();
}

}  // namespace

void Recorder::start(Time origin, std::size_t max_bytes, Args process) {
  const std::scoped_lock lock(mutex_);
  started_ = Time::clock::now();
  clock_ = TraceClock(origin);
  spans_ = dropped_ = 0;
  recorded_ = {};
  wait_rows_.assign(1, started_);
  device_rows_.clear();
  lines_.clear();
  process.add("name", label());
  process.add("halay_format", owner_ == Owner::Worker ? kElasticFormat : kFixedFormat);
  event('M', "process_name").end(process);
  event('M', "process_sort_index").end(Args().add("sort_index", pid_ - 1));
  name_row(kTraining, "training");
  name_row(kWaits, "blocked");
  name_row(kEngine, "engine");
  if (owner_ == Owner::Worker) name_row(kElastic, "elastic");
  room_ = static_cast<std::ptrdiff_t>(max_bytes) - std::ssize(lines_) - kBytesOfLastNotes;
  on_ = true;
}

void Recorder::stop(std::string_view reason, Args totals) {
  const std::scoped_lock lock(mutex_);
  if (!on_) return;
  flush_work();
  if (dropped_ > 1) add_note("EVENTS_DROPPED", Args().add("count", dropped_));
  add_note("TIMELINE_END", with_counts(totals.add("reason", reason)));
  on_ = false;
}

void Recorder::begin_round(const Args& args) {
  const std::scoped_lock lock(mutex_);
  if (!on_) return;
  recorded_ = {};
  device_rows_.clear();  // So that each round names its GPU.
  add_note("ROUND_BEGIN", with_counts(args));
}

void Recorder::end_round(Args totals) {
  const std::scoped_lock lock(mutex_);
  if (!on_) return;
  flush_work();
  if (dropped_ > 1) add_note("EVENTS_DROPPED", Args().add("count", dropped_));
  add_note("ROUND_END", with_counts(std::move(totals)));
}

void Recorder::mark(const Interval& interval, const Args& args) {
  const std::scoped_lock lock(mutex_);
  if (on_ && clock_.at(interval.end) > Nanoseconds(0))
    add_slice(kElastic, "elastic", interval, args);
}

void Recorder::frequent_mark(const Interval& interval, const Args& args) {
  const std::scoped_lock lock(mutex_);
  record(interval.begin, [&] { add_slice(kElastic, "elastic", interval, args); });
}

void Recorder::set_room(std::int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  room_ = bytes - std::ssize(lines_) - kBytesOfLastNotes;
}

void Recorder::move_origin(Time origin) {
  const std::scoped_lock lock(mutex_);
  if (on_ && dropped_ == 0) clock_.move_origin(origin, Time::clock::now());
}

Nanoseconds Recorder::timestamp(Time time) const {
  const std::scoped_lock lock(mutex_);
  return clock_.at(time);
}

// A trace that is full stays so, since later events would give a false picture with gaps.
template <typename Write>
bool Recorder::record(Time begin, Write write) {
  if (!on_ || begin < started_) return false;
  if (dropped_ > 0) {
    ++dropped_;
    return false;
  }
  const std::size_t before = lines_.size();
  write();
  room_ -= static_cast<std::ptrdiff_t>(lines_.size() - before);
  if (room_ >= 0) return lines_.size() > before;
  lines_.resize(before);
  add_note("EVENTS_DROPPED", Args().add("count", ++dropped_));  // In case no end comes.
  return false;
}

Args Recorder::with_counts(Args args) const {
  List counts;
  for (const std::int64_t count :
       {recorded_.stages, recorded_.waits, recorded_.tensors, recorded_.batches}) {
    counts.add(count);
  }
  return std::move(args.add("recorded", counts));
}

void Recorder::stage(const Interval& interval, const Args& args) {
  const std::scoped_lock lock(mutex_);
  const bool written = record(interval.begin, [&] {
    if (interval.name == "STEP" || interval.name == "BACKWARD") {
      add_slice(kTraining, "training", interval, with_counts(args));
    } else {
      add_slice(kTraining, "training", interval, args);
    }
  });
  if (written) ++recorded_.stages;
}

void Recorder::wait(const Interval& interval, const Args& args) {
  const std::scoped_lock lock(mutex_);
  const bool written = record(interval.begin, [&] {
    const std::size_t free = find_free_row(wait_rows_, interval.begin);
    if (free == kMostWaitRows) return;
    const int row = free == 0 ? kWaits : kMoreWaits + static_cast<int>(free) - 1;
    if (free == wait_rows_.size()) {
      wait_rows_.emplace_back();
      name_row(row, "blocked, another thread");
    }
    wait_rows_[free] = interval.end;
    add_slice(row, "blocked", interval, args);
  });
  if (written) ++recorded_.waits;
}

void Recorder::work(const Interval& interval, std::uint64_t batch) {
  const std::scoped_lock lock(mutex_);
  if (interval.end < worked_until_) return;
  const Time begin = std::max(interval.begin, std::exchange(worked_until_, interval.end));
  if (work_ && work_->batch == batch && work_->interval.name == interval.name &&
      interval.begin - work_->interval.end <= kWidestGapInWork) {
    work_->interval.end = interval.end;
    return;
  }
  flush_work();
  work_ = {{interval.name, begin, interval.end}, batch};
}

void Recorder::flush_work() {
  const std::optional<Work> work = std::exchange(work_, std::nullopt);
  if (!work) return;
  record(work->interval.begin, [&] {
    add_slice(kEngine, "engine", work->interval,
              Args().add("batch", static_cast<std::int64_t>(work->batch)));
  });
}

void Recorder::device_work(const Interval& interval, std::uint64_t batch, int index,
                           std::string_view uuid) {
  const std::scoped_lock lock(mutex_);
  record(interval.begin, [&] {
    const std::size_t free = find_free_row(device_rows_, interval.begin);
    if (free == kMostDeviceRows) return;
    const int row = free == 0 ? kDevice : kMoreDevices + static_cast<int>(free) - 1;
    if (free == device_rows_.size()) {
      device_rows_.emplace_back();
      name_row(row, "GPU " + std::to_string(index) + (free == 0 ? "" : ", another group"),
               Args().add("uuid", uuid));
    }
    device_rows_[free] = interval.end;
    add_slice(row, "gpu", interval, Args().add("batch", static_cast<std::int64_t>(batch)));
  });
}

bool Recorder::span(std::string_view category, const Interval& interval, Args args,
                    std::initializer_list<Interval> phases) {
  const std::scoped_lock lock(mutex_);
  const bool written = record(interval.begin, [&] {
    const auto edge = [&, id = ++spans_](char phase, std::string_view name, Time time) {
      return event(phase, name).add("cat", category).add_local_id(id).add("ts", clock_.at(time));
    };
    args.add("duration_us", clock_.at(interval.end) - clock_.at(interval.begin));
    edge('b', interval.name, interval.begin).end(args);
    for (const Interval& phase : phases) {
      if (phase.end <= phase.begin) continue;
      edge('b', phase.name, phase.begin).end();
      edge('e', phase.name, phase.end).end();
    }
    edge('e', interval.name, interval.end).end();
  });
  if (written && category == "tensor") ++recorded_.tensors;
  if (written && category == "batch") ++recorded_.batches;
  return interval.begin >= started_;
}

void Recorder::add_bytes_in_flight(std::int64_t queued, std::int64_t moving) {
  const std::scoped_lock lock(mutex_);
  queued_bytes_ += queued;
  moving_bytes_ += moving;
  const Time now = Time::clock::now();
  record(now, [&] {
    event('C', "BYTES_IN_FLIGHT")
        .add("ts", clock_.at(now))
        .end(Args().add("queued", queued_bytes_).add("moving", moving_bytes_));
  });
}

void Recorder::counter(std::string_view name, const Args& series) {
  const std::scoped_lock lock(mutex_);
  const Time now = Time::clock::now();
  record(now, [&] { event('C', name).add("ts", clock_.at(now)).end(series); });
}

void Recorder::instant(std::string_view name, const Args& args) {
  const std::scoped_lock lock(mutex_);
  record(Time::clock::now(), [&] { add_note(name, args); });
}

bool Recorder::is_full() const {
  const std::scoped_lock lock(mutex_);
  return dropped_ > 0;
}

std::string Recorder::take() {
  const std::scoped_lock lock(mutex_);
  flush_work();
  std::string lines = lines_;  // A copy, so that lines_ keeps its allocation.
  lines_.clear();
  return lines;
}

Event Recorder::event(char phase, std::string_view name, int row) {
  return {lines_, phase, name, pid_, row * kIdsOfARow + pid_};
}

std::string Recorder::label() const {
  return (owner_ == Owner::Worker ? "worker " : "rank ") + std::to_string(pid_ - 1);
}

void Recorder::name_row(int row, std::string_view name, Args args) {
  // With the rank, since a row that is pinned in Perfetto stands apart from its process.
  args.add("name", (label() + ": ").append(name));
  event('M', "thread_name", row).end(args);
}

void Recorder::add_slice(int row, std::string_view category, const Interval& interval,
                         const Args& args) {
  const Nanoseconds begin = clock_.at(interval.begin), end = clock_.at(interval.end);
  event('X', interval.name, row)
      .add("cat", category)
      .add("ts", begin)
      .add("dur", end - begin)
      .end(args);
}

void Recorder::add_note(std::string_view name, const Args& args) {
  event('i', name).add("s", "p").add("ts", clock_.at(Time::clock::now())).end(args);
}

}  // namespace halay::timeline
