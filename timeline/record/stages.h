#pragma once

// What the process's training loop is doing, for the timeline that started last. All functions are
// thread-safe, and do nothing while there is none or in the child of a fork.

#include <functional>
#include <memory>

#include "timeline/record/recorder.h"

namespace halay::timeline {

/// PlainUpdate is the step of an optimizer that is not Halay's. Its closure may run the model.
enum class Stage { Other, Forward, Backward, Synchronize, Update, PlainUpdate };

void start_stages(std::shared_ptr<Recorder> recorder);
/// Returns the loop's totals, which count on while the timeline is full.
Args stop_stages(const Recorder& recorder);
bool records_stages();

/// Hooks of the layer that can tell forward from backward. They are called under a lock, on any
/// thread.
struct Probe {
  void (*on_stage)(Stage stage);
  void (*on_span)(Time begin);    ///< One outside the model has ended on this thread.
  std::int64_t (*count_nodes)();  ///< Of autograd, that this thread has made.
};
void set_probe(const Probe& probe) noexcept;
bool has_probe();

/// Returns the stage before.
Stage enter_stage(Stage stage);

/// Only now is it known which of the earlier operators were the forward pass.
struct BackwardStart {
  std::optional<Time> forward;
  int threads = 0;
  std::int64_t gradient_bytes = 0;  ///< 0 if unknown.
  std::string place{};              ///< The script's file and line. Empty if unknown.
};
/// False if a backward is running already.
bool enter_backward(const BackwardStart& start);
void leave_backward();

/// Between these two, backward waits for the futures of ops, which no runtime sees as a wait.
/// If nothing is left of backward but that, it is the stage Synchronize.
void begin_future_wait(bool ends_backward);
void end_future_wait();

/// For an op with a future that is complete `now`: since when backward has waited for it, if at
/// all.
std::optional<Time> claim_future_wait(Time now);

/// The step of a plain optimizer, which ends the training step if a backward has run. False, and
/// not to be left, if it lies within another optimizer's step or within backward.
bool enter_plain_update();
void leave_plain_update();

/// torch.distributed has begun a collective, whose time this timeline cannot see.
void count_c10d_op();

/// Says that the program uses this part of torch.distributed. Each timeline records it once.
void note_c10d_use(std::string_view part);

/// Says which optimizer has the ops whose names end in `suffix`. Only the first call for a suffix
/// counts in each timeline, and only that one calls `describe`.
void note_optimizer(const std::string& suffix, const std::function<Args()>& describe);

/// Two ends with no backward between them count as one if either comes from an optimizer.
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
  std::int64_t changes = 0;  ///< Stages that have begun, and nodes that this thread has made.
};
Progress progress_now();

/// A user's span from `begin` until now.
void record_span(std::string_view name, const Progress& begin, Args args = {});

}  // namespace halay::timeline
