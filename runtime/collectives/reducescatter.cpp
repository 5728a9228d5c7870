// Each member gets its share of the rows of the reduction of all members' tensors.

#include "runtime/collectives/rules.h"

namespace halay {
namespace {

std::size_t share_bytes(const TensorView& tensor, int member, int size) {
  return scattered_rows(tensor.shape[0], member, size) * tensor.row_bytes();
}

class ReducescatterRules final : public CollectiveRules {
 public:
  std::size_t output_bytes(const TensorView& input, const Group& members) const override {
    return share_bytes(input, members.own, members.size());
  }

  std::span<const std::byte> outgoing(const Operation& operation, int member) const override {
    const TensorView tensor = tensor_of(operation.signature, 0);
    const std::int64_t size = operation.members->size(), rows = tensor.shape[0];
    const std::int64_t first = rows / size * member + std::min<std::int64_t>(rows % size, member);
    return {operation.first.input + first * tensor.row_bytes(),
            share_bytes(tensor, member, operation.members->size())};
  }

  Batch::Kind kind(const Group& /*members*/) const override { return Batch::Kind::Reducescatter; }

  void add(Batch& batch, const AgreedTensor& op) const override {
    const std::byte* input = op.input;
    for (int peer = 0; peer < op.members->size(); ++peer) {
      const std::size_t bytes = share_bytes(op.tensor, peer, op.members->size());
      batch.lanes[peer].append(input, peer == op.members->own ? op.output : nullptr, bytes);
      input += bytes;
    }
    batch.fit_scatter_bytes();
  }
};

constexpr ReducescatterRules kReducescatterRules;

}  // namespace

constinit const CollectiveRules& reducescatter_rules = kReducescatterRules;

}  // namespace halay
