#pragma once

#include <cstdint>

namespace halay::detail {

/// What a rank knows of a gradient at a commit. The greatest of the ranks' values decides, since a
/// rank without a pass of its own cannot tell a new gradient from an average that it has been sent.
enum class Need : std::uint8_t { NoValues, Unknown, Leftover, Needed };

constexpr bool is_kept(Need need) {
  return need == Need::Unknown || need == Need::Needed;
}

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

  /// A leftover is of a kind that the loop has cleared before, and has never gone on with. The
  /// number of passes tells kinds apart only once the loop has gone on with any.
  Need need() const;

  /// Whether the loop has gone on with this gradient although a clearing was expected.
  bool is_broken() const { return is_broken_; }

 private:
  static constexpr int kMostPasses = 62, kPutBack = 63;

  /// 0 if the passes are not known.
  std::uint64_t bit() const;

  int passes_ = 0;
  bool has_met_commit_ = false;
  bool is_broken_ = false;
  // A bit for each number of passes.
  std::uint64_t cleared_ = 0, needed_ = 0;
};

}  // namespace halay::detail
