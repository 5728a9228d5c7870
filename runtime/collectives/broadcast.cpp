// Every member gets the root's tensor.

#include "runtime/collectives/rules.h"

namespace halay {
namespace {

class BroadcastRules final : public CollectiveRules {
 public:
  std::span<const std::byte> outgoing(const Operation& operation, int member) const override {
    const Group& members = *operation.members;
    if (members.ranks[members.own] != operation.signature.root) return {};
    return CollectiveRules::outgoing(operation, member);
  }

  Batch::Kind kind(const Group& /*members*/) const override { return Batch::Kind::Broadcast; }

  void add(Batch& batch, const AgreedTensor& op) const override {
    const int source = op.members->position_of(op.signature->root);
    batch.kind = Batch::Kind::Broadcast;
    batch.lane_from(source).append(source == op.members->own ? op.input : nullptr, op.output,
                                   op.bytes);
  }
};

constexpr BroadcastRules kBroadcastRules;

}  // namespace

constinit const CollectiveRules& broadcast_rules = kBroadcastRules;

}  // namespace halay
