#pragma once

#include "runtime/collectives/rules.h"

namespace halay {

struct Fused {
  Batch batch;
  std::vector<std::size_t> positions;  ///< Of its tensors, in the round.
};

/// Makes a batch that has finished that of one tensor.
void fill_batch(Batch& batch, const AgreedTensor& op);

/// Packs the ops of one round into batches of at most `threshold` bytes; a larger op stays alone.
/// Reductions of one kind share a batch if their arithmetic is the same. The other collectives only
/// move bytes, so they share one whatever their dtypes and roots. All members of a set get the same
/// batches, and any two ranks get those that they share in the same order.
std::vector<Fused> fuse(std::span<const AgreedTensor> round, std::size_t threshold);

}  // namespace halay
