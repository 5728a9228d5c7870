#include "runtime/collectives/fusion.h"

#include <tuple>

namespace halay {
namespace {

// What the ops of a batch have in common.
struct FusionKey {
  const Group* members;
  DeviceKind device;
  Batch::Kind kind;
  Reduction reduction;
  const Signature* unfused;  // Of the one op that the batch is for, or null.

  bool operator==(const FusionKey&) const = default;
};

// The batch that still takes ops of one key.
struct OpenBatch {
  FusionKey key;
  std::size_t index;
  std::size_t bytes;
};

FusionKey fusion_key_of(const AgreedTensor& op) {
  const Signature& s = *op.signature;
  FusionKey key{
      op.members, s.device, rules_of(s.collective).kind(*op.members), {}, s.unfused ? &s : nullptr};
  if (traits_of(s.collective).reduces) {
    key.reduction = Reduction::of(s, op.tensor.dtype, op.members->size());
  }
  return key;
}

// Faster than comparing their keys.
bool are_fused_alike(const AgreedTensor& a, const AgreedTensor& b) {
  const auto fields = [](const AgreedTensor& op) {
    const Signature& s = *op.signature;
    return std::tie(s.collective, op.tensor.dtype, s.op, s.prescale, s.postscale, s.device,
                    op.members);
  };
  return fields(a) == fields(b) && !a.signature->unfused && !b.signature->unfused;
}

}  // namespace

void fill_batch(Batch& batch, const AgreedTensor& op) {
  const FusionKey key = fusion_key_of(op);
  batch.reuse(key.kind, op.members->size());
  batch.reduction = key.reduction;
  batch.recorder = nullptr;
  batch.started = {};
  rules_of(op.signature->collective).add(batch, op);
}

std::vector<Fused> fuse(std::span<const AgreedTensor> round, std::size_t threshold) {
  std::vector<Fused> batches;
  std::vector<OpenBatch> open;
  FusionKey key{};
  const CollectiveRules* rules = nullptr;
  auto target = open.end();
  for (std::size_t position = 0; position < round.size(); ++position) {
    const AgreedTensor& op = round[position];
    if (position == 0 || !are_fused_alike(op, round[position - 1])) {
      key = fusion_key_of(op);
      rules = &rules_of(op.signature->collective);
      target = std::ranges::find(open, key, &OpenBatch::key);
    }
    if (target == open.end() || target->bytes + op.bytes > threshold) {
      if (target == open.end()) target = open.emplace(target);
      *target = {key, batches.size(), 0};
      Batch& batch = batches.emplace_back().batch;
      batch.reduction = key.reduction;
      batch.lay_out(key.kind, op.members->size());
    }
    target->bytes += op.bytes;
    rules->add(batches[target->index].batch, op);
    batches[target->index].positions.push_back(position);
  }
  return batches;
}

}  // namespace halay
