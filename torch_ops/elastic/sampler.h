#pragma once

#include <halay/torch/elastic.h>

namespace halay::elastic {

/// The ranks take the epoch's order in turns, so the samples that they have recorded are always the
/// start of it. One number thus describes them, for any count of ranks.
struct Sampler::Shared {
  /// What a State keeps. It is the same on all ranks.
  struct Progress {
    std::uint64_t samples;
    std::uint64_t shuffles;
    std::uint64_t seed;
    std::uint64_t epoch = 0;
    std::uint64_t recorded = 0;
  };

  Progress progress;
  std::optional<std::vector<std::size_t>> shard{};  ///< Of the iteration that is under way.
  std::size_t handed_out = 0;                       ///< Of those.
};

}  // namespace halay::elastic
