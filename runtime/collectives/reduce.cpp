// The root gets the reduction of all members' tensors.

#include "runtime/collectives/rules.h"

namespace halay {
namespace {

class ReduceRules final : public CollectiveRules {
 public:
  Batch::Kind kind(const Group& members) const override {
    return reduce_needs_scratch(members.size()) ? Batch::Kind::Allreduce
                                                : Batch::Kind::Reducescatter;
  }

  void add(Batch& batch, const AgreedTensor& op) const override {
    if (!batch.scatters()) {
      batch.lanes.front().append(op.input, op.output, op.bytes);
      return;
    }
    const int root = op.members->position_of(op.signature->root);
    batch.lanes[root].append(op.input, root == op.members->own ? op.output : nullptr, op.bytes);
    batch.fit_scatter_bytes();
  }
};

constexpr ReduceRules kReduceRules;

}  // namespace

constinit const CollectiveRules& reduce_rules = kReduceRules;

}  // namespace halay
