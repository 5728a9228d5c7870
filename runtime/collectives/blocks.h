#pragma once

#include "runtime/collectives/rules.h"

namespace halay {

/// What the collectives share that read and write a Block for each member.
class BlockRules : public CollectiveRules {
 public:
  /// Throws InvalidArgument for bad counts.
  void check(const Request& request, const Group& members) const override;

  /// Throws InvalidArgument if a block lacks memory that the op would use.
  void check_blocks(const Request& request, const Group& members) const;

  void settle(Operation& operation) const override;

  std::span<const std::uint64_t> rows(const Operation& operation,
                                      std::size_t /*tensor*/) const override {
    return operation.votes;
  }

 protected:
  ~BlockRules() = default;

  struct Use {
    bool input, output;
  };

  /// Which memory of one of this rank's blocks the op needs.
  virtual Use use_of(const Request& request, const Group& members, std::size_t tensor,
                     int member) const = 0;

  /// The size of a member's block, as far as the signature tells it.
  static std::size_t block_bytes(const Signature& signature, const TensorView& tensor, int member) {
    return signature.counts.empty() ? tensor.bytes()
                                    : signature.counts[member] * size_of(tensor.dtype);
  }

  /// Calls `visit` with each of an op's blocks, its member and its bytes.
  static void for_each_block(const AgreedTensor& op, const auto& visit) {
    for (std::size_t i = 0; i < op.blocks.size(); ++i) {
      const auto member = static_cast<int>(i % op.members->size());
      visit(op.blocks[i], member,
            op.block_counts.empty() ? block_bytes(*op.signature, op.tensor, member)
                                    : op.block_counts[i] * size_of(op.tensor.dtype));
    }
  }

  static const std::byte* input_of(const Block& block) {
    return static_cast<const std::byte*>(block.input);
  }
  static std::byte* output_of(const Block& block) { return static_cast<std::byte*>(block.output); }

  /// For an Alltoall batch.
  static void exchange(Batch& batch, const AgreedTensor& op, int peer, std::size_t sent,
                       std::size_t received);
};

}  // namespace halay
