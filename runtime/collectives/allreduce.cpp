// Every member gets the reduction of all members' tensors.

#include "runtime/collectives/rules.h"

namespace halay {
namespace {

class AllreduceRules final : public CollectiveRules {
 public:
  Batch::Kind kind(const Group& /*members*/) const override { return Batch::Kind::Allreduce; }

  void add(Batch& batch, const AgreedTensor& op) const override {
    batch.root.reset();
    Lane& lane = batch.lanes.front();
    if (op.parts.empty()) lane.append(op.input, op.output, op.bytes);
    for (const Part& part : op.parts) {
      lane.append(static_cast<const std::byte*>(part.input), static_cast<std::byte*>(part.output),
                  TensorView{op.tensor.dtype, part.shape}.bytes());
    }
  }
};

constexpr AllreduceRules kAllreduceRules;

}  // namespace

constinit const CollectiveRules& allreduce_rules = kAllreduceRules;

}  // namespace halay
