#pragma once

#include <halay/traits.h>

#include <span>

#include "runtime/collectives/operation.h"

namespace halay {

/// One tensor of an op that all members of its set have agreed to run.
struct AgreedTensor {
  const Signature* signature;
  const Group* members;
  TensorView tensor;
  const std::byte* input;
  std::byte* output;
  std::size_t bytes;  ///< What it counts for in a batch, which is the same on all ranks. Not 0.
  std::span<const std::uint64_t> rows;  ///< See CollectiveRules::rows().
  std::span<const Part> parts{};        ///< Allreduce: if any, instead of `input` and `output`.
  std::span<const Block> blocks{};
  std::span<const std::int64_t> block_counts{};  ///< If `blocks` has rows. See Request.
};

/// All that one collective does differently from the others, in the order in which an op needs it.
/// The negotiation, the fusion and the back ends treat them all alike.
class CollectiveRules {
 public:
  /// Throws InvalidArgument for arguments that only this collective has. The signature is valid.
  virtual void check(const Request& /*request*/, const Group& /*members*/) const {}

  /// The size of this rank's output, where that is known before the negotiation.
  virtual std::size_t output_bytes(const TensorView& input, const Group& /*members*/) const {
    return input.bytes();
  }

  /// Gives the op this rank's votes, which the negotiation combines with OR, and its splits.
  virtual void vote(const Request& /*request*/, Operation& /*operation*/) const {}

  /// What an op of one tensor gives to another member, before the negotiation. Unless its kind of
  /// batch scatters, that is the same for all.
  virtual std::span<const std::byte> outgoing(const Operation& operation, int /*member*/) const {
    return {operation.first.input, operation.first.bytes};
  }

  /// Why a decided op cannot do without the ranks that have joined, or nothing.
  virtual std::string problem_of_absence(const Operation& /*operation*/) const { return {}; }

  /// With blocks: in what the votes show the ranks to differ, or nothing.
  virtual std::string mismatch(const Operation& /*operation*/, const Tree& /*tree*/) const {
    return {};
  }

  /// Only with blocks, or where ranks may differ in their rows: works out the sizes, and gets the
  /// outputs.
  virtual void settle(Operation& /*operation*/) const {}

  /// Likewise: the rows that add() needs for one tensor of a settled op.
  virtual std::span<const std::uint64_t> rows(const Operation& /*operation*/,
                                              std::size_t /*tensor*/) const {
    return {};
  }

  /// The kind of batch that takes its tensors.
  virtual Batch::Kind kind(const Group& members) const = 0;

  virtual void add(Batch& batch, const AgreedTensor& tensor) const = 0;

  /// See Work::tally().
  virtual std::span<const std::uint64_t> tally(const Operation& operation) const {
    return operation.votes;
  }

 protected:
  ~CollectiveRules() = default;
};

/// Each is defined in the file of its name.
extern const CollectiveRules& allreduce_rules;
extern const CollectiveRules& broadcast_rules;
extern const CollectiveRules& allgather_rules;
extern const CollectiveRules& barrier_rules;
extern const CollectiveRules& alltoall_rules;
extern const CollectiveRules& reducescatter_rules;
extern const CollectiveRules& reduce_rules;
extern const CollectiveRules& allgather_blocks_rules;
extern const CollectiveRules& alltoall_blocks_rules;
extern const CollectiveRules& reducescatter_blocks_rules;
extern const CollectiveRules& gather_scatter_rules;

inline const CollectiveRules& rules_of(Collective collective) {
  switch (collective) {
    case Collective::Allreduce: return allreduce_rules;
    case Collective::Broadcast: return broadcast_rules;
    case Collective::Allgather:
    case Collective::BroadcastObject: return allgather_rules;
    case Collective::Alltoall: return alltoall_rules;
    case Collective::Reducescatter: return reducescatter_rules;
    case Collective::Reduce: return reduce_rules;
    case Collective::AllgatherBlocks: return allgather_blocks_rules;
    case Collective::AlltoallBlocks: return alltoall_blocks_rules;
    case Collective::ReducescatterBlocks: return reducescatter_blocks_rules;
    case Collective::Gather:
    case Collective::Scatter: return gather_scatter_rules;
    case Collective::Send:  // These two are not negotiated, and form no batch.
    case Collective::Receive:
    case Collective::Barrier:
    case Collective::Join: break;
  }
  return barrier_rules;
}

// What several collectives share.

/// Throws InvalidArgument, naming the op.
[[noreturn]] void refuse_request(const Request& request, const std::string& reason);

/// Each rank votes its rows into a word of its own for each tensor, so that all learn everybody's.
void vote_rows(const Request& request, Operation& operation);

/// Gets the output of one tensor from its caller. Throws Aborted if there is none.
void allocate_output(Operation& operation, std::size_t tensor, std::size_t bytes);

}  // namespace halay
