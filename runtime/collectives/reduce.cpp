// The root gets the reduction of all members' tensors.

#include "runtime/collectives/rules.h"

namespace halay {
namespace {

class ReduceRules final : public CollectiveRules {
 public:
  std::span<const std::byte> outgoing(const Operation& operation, int member) const override {
    const Group& members = *operation.members;
    if (!reduce_needs_scratch(members.size()) && members.ranks[member] != operation.signature.root)
      return {};
    return CollectiveRules::outgoing(operation, member);
  }

  Batch::Kind kind(const Group& members) const override {
    return reduce_needs_scratch(members.size()) ? Batch::Kind::Allreduce
                                                : Batch::Kind::Reducescatter;
  }

  void add(Batch& batch, const AgreedTensor& op) const override {
    const int root = op.members->position_of(op.signature->root);
    if (!batch.scatters()) {
      if (batch.lanes.front().bytes == 0) batch.root = root;
      if (batch.root != root) batch.root.reset();
      batch.lanes.front().append(op.input, op.output, op.bytes);
      return;
    }
    batch.lanes[root].append(op.input, root == op.members->own ? op.output : nullptr, op.bytes);
    batch.fit_scatter_bytes();
  }
};

constexpr ReduceRules kReduceRules;

}  // namespace

constinit const CollectiveRules& reduce_rules = kReduceRules;

}  // namespace halay
