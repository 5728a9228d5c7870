#pragma once

// Adasum's arithmetic, as far as CPUs and GPUs share it.
//
// The rule a (+) b = (1 - a.b / 2|a|^2) a + (1 - a.b / 2|b|^2) b is applied up a binary tree over
// the ranks. A run of ranks without a partner passes unchanged, so their number may be any. Every
// node of the tree is a weighted sum of the inputs, so only the weights are kept between levels,
// and nothing is rounded before the end.

#include "runtime/backends/reduce/exact.h"

namespace halay::adasum {

struct Dots {
  double ab = 0, aa = 0, bb = 0;
};

/// This rank's slice of one tensor, at one level of the tree.
struct Level {
  DataType dtype;
  std::byte* rows;     ///< The slice as each rank gave it. The result replaces the first.
  std::size_t stride;  ///< In bytes.
  std::size_t count;   ///< Elements in a row. May be 0.
  int ranks;
  int width;        ///< The ranks on each side of a pair. At the root, `ranks` or more.
  double* weights;  ///< One for each row.
  /// Each pair has this many partial Dots, so that a GPU's threads do not all add to one.
  int buckets;
  const Dots* below;  ///< Of the level below, summed over all ranks' slices.
  Dots* dots;         ///< Of this level. They start at zero.
  double prescale, postscale;

  HALAY_HOST_DEVICE int pairs() const { return (ranks + 2 * width - 1) / (2 * width); }
  HALAY_HOST_DEVICE bool is_root() const { return width >= ranks; }

  /// The first row of a side, or the end of the rows. Pair p has the sides 2p and 2p + 1.
  HALAY_HOST_DEVICE int first_row(int side) const {
    return side * width < ranks ? side * width : ranks;
  }
};

/// Brings one row's weight up from the level below.
HALAY_HOST_DEVICE inline void weigh(const Level& level, int row) {
  if (level.width == 1) {
    level.weights[row] = level.prescale;
    return;
  }
  const bool left = row % level.width < level.width / 2;
  double dot = 0, norm = 0;
  for (int bucket = 0; bucket < level.buckets; ++bucket) {
    const Dots& dots = level.below[row / level.width * level.buckets + bucket];
    dot += dots.ab;
    norm += left ? dots.aa : dots.bb;
  }
  constexpr double kLeastNorm = 0x1p-511;  // The square root of the least normal double.
  if (!(norm < kLeastNorm)) level.weights[row] *= 1 - dot / (2 * norm);
}

}  // namespace halay::adasum
