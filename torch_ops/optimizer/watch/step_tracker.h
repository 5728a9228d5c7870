#pragma once

#include <cstdint>
#include <optional>

namespace halay::detail {

/// Tells whether an optimizer's step has yet to use what backward has left in one gradient.
///
/// Backward also leaves gradients that no step will use: a GAN's generator in the discriminator, or
/// the batches of an epoch that fill no accumulation. Those are known by the loop's habit, and
/// count as needed until that has been seen. Not thread-safe.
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

  /// A commit's gradient has come back. It puts no commit off until a pass adds to it.
  void note_put_back();

  /// The gradient is lost with its round, which says nothing about the loop.
  void note_loss();

  bool is_idle() const { return stage_ == Stage::Idle; }
  bool is_accumulating() const { return stage_ == Stage::Accumulating; }

  /// Whether a clearing would teach the habit.
  bool is_passed_over() const;

  /// Whether it has been passed over, and the loop clears such gradients and has used none so old.
  bool is_left_over() const;

  /// For a commit. A gradient that is still accumulating may await a step even if this says no,
  /// since the loop may break its habit.
  bool awaits_step();

 private:
  enum class Stage : std::uint8_t { Idle, Accumulating, Exchanged };
  /// A loop may only call synchronize(), and leave the step to another object.
  enum class Steps : std::uint8_t { Unknown, Seen, Elsewhere };

  std::uint64_t age() const;

  Stage stage_ = Stage::Idle;
  Steps steps_ = Steps::Unknown;
  std::uint64_t ticks_at_pass_ = 0;
  std::uint64_t cycles_at_start_ = 0;
  bool is_carried_ = false;  // Past another optimizer's step, into a further pass or a commit.
  bool has_met_commit_ = false;
  bool is_put_back_ = false;

  // Each habit is known once the loop has cleared that many more gradients of its kind.
  int passed_over_to_clear_ = 1;
  std::optional<int> committed_to_clear_ = 2;  // Empty once the loop has gone on with one.
  std::uint64_t greatest_age_ = 0;             // Of those that a step has used.
};

}  // namespace halay::detail
