// The root gets a block from each member, or each member gets one from the root.

#include "runtime/collectives/blocks.h"

namespace halay {
namespace {

class GatherScatterRules final : public BlockRules {
 public:
  std::span<const std::byte> outgoing(const Operation& operation, int member) const override {
    if (!use_with(operation.signature, *operation.members, member).input) return {};
    return {input_of(operation.blocks[member]), tensor_of(operation.signature, 0).bytes()};
  }

  Batch::Kind kind(const Group& /*members*/) const override { return Batch::Kind::Alltoall; }

  void add(Batch& batch, const AgreedTensor& op) const override {
    const std::size_t bytes = op.tensor.bytes();
    for (int peer = 0; peer < op.members->size(); ++peer) {
      const Use use = use_with(*op.signature, *op.members, peer);
      exchange(batch, op, peer, use.input ? bytes : 0, use.output ? bytes : 0);
    }
    batch.scatter_bytes += bytes;
  }

 protected:
  static Use use_with(const Signature& signature, const Group& members, int peer) {
    const int root = members.position_of(signature.root);
    if (signature.collective == Collective::Gather) return {peer == root, members.own == root};
    return {members.own == root, peer == root};
  }

  Use use_of(const Request& request, const Group& members, std::size_t tensor,
             int member) const override {
    if (tensor_of(request.signature, tensor).bytes() == 0) return {false, false};
    return use_with(request.signature, members, member);
  }
};

constexpr GatherScatterRules kGatherScatterRules;

}  // namespace

constinit const CollectiveRules& gather_scatter_rules = kGatherScatterRules;

}  // namespace halay
