// Every member gets each member's block. The vote says whether some rank's outputs lie apart.

#include "runtime/collectives/blocks.h"

namespace halay {
namespace {

class AllgatherBlocksRules final : public BlockRules {
 public:
  void vote(const Request& request, Operation& operation) const override {
    const std::size_t bytes = operation.first.bytes;
    const auto lie_apart = [bytes](const Block& a, const Block& b) {
      return output_of(a) + bytes != output_of(b);
    };
    if (bytes == 0) return;
    if (!request.signature.counts.empty() || !request.signature.group.empty() ||
        std::ranges::adjacent_find(request.blocks, lie_apart) != request.blocks.end()) {
      operation.votes.assign(1, 1);
    }
  }

  std::span<const std::byte> outgoing(const Operation& operation, int /*member*/) const override {
    const Signature& s = operation.signature;
    const int own = operation.members->own;
    return {input_of(operation.blocks[own]), block_bytes(s, tensor_of(s, 0), own)};
  }

  Batch::Kind kind(const Group& /*members*/) const override { return Batch::Kind::Broadcast; }

  void add(Batch& batch, const AgreedTensor& op) const override {
    batch.kind =
        batch.lanes.empty() && op.rows.empty() ? Batch::Kind::Allgather : Batch::Kind::Broadcast;
    for_each_block(op, [&](const Block& block, int source, std::size_t bytes) {
      if (bytes == 0) return;
      batch.lane_from(source).append(source == op.members->own ? input_of(block) : nullptr,
                                     output_of(block), bytes);
    });
  }

 protected:
  Use use_of(const Request& request, const Group& members, std::size_t tensor,
             int member) const override {
    const bool moves =
        block_bytes(request.signature, tensor_of(request.signature, tensor), member) > 0;
    return {moves && member == members.own, moves};
  }
};

constexpr AllgatherBlocksRules kAllgatherBlocksRules;

}  // namespace

constinit const CollectiveRules& allgather_blocks_rules = kAllgatherBlocksRules;

}  // namespace halay
