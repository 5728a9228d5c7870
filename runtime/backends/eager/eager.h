#pragma once

// A small op sends its input along with its negotiation. If all members did so, each has all that
// it needs when the op is decided, and finishes alone. Until then nothing is written to its
// buffers.

#include "runtime/backends/backend.h"
#include "runtime/backends/hierarchical/two_level_sum.h"
#include "runtime/backends/reduce/reducer.h"
#include "runtime/collectives/rules.h"

namespace halay {

/// Puts the op's input into its cargo, if the op is of a kind and a size for that. `job` has all
/// ranks.
void send_eagerly(Operation& operation, const Tree& job);

/// For a decided op.
inline bool is_eager(const Operation& operation) {
  return operation.cargo.eager_ranks == operation.members->size();
}

/// Computes the results of one process set's eager ops.
class EagerFinisher {
 public:
  /// `tree` is that of the members. Both must outlive it.
  EagerFinisher(const Group& members, const Tree& tree, Reducer reducer);

  /// `batch` has only the op whose cargo this is. With `in_two_levels`, a reduction gets the bits
  /// that the hierarchical back end would give it.
  void finish(const Batch& batch, const Cargo& cargo, bool in_two_levels);

 private:
  void copy_from(int source, const Lane& lane) const;
  const std::byte* input_of(int source, const Piece& piece) const;
  void reduce(const Reduction& reduction, const Piece& piece);
  void reduce_in_two_levels(const Reduction& reduction, const Piece& piece);

  const Group& members_;
  const Tree& tree_;
  Reducer reducer_;
  TwoLevelSum sum_;

  // These only lend finish() their room.
  std::vector<std::string_view> received_;  // By member.
  std::vector<const std::byte*> sources_;
  std::vector<std::byte> host_sums_;
};

}  // namespace halay
