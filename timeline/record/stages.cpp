#include "timeline/record/stages.h"

#include <pthread.h>

#include <array>
#include <set>
#include <utility>

namespace halay::timeline {
namespace {

constexpr std::array<std::string_view, 6> kStageNames{"OTHER",       "FORWARD", "BACKWARD",
                                                      "SYNCHRONIZE", "UPDATE",  "UPDATE"};

std::atomic<bool> stages_on = false;
std::atomic<const Probe*> stage_probe = nullptr;

struct Loop {
  std::shared_ptr<Recorder> recorder;
  Stage stage = Stage::Other;
  Args stage_args{};
  Time begin = Time::clock::now();
  Time stage_begin{}, step_begin{};
  StepEnd last_end = StepEnd::Marked;
  std::int64_t stages = 0, steps = 0, epochs = 0, epoch_steps = 0;
  std::int64_t backwards = 0, backwards_before_step = 0;
  std::int64_t c10d_ops = 0;           // In this stage.
  std::set<std::string> optimizers{};  // The suffixes that have been named.
  std::set<std::string, std::less<>> c10d_uses{};
  bool is_in_plain_update = false;
  std::optional<Time> future_wait{};  // The part since then belongs to no op yet.

  Progress progress() const {
    const Probe* probe = stage_probe;
    return {Time::clock::now(), steps, stages + (probe != nullptr ? probe->count_nodes() : 0)};
  }

  void close_stage(Time end = Time::clock::now()) {
    end = std::max(end, stage_begin);
    if (c10d_ops > 0) stage_args.add("c10d_ops", std::exchange(c10d_ops, 0));
    recorder->stage({kStageNames[static_cast<int>(stage)], std::exchange(stage_begin, end), end},
                    std::exchange(stage_args, {}));
  }

  void open_stage(Stage next) {
    stage = next;
    ++stages;
    if (const Probe* probe = stage_probe) probe->on_stage(stage);
  }

  // Of two slices that begin together, Perfetto puts the one that was written first on top.
  void open_step(Time begin) {
    step_begin = begin;
    stage_begin = begin + Nanoseconds(1);
    backwards_before_step = backwards;
    open_stage(Stage::Other);
  }

