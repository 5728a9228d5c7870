#pragma once

#include <cstdint>

namespace halay::detail {

/// Tells whether an optimizer's step has yet to use what backward has left in one gradient.
///
/// Backward also leaves gradients that no step will use, as a GAN's generator does in the
/// discriminator. Those are known by the loop's habit: another optimizer steps, and they are then
/// cleared. Until that has been seen, they count as needed. Not thread-safe.
class StepTracker {
 public:
  /// After each exchange or step of any optimizer.
  static void tick();

  /// Rises whenever backward starts on a gradient anew.
  static std::uint64_t count_starts();

  void note_pass();
  void note_clearing();
  void note_exchange();
  void note_step();

  /// Whether a clearing would teach the habit.
  bool is_passed_over() const;

  /// For a commit.
  bool awaits_step();

 private:
  enum class Stage : std::uint8_t { Idle, Accumulating, Exchanged };
  /// A loop may only call synchronize(), and leave the step to another object.
  enum class Steps : std::uint8_t { Unknown, Seen, Elsewhere };

  Stage stage_ = Stage::Idle;
  Steps steps_ = Steps::Unknown;
  std::uint64_t ticks_at_pass_ = 0;
  bool is_carried_ = false;  // Past another optimizer's step, into a further pass or a commit.
  bool clears_passed_over_ = false;
};

}  // namespace halay::detail
