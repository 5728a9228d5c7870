#include "runtime/collectives/fusion.h"

#include <tuple>

namespace halay {
namespace {

// What the ops of a batch have in common.
struct Kind {
  const Group* team;
  DeviceKind device;
  bool scatters;
  std::optional<Reduction> reduction;
  const Signature* unfused;  // Of the one op that the batch is for, or null.

  bool operator==(const Kind&) const = default;
};

// The batch that still takes ops of one kind.
struct Open {
  Kind kind;
  std::size_t index;
  std::size_t bytes;
};

Kind kind_of(const Agreed& op) {
  const Signature& s = *op.signature;
  Kind kind{op.team, s.device,
            s.collective == Collective::Alltoall || s.collective == Collective::Reducescatter,
            std::nullopt, s.unfused ? &s : nullptr};
  if (traits_of(s.collective).reduces) {
    kind.reduction = Reduction::of(s, op.tensor.dtype, op.team->size());
  }
  return kind;
}

// Faster than comparing their kinds.
bool are_fused_alike(const Agreed& a, const Agreed& b) {
  const auto key = [](const Agreed& op) {
    const Signature& s = *op.signature;
    return std::tie(s.collective, op.tensor.dtype, s.op, s.prescale, s.postscale, s.device,
                    op.team);
  };
  return key(a) == key(b) && !a.signature->unfused && !b.signature->unfused;
}

Lane& lane_of(Batch& batch, int source) {
  const auto lane = std::ranges::lower_bound(batch.lanes, source, {}, &Lane::source);
  if (lane != batch.lanes.end() && lane->source == source) return *lane;
  return *batch.lanes.insert(lane, Lane{.source = source});
}

void add_allreduce(Batch& batch, const Agreed& op) {
  Lane& lane = lane_of(batch, 0);
  if (op.parts.empty()) lane.append(op.input, op.output, op.bytes);
  for (const Part& part : op.parts) {
    lane.append(static_cast<const std::byte*>(part.input), static_cast<std::byte*>(part.output),
                TensorView{op.tensor.dtype, part.shape}.bytes());
  }
}

void add_copy(Batch& batch, const Agreed& op, int source, std::size_t offset, std::size_t bytes) {
  if (bytes == 0) return;
  lane_of(batch, source)
      .append(source == op.team->own ? op.input : nullptr, op.output + offset, bytes);
}

void add_gather(Batch& batch, const Agreed& op) {
  const std::size_t row_bytes = op.tensor.row_bytes();
  std::size_t offset = 0;
  for (int source = 0; source < op.team->size(); ++source) {
    add_copy(batch, op, source, offset, op.rows[source] * row_bytes);
    offset += op.rows[source] * row_bytes;
  }
}

void add_alltoall(Batch& batch, const Agreed& op) {
  const Transfers rows{op.rows};
  const std::size_t row_bytes = op.tensor.row_bytes();
  const std::byte* input = op.input;
  std::byte* output = op.output;
  for (int peer = 0; peer < op.team->size(); ++peer) {
    const bool own = peer == op.team->own;
    batch.lanes[peer].append(input, own ? output : nullptr, rows.sent()[peer] * row_bytes);
    if (!own) batch.incoming[peer].append(nullptr, output, rows.received()[peer] * row_bytes);
    input += rows.sent()[peer] * row_bytes;
    output += rows.received()[peer] * row_bytes;
  }
  batch.scatter_bytes += rows.most() * row_bytes;
}

void add_reducescatter(Batch& batch, const Agreed& op) {
  const std::size_t row_bytes = op.tensor.row_bytes();
  const std::byte* input = op.input;
  for (int peer = 0; peer < op.team->size(); ++peer) {
    const std::size_t bytes = scattered_rows(op.tensor.shape[0], peer, op.team->size()) * row_bytes;
    batch.lanes[peer].append(input, peer == op.team->own ? op.output : nullptr, bytes);
    input += bytes;
  }
  batch.scatter_bytes = batch.lanes.front().bytes;
}

void add(Batch& batch, const Agreed& op) {
  batch.is_even_gather = op.signature->collective == Collective::Allgather && batch.lanes.empty() &&
                         std::ranges::count(op.rows, op.rows.front()) == std::ssize(op.rows);
  switch (op.signature->collective) {
    case Collective::Allreduce: return add_allreduce(batch, op);
    case Collective::Broadcast:
      return add_copy(batch, op, op.team->position_of(op.signature->root), 0, op.bytes);
    case Collective::Allgather:
    case Collective::BroadcastObject: return add_gather(batch, op);
    case Collective::Alltoall: return add_alltoall(batch, op);
    case Collective::Reducescatter: return add_reducescatter(batch, op);
    case Collective::Barrier:
    case Collective::Join: return;
  }
}

}  // namespace

std::vector<Fused> fuse(std::span<const Agreed> round, std::size_t threshold) {
  std::vector<Fused> batches;
  std::vector<Open> open;
  Kind kind{};
  auto target = open.end();
  for (std::size_t position = 0; position < round.size(); ++position) {
    const Agreed& op = round[position];
    if (position == 0 || !are_fused_alike(op, round[position - 1])) {
      kind = kind_of(op);
      target = std::ranges::find(open, kind, &Open::kind);
    }
    if (target == open.end() || target->bytes + op.bytes > threshold) {
      if (target == open.end()) target = open.emplace(target);
      *target = {kind, batches.size(), 0};
      Batch& batch = batches.emplace_back().batch;
      batch.reduction = kind.reduction;
      if (kind.scatters) batch.make_scatter(op.team->size());
    }
    target->bytes += op.bytes;
    add(batches[target->index].batch, op);
    batches[target->index].members.push_back(position);
  }
  return batches;
}

}  // namespace halay
