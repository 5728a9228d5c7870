// A barrier and a join have only votes, so the negotiation is all that they need.

#include "runtime/collectives/rules.h"

namespace halay {
namespace {

class BarrierRules final : public CollectiveRules {
 public:
  // The shape makes ranks that give different numbers of votes a mismatch.
  void vote(const Request& request, Operation& operation) const override {
    if (traits_of(operation.signature.collective).paired) return;
    operation.signature.shape.assign(1, std::ssize(request.votes));
    operation.votes = request.votes;
  }

  // Without tensors, it never gets to a batch.
  Batch::Kind kind(const Group& /*members*/) const override { return Batch::Kind::Broadcast; }
  void add(Batch& /*batch*/, const AgreedTensor& /*op*/) const override {}
};

constexpr BarrierRules kBarrierRules;

}  // namespace

constinit const CollectiveRules& barrier_rules = kBarrierRules;

}  // namespace halay