  void close_step(StepEnd end) {
    last_end = end;
    close_stage();
    recorder->stage({"STEP", step_begin, stage_begin}, Args().add("step", ++steps));
    open_step(stage_begin);
  }
};

struct SharedLoop {
  std::mutex mutex;
  Loop loop;
};

SharedLoop& shared_loop() {
  static auto* const instance = new SharedLoop;  // Never destroyed: exit handlers use it.
  return *instance;
}

template <typename Action>
void with_loop(Action action) {
  if (!records_stages()) return;
  const std::scoped_lock lock(shared_loop().mutex);
  if (shared_loop().loop.recorder) action(shared_loop().loop);
}

}  // namespace

void start_stages(std::shared_ptr<Recorder> recorder) {
  [[maybe_unused]] static const int hooked =
      pthread_atfork(nullptr, nullptr, [] { stages_on = false; });
  const std::scoped_lock lock(shared_loop().mutex);
  stages_on = true;
  shared_loop().loop = {.recorder = std::move(recorder)};
  shared_loop().loop.open_step(Time::clock::now());
}

Args stop_stages(const Recorder& recorder) {
  Args totals;
  with_loop([&](Loop& loop) {
    if (loop.recorder.get() != &recorder) return;
    loop.close_stage();
    loop.recorder = nullptr;
    stages_on = false;
    totals.add("steps", loop.steps).add("backwards", loop.backwards);
    totals.add("epochs", loop.epochs).add("epoch_steps", loop.epoch_steps);
  });
  return totals;
}

bool records_stages() {
  return stages_on.load(std::memory_order_relaxed);
}

void set_probe(const Probe& probe) noexcept {
  stage_probe = &probe;
}

bool has_probe() {
  return stage_probe != nullptr;
}

Stage enter_stage(Stage stage) {
  Stage before = Stage::Other;
  with_loop([&](Loop& loop) {
    before = loop.stage;
    if (before == stage) return;
    loop.close_stage();
    loop.open_stage(stage);
  });
  return before;
}

bool enter_backward(const BackwardStart& start) {
  bool entered = false;
  with_loop([&](Loop& loop) {
    if (loop.stage == Stage::Backward) return;
    if (start.forward && (loop.stage == Stage::Other || loop.stage == Stage::PlainUpdate)) {
      loop.close_stage(*start.forward);
      loop.stage = Stage::Forward;
    }
    loop.close_stage();
    loop.stage_args.add("threads", start.threads);
    if (start.gradient_bytes > 0) loop.stage_args.add("gradient_bytes", start.gradient_bytes);
    if (!start.place.empty()) loop.stage_args.add("place", start.place);
    loop.open_stage(Stage::Backward);
    ++loop.backwards;
    entered = true;
  });
  return entered;
}

void leave_backward() {
  with_loop([&](Loop& loop) {
    const bool synchronizes =
        std::exchange(loop.future_wait, std::nullopt) && loop.stage == Stage::Synchronize;
    if (loop.stage != Stage::Backward && !synchronizes) return;
    loop.close_stage();
    loop.open_stage(loop.is_in_plain_update ? Stage::PlainUpdate : Stage::Other);
  });
}

void begin_future_wait(bool ends_backward) {
  with_loop([&](Loop& loop) {
    if (loop.stage != Stage::Backward) return;
    if (ends_backward) {
      loop.close_stage();
      loop.open_stage(Stage::Synchronize);
    }
    loop.future_wait = Time::clock::now();
  });
}

void end_future_wait() {
  with_loop([](Loop& loop) {
    if (loop.stage == Stage::Backward) loop.future_wait.reset();
  });
}

std::optional<Time> claim_future_wait(Time now) {
  std::optional<Time> begin;
  with_loop([&](Loop& loop) {
    if (loop.future_wait && *loop.future_wait < now) begin = std::exchange(loop.future_wait, now);
  });
  return begin;
}

bool enter_plain_update() {
  bool entered = false;
  with_loop([&](Loop& loop) {
    if (loop.stage != Stage::Other || loop.is_in_plain_update) return;
    loop.close_stage();
    loop.open_stage(Stage::PlainUpdate);
    entered = loop.is_in_plain_update = true;
  });
  return entered;
}

void leave_plain_update() {
  with_loop([](Loop& loop) {
    if (!std::exchange(loop.is_in_plain_update, false) || loop.stage != Stage::PlainUpdate) return;
    if (loop.backwards > loop.backwards_before_step) {
      loop.close_step(StepEnd::ByOptimizer);
      return;
    }
    loop.close_stage();
    loop.open_stage(Stage::Other);
  });
}

void count_c10d_op() {
  with_loop([](Loop& loop) { ++loop.c10d_ops; });
}

void note_c10d_use(std::string_view part) {
  with_loop([&](Loop& loop) {
    if (loop.c10d_uses.contains(part)) return;
    loop.c10d_uses.emplace(part);
    loop.recorder->instant("TORCH_DISTRIBUTED", Args().add("uses", part));
  });
}

void note_optimizer(const std::string& suffix, const std::function<Args()>& describe) {
  std::shared_ptr<Recorder> recorder;
  with_loop([&](Loop& loop) {
    if (loop.optimizers.insert(suffix).second) recorder = loop.recorder;
  });
  // Outside the lock, since `describe` may wait for Python's.
  if (recorder) recorder->instant("OPTIMIZER", describe().add("suffix", suffix));
}

void end_step(StepEnd end) {
  with_loop([&](Loop& loop) {
    const bool repeats = loop.backwards > 0 && loop.backwards == loop.backwards_before_step;
    if (repeats && (end == StepEnd::ByOptimizer || loop.last_end == StepEnd::ByOptimizer)) return;
    loop.close_step(end);
  });
}

Progress progress_now() {
  Progress progress;
  with_loop([&](const Loop& loop) { progress = loop.progress(); });
  return progress;
}

void record_span(std::string_view name, const Progress& begin, Args args) {
  with_loop([&](Loop& loop) {
    const Progress end = loop.progress();
    // A worker's recorder outlasts the loop, whose counts start anew in each round.
    const bool is_of_this_loop = begin.time >= loop.begin;
    const std::int64_t steps = is_of_this_loop ? end.steps - begin.steps : 0;
    const bool outside =
        is_of_this_loop && end.changes == begin.changes && loop.stage == Stage::Other;
    if (!loop.recorder->span("user", {name, begin.time, end.time},
                             args.add("steps", steps).add("outside", outside ? 1 : 0)))
      return;
    if (const Probe* probe = stage_probe; probe != nullptr && outside) probe->on_span(begin.time);
    if (name != "epoch" || steps == 0) return;
    ++loop.epochs;
    loop.epoch_steps += steps;
  });
}

}  // namespace halay::timeline
