#pragma once

// What the process's training loop is doing, for the timeline that started last. All functions are
// thread-safe, and do nothing while there is none or in the child of a fork.

#include <memory>

#include "timeline/recorder.h"

namespace halay::timeline {

enum class Stage { Other, Forward, Backward, Synchronize, Update };

void start_stages(std::shared_ptr<Recorder> recorder);
void stop_stages(const Recorder& recorder);
bool records_stages();

/// Whoever can tell forward from backward hears of each new stage, under a lock, on any thread.
using Probe = void (*)(Stage stage);
void set_probe(Probe probe);
bool has_probe();

/// Returns the stage before. `threads` compute in the new one, if that is known.
Stage enter_stage(Stage stage, int threads = 0);

/// The same, only if the loop is in the stage `from`.
bool change_stage(Stage from, Stage to, int threads = 0);

/// An optimizer's step ends none if another optimizer's has, and no backward has run since.
enum class StepEnd { Marked, ByOptimizer };
void end_step(StepEnd end);

/// A stage that lasts as long as this object. Only an update goes on after it.
class InStage {
 public:
  explicit InStage(Stage stage) : before_(enter_stage(stage)) {}
  InStage(const InStage&) = delete;
  InStage& operator=(const InStage&) = delete;
  ~InStage() { enter_stage(before_ == Stage::Update ? before_ : Stage::Other); }

 private:
  Stage before_;
};

/// How far the loop has come.
struct Progress {
  Time time;
  std::int64_t steps = 0;
  Nanoseconds outside{0};  ///< In the stage Other.
};
Progress progress_now();

/// A user's span from `begin` until now.
void record_span(std::string_view name, const Progress& begin);

}  // namespace halay::timeline
