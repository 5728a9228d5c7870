#pragma once

#include <halay/runtime.h>
#include <halay/traits.h>

#include <span>

#include "runtime/collectives/batch.h"
#include "runtime/core/group.h"

namespace halay {

/// An alltoall's rows, as one rank needs them: what it receives from each member, what it sends to
/// each, and then the most that any member sends to another.
struct Transfers {
  std::span<const std::uint64_t> words;

  std::span<const std::uint64_t> received() const { return words.first(words.size() / 2); }
  std::span<const std::uint64_t> sent() const {
    return words.subspan(words.size() / 2, words.size() / 2);
  }
  std::uint64_t most() const { return words.back(); }
};

/// One tensor of an op that all members of its set have agreed to run.
struct Agreed {
  const Signature* signature;
  const Group* team;
  TensorView tensor;
  const std::byte* input;
  std::byte* output;
  std::size_t bytes;  ///< What it counts for in a batch, which is the same on all ranks. Not 0.
  std::span<const std::uint64_t> rows;  ///< Each member's first dimension, or Transfers.
  std::span<const Part> parts{};        ///< Allreduce: if any, instead of `input` and `output`.
};

struct Fused {
  Batch batch;
  std::vector<std::size_t> members;  ///< Positions in the round.
};

/// Packs the ops of one round into batches of at most `threshold` bytes; a larger op stays alone.
/// Reductions of one kind share a batch if their arithmetic is the same. The other collectives only
/// move bytes, so they share one whatever their dtypes and roots. All members of a set get the same
/// batches, and any two ranks get those that they share in the same order.
std::vector<Fused> fuse(std::span<const Agreed> round, std::size_t threshold);

}  // namespace halay
