// Each member gets the reduction of the blocks that all members have for it.

#include "runtime/collectives/blocks.h"

namespace halay {
namespace {

class ReducescatterBlocksRules final : public BlockRules {
 public:
  std::span<const std::byte> outgoing(const Operation& operation, int member) const override {
    const Signature& s = operation.signature;
    return {input_of(operation.blocks[member]), block_bytes(s, tensor_of(s, 0), member)};
  }

  Batch::Kind kind(const Group& /*members*/) const override { return Batch::Kind::Reducescatter; }

  void add(Batch& batch, const AgreedTensor& op) const override {
    for_each_block(op, [&](const Block& block, int peer, std::size_t bytes) {
      batch.lanes[peer].append(input_of(block),
                               peer == op.members->own ? output_of(block) : nullptr, bytes);
    });
    batch.fit_scatter_bytes();
  }

 protected:
  Use use_of(const Request& request, const Group& members, std::size_t tensor,
             int member) const override {
    const bool moves =
        block_bytes(request.signature, tensor_of(request.signature, tensor), member) > 0;
    return {moves, moves && member == members.own};
  }
};

constexpr ReducescatterBlocksRules kReducescatterBlocksRules;

}  // namespace

constinit const CollectiveRules& reducescatter_blocks_rules = kReducescatterBlocksRules;

}  // namespace halay
