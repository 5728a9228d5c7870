#include "runtime/fusion/fusion.h"

#include <numeric>
#include <tuple>

#include "runtime/negotiation/validation.h"

namespace halay {
namespace {

// The batch that still takes ops of one kind.
struct Open {
  DeviceKind device;
  int process_set;
  std::optional<Reduction> reduction;
  std::size_t index;
  std::size_t bytes;
};

bool are_fused_alike(const Signature& a, const Signature& b) {
  const auto rest = [](const Signature& s) {
    return std::tie(s.collective, s.dtype, s.op, s.prescale, s.postscale, s.device, s.process_set);
  };
  return rest(a) == rest(b);
}

Lane& lane_of(Batch& batch, int source) {
  const auto lane = std::ranges::lower_bound(batch.lanes, source, {}, &Lane::source);
  if (lane != batch.lanes.end() && lane->source == source) return *lane;
  return *batch.lanes.insert(lane, Lane{.source = source});
}

void add(Batch& batch, const Agreed& op, int rank) {
  batch.is_even_gather = op.signature->collective == Collective::Allgather && batch.lanes.empty() &&
                         std::ranges::count(op.rows, op.rows.front()) == std::ssize(op.rows);
  if (batch.reduction) {
    Lane& lane = lane_of(batch, 0);
    if (op.parts.empty()) lane.append(op.input, op.output, op.bytes);
    for (const Part& part : op.parts) {
      const std::size_t bytes = byte_count(op.signature->dtype, part.shape);
      if (bytes == 0) continue;
      lane.append(static_cast<const std::byte*>(part.input), static_cast<std::byte*>(part.output),
                  bytes);
    }
    return;
  }
  const auto copy = [&](int source, std::size_t offset, std::size_t bytes) {
    if (bytes == 0) return;
    lane_of(batch, source).append(source == rank ? op.input : nullptr, op.output + offset, bytes);
  };
  if (op.signature->collective == Collective::Broadcast) {
    return copy(op.signature->root, 0, op.bytes);
  }
  const std::size_t row_bytes = op.bytes / std::reduce(op.rows.begin(), op.rows.end());
  std::size_t offset = 0;
  for (std::size_t source = 0; source < op.rows.size(); ++source) {
    copy(static_cast<int>(source), offset, op.rows[source] * row_bytes);
    offset += op.rows[source] * row_bytes;
  }
}

}  // namespace

std::vector<Fused> fuse(std::span<const Agreed> round, int rank, int size, std::size_t threshold) {
  std::vector<Fused> batches;
  std::vector<Open> open;
  std::optional<Reduction> reduction;
  auto target = open.end();
  for (std::size_t position = 0; position < round.size(); ++position) {
    const Agreed& op = round[position];
    const Signature& signature = *op.signature;
    if (position == 0 || !are_fused_alike(signature, *round[position - 1].signature)) {
      reduction.reset();
      if (signature.collective == Collective::Allreduce) reduction = Reduction::of(signature, size);
      target = std::ranges::find_if(open, [&](const Open& o) {
        return o.reduction == reduction && o.device == signature.device &&
               o.process_set == signature.process_set;
      });
    }
    if (target == open.end() || target->bytes + op.bytes > threshold) {
      if (target == open.end()) target = open.emplace(target);
      *target = {signature.device, signature.process_set, reduction, batches.size(), 0};
      batches.emplace_back().batch.reduction = reduction;
    }
    target->bytes += op.bytes;
    add(batches[target->index].batch, op, rank);
    batches[target->index].members.push_back(position);
  }
  return batches;
}

}  // namespace halay
