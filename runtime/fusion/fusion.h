#pragma once

#include <halay/runtime.h>

#include <span>

#include "runtime/fusion/batch.h"

namespace halay {

/// An op that all ranks have agreed to run.
struct Agreed {
  const Signature* signature;
  const std::byte* input;
  std::byte* output;
  std::size_t bytes;                    ///< Of the output. Not 0.
  std::span<const std::uint64_t> rows;  ///< Allgather: each rank's first dimension.
  std::span<const Part> parts{};        ///< Allreduce: if any, instead of `input` and `output`.
};

struct Fused {
  Batch batch;
  std::vector<std::size_t> members;  ///< Positions in the round.
};

/// Packs the ops of one round into batches of at most `threshold` bytes; a larger op stays alone.
/// Reductions share a batch if their arithmetic is the same. Broadcasts and allgathers only move
/// bytes, so they share one whatever their dtypes and roots. All ranks get the same batches.
std::vector<Fused> fuse(std::span<const Agreed> round, int rank, int size, std::size_t threshold);

}  // namespace halay
