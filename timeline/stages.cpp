#include "timeline/stages.h"

#include <pthread.h>

#include <array>
#include <utility>

namespace halay::timeline {
namespace {

constexpr std::array<std::string_view, 5> kStageNames{"OTHER", "FORWARD", "BACKWARD", "SYNCHRONIZE",
                                                      "UPDATE"};

std::atomic<bool> stages_on = false;
std::atomic<Probe> stage_probe = nullptr;

struct Loop {
  std::shared_ptr<Recorder> recorder;
  Stage stage = Stage::Other;
  int threads = 0;
  Progress at_stage{};  // When it began.
  Time step_begin{};
  std::int64_t backwards = 0, backwards_before_step = 0;

  Progress progress() const {
    const Time now = std::max(Time::clock::now(), at_stage.time);
    const Nanoseconds more = stage == Stage::Other ? now - at_stage.time : Nanoseconds{0};
    return {now, at_stage.steps, at_stage.outside + more};
  }

  void close_stage() {
    const Progress begin = std::exchange(at_stage, progress());
    Args args;
    if (threads > 0) args.add("threads", threads);
    recorder->stage({kStageNames[static_cast<int>(stage)], begin.time, at_stage.time}, args);
  }

  // Of two slices that begin together, Perfetto puts the one that was written first on top.
  void open_step(Time begin) {
    step_begin = begin;
    at_stage.time = begin + Nanoseconds(1);
    backwards_before_step = backwards;
    open_stage(Stage::Other, 0);
  }

  void open_stage(Stage next, int compute_threads) {
    stage = next;
    threads = compute_threads;
    if (stage == Stage::Backward) ++backwards;
    if (const Probe probe = stage_probe) probe(stage);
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

void stop_stages(const Recorder& recorder) {
  with_loop([&](Loop& loop) {
    if (loop.recorder.get() != &recorder) return;
    loop.close_stage();
    loop.recorder = nullptr;
    stages_on = false;
  });
}

bool records_stages() {
  return stages_on.load(std::memory_order_relaxed);
}

void set_probe(Probe probe) {
  stage_probe = probe;
}

bool has_probe() {
  return stage_probe != nullptr;
}

Stage enter_stage(Stage stage, int threads) {
  Stage before = Stage::Other;
  with_loop([&](Loop& loop) {
    before = loop.stage;
    if (before == stage) return;
    loop.close_stage();
    loop.open_stage(stage, threads);
  });
  return before;
}

bool change_stage(Stage from, Stage to, int threads) {
  bool changed = false;
  with_loop([&](Loop& loop) {
    if (loop.stage != from) return;
    loop.close_stage();
    loop.open_stage(to, threads);
    changed = true;
  });
  return changed;
}

void end_step(StepEnd end) {
  with_loop([&](Loop& loop) {
    const bool repeats = loop.backwards > 0 && loop.backwards == loop.backwards_before_step;
    if (end == StepEnd::ByOptimizer && repeats) return;
    loop.close_stage();
    const Time now = loop.at_stage.time;
    loop.recorder->stage({"STEP", loop.step_begin, now}, Args().add("step", ++loop.at_stage.steps));
    loop.open_step(now);
  });
}

Progress progress_now() {
  Progress progress;
  with_loop([&](const Loop& loop) { progress = loop.progress(); });
  return progress;
}

void record_span(std::string_view name, const Progress& begin) {
  with_loop([&](const Loop& loop) {
    const Progress end = loop.progress();
    loop.recorder->span("user", {name, begin.time, end.time},
                        Args()
                            .add("steps", end.steps - begin.steps)
                            .add("outside_us", end.outside - begin.outside));
  });
}

}  // namespace halay::timeline
