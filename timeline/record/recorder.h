#pragma once

#include <atomic>
#include <initializer_list>
#include <mutex>
#include <optional>
#include <vector>

#include "timeline/record/events.h"
#include "timeline/record/trace_clock.h"

namespace halay::timeline {

/// A named stretch of time.
struct Interval {
  std::string_view name;
  Time begin;
  Time end;
};

/// Turns one rank's events into lines of a Chrome trace, for a TraceFile on any rank. Only finished
/// spans are recorded, so any number of whole takes is a balanced trace. What began before start(),
/// or comes after stop(), is ignored. Thread-safe.
class Recorder {
 public:
  /// A worker of an elastic job keeps its recorder, whichever rank it has.
  enum class Owner { Rank, Worker };

  explicit Recorder(int number, Owner owner = Owner::Rank) : pid_(number + 1), owner_(owner) {}

  Owner owner() const { return owner_; }

  /// A hint, which saves callers their work while nothing is recorded.
  bool is_on() const { return on_.load(std::memory_order_relaxed); }

  /// Times count from `origin`. Events beyond `max_bytes` are dropped and counted.
  void start(Time origin, std::size_t max_bytes, Args process);
  void stop(std::string_view reason, Args totals = {});

  /// Each round of a worker counts its events anew. These two, and mark(), also work when it is
  /// full.
  void begin_round(const Args& args);
  void end_round(Args totals);

  /// Slices of a worker's row "elastic". They must nest, and may have begun before start().
  void mark(const Interval& interval, const Args& args);
  void frequent_mark(const Interval& interval, const Args& args);

  /// Replaces `max_bytes`: the next take() may have this many.
  void set_room(std::int64_t bytes);

  void move_origin(Time origin);
  Nanoseconds timestamp(Time time) const;

  /// Slices of the training loop. They must nest. Like the end, a STEP or BACKWARD says how many
  /// events have come before it, so that a reader can tell if some were filtered out.
  void stage(const Interval& interval, const Args& args);

  /// A wait for an op, on any thread, which has just ended.
  void wait(const Interval& interval, const Args& args);

  /// A number that no other batch of this rank has.
  std::uint64_t number_batch() { return ++batches_; }

  /// Work of the engine, one after another. What overlaps the slice before, as the work of several
  /// groups may, is cut off. Slices of the same name that nearly touch are merged.
  /// The name must stay valid.
  void work(const Interval& interval, std::uint64_t batch);

  /// Work of the rank's GPU. What overlaps, as the work of several groups may, gets further rows.
  void device_work(const Interval& interval, std::uint64_t batch, int index, std::string_view uuid);

  /// A span that may overlap others, with `phases` inside it, one after another. Phases that took
  /// no time are left out. `args` get its `duration_us`. False if it began before start().
  bool span(std::string_view category, const Interval& interval, Args args,
            std::initializer_list<Interval> phases = {});

  /// Changes the counter BYTES_IN_FLIGHT, which adds up all engines that share this recorder.
  void add_bytes_in_flight(std::int64_t queued, std::int64_t moving);

  void counter(std::string_view name, const Args& series);
  void instant(std::string_view name, const Args& args);

  bool is_full() const;

  /// The lines since the last call. Each starts with ",\n".
  std::string take();

 private:
  enum Row : int {
    kTraining,
    kWaits,
    kEngine,
    kDevice,
    kMoreWaits,
    kElastic = 1999,
    kMoreDevices = 2000
  };

  struct Work {
    Interval interval;
    std::uint64_t batch;
  };

  struct Counts {
    std::int64_t stages = 0, waits = 0, tensors = 0, batches = 0;
  };

  // False if nothing was written.
  template <typename Write>
  bool record(Time begin, Write write);
  Args with_counts(Args args) const;
  Event event(char phase, std::string_view name, int row = kTraining);
  void name_row(int row, std::string_view name, Args args = {});
  void add_slice(int row, std::string_view category, const Interval& interval, const Args& args);
  void add_note(std::string_view name, const Args& args);
  void flush_work();
  std::string label() const;

  const int pid_;  // Counts from 1, since Perfetto gives 0 a meaning of its own.
  const Owner owner_;
  std::atomic<bool> on_ = false;
  std::atomic<std::uint64_t> batches_ = 0;

  mutable std::mutex mutex_;  // Guards all below, and the changes of on_.
  Time started_;
  TraceClock clock_;
  std::ptrdiff_t room_ = 0;
  std::int64_t spans_ = 0;
  std::int64_t dropped_ = 0;
  Counts recorded_;
  std::vector<Time> wait_rows_, device_rows_;         // When each has become free.
  std::int64_t queued_bytes_ = 0, moving_bytes_ = 0;  // These also count while it is off.
  std::optional<Work> work_;                          // It may yet grow.
  Time worked_until_;
  std::string lines_;
};

}  // namespace halay::timeline
