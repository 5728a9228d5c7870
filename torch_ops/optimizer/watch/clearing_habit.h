#pragma once

#include <cstdint>

namespace halay::detail {

/// Learns which gradients the loop clears unused right after a commit, by their number of passes.
///
/// A commit must not keep those. In `step(); commit(); zero_grad();`, a restart leaves the clearing
/// out, and the next step would use them. Not thread-safe.
class ClearingHabit {
 public:
  void note_pass();

  /// A commit, also one that is put off, has found passes that no step has used.
  void note_commit() { has_met_commit_ = true; }

  /// A step has used the gradient, or else it has been cleared.
  void note_end(bool was_used);

  /// The gradient's passes are lost or unknown, which says nothing about the loop.
  void note_loss();
  void note_put_back();

  /// Since the last pass.
  bool has_met_commit() const { return has_met_commit_; }

  /// Whether the loop has cleared such a gradient before, and has never gone on with one.
  bool expects_clearing() const;

  /// Whether the loop has gone on with this gradient although a clearing was expected.
  bool is_broken() const { return is_broken_; }

 private:
  static constexpr int kUncounted = 63;

  std::uint64_t bit() const { return std::uint64_t{1} << passes_; }

  int passes_ = 0;
  bool has_met_commit_ = false;
  bool is_broken_ = false;
  // A bit for each number of passes.
  std::uint64_t cleared_ = 0, needed_ = 1 | std::uint64_t{1} << kUncounted;
};

}  // namespace halay::detail
