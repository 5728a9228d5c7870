#include "runtime/backends/hierarchical/hierarchical_backend.h"

namespace halay {
namespace {

void append_range(const Lane& from, Range range, Lane& to) {
  from.for_each(range.begin, range.end,
                [&](const Piece& piece) { to.append(piece.input, piece.output, piece.bytes); });
}

bool is_over(const Batch& step) {
  return step.state == Batch::State::Finished;
}

}  // namespace

HierarchicalBackend::HierarchicalBackend(WithinHost within_host, BulkChannel channel,
                                         const Tree& tree, Reducer reducer, std::size_t chunk_bytes)
    : channel_(std::move(channel)),
      routes_(tree),
      rank_(channel_.rank()),
      host_(tree.host_of(rank_)),
      sum_(tree),
      reducer_(reducer),
      chunk_bytes_(chunk_bytes),
      sources_(tree.host_count()),
      within_host_(std::move(within_host)) {
  for (std::size_t i = 0; i < kSlots; ++i) slots_.emplace_back(channel_.transport());
}

bool HierarchicalBackend::takes(const Batch& batch) const {
  if (batch.reduces() && !TwoLevelSum::suits(batch.reduction)) return false;
  if (!has_one_level()) return true;
  return batch.root || (batch.kind == Batch::Kind::Broadcast && batch.lanes.size() > 1);
}

bool HierarchicalBackend::progress() {
  constexpr int kRoundsPerCall = 8;
  int rounds = 0;
  while (rounds < kRoundsPerCall && advance()) ++rounds;
  return rounds > 0;
}

bool HierarchicalBackend::advance() {
  const auto count_steps = [this] { return started_ + sent_ + combined_ + delivered_ + finished_; };
  const std::uint64_t before = count_steps();
  if (!queue_.empty() && started_ - finished_ < kSlots) {
    slot_of(started_).number = started_;
    begin(slot_of(started_++));
  }
  bool moved = within_host_.collect->progress();
  if (sent_ < started_ && is_over(slot_of(sent_).local)) send_inputs(slot_of(sent_++));
  if (combined_ < sent_ && slot_of(combined_).inputs.test())
    combine_and_spread(slot_of(combined_++));
  if (delivered_ < combined_ && slot_of(delivered_).results.test()) deliver(slot_of(delivered_++));
  moved |= within_host_.deliver->progress();
  if (Slot& slot = slot_of(finished_);
      finished_ < delivered_ && is_over(slot.local) && slot.sends.test()) {
    if (slot.chunk.last) slot.chunk.batch->state = Batch::State::Finished;
    ++finished_;
  }
  return moved || count_steps() != before;
}

void HierarchicalBackend::begin(Slot& slot) {
  slot.chunk = queue_.pop(chunk_bytes_ / queue_.front().lanes.size());
  const Phase marks_the_start(Phase::kPack, *slot.chunk.batch, /*shown=*/false);
  slot.local.count_as(slot.batch());
  slot.local.state = Batch::State::Finished;
  slot.shares.clear();
  slot.carried.clear();
  if (slot.batch().kind == Batch::Kind::Alltoall) {
    begin_alltoall(slot);
    return;
  }
  lay_out(slot);
  post_receives(slot);
  if (slot.batch().reduces()) collect(slot);
}

void HierarchicalBackend::lay_out(Slot& slot) {
  routes_.divide(slot.chunk, slot.shares);
  std::size_t bytes = 0, row_bytes = 0;
  for (const Share& share : slot.shares) {
    if (routes_.carrier(slot.batch(), share, host_) != rank_) continue;
    slot.carried.push_back({share, bytes, row_bytes});
    bytes += share.range.size();
    if (share.owner == rank_) row_bytes += share.range.size() * tree_.host_count();
  }
  if (slot.batch().reduces()) {
    room_in(slot.buffers->inputs, bytes);
    room_in(slot.buffers->received, row_bytes);
  }
  room_in(slot.buffers->results, bytes);
}

// Whether the owner sends `share` to that host, which is not its own.
bool HierarchicalBackend::needs_result(const Batch& batch, const Share& share, int host) const {
  if (!batch.reduces()) return tree_.host_of(share.lane->source) != host;
  if (batch.scatters()) return tree_.host_of(share.target) == host;
  return !batch.root || tree_.host_of(*batch.root) == host;
}

void HierarchicalBackend::post_receives(Slot& slot) {
  const Batch& batch = slot.batch();
  for (const auto& [share, at, rows_at] : slot.carried) {
    const std::size_t bytes = share.range.size();
    if (share.owner != rank_) {
      if (needs_result(batch, share, host_))
        receive(slot, &slot.buffers->results[at], bytes, share.owner, BulkChannel::kResult);
    } else if (batch.reduces()) {
      std::byte* rows = &slot.buffers->received[rows_at];
      for (int host = 0; host < tree_.host_count(); ++host) {
        if (host == host_) continue;
        receive(slot, rows + host * bytes, bytes, routes_.carrier(batch, share, host),
                BulkChannel::kInput);
      }
    } else if (share.lane->source != rank_) {
      receive(slot, &slot.buffers->results[at], bytes, share.lane->source, BulkChannel::kInput);
    }
  }
}

void HierarchicalBackend::collect(Slot& slot) {
  Batch& step = slot.local;
  step.reuse(Batch::Kind::Reducescatter, static_cast<int>(local_ranks_.size()));
  step.reduction = sum_.within(host_, slot.batch().reduction);
  for (const Share& share : slot.shares) {
    const int carrier = routes_.carrier(slot.batch(), share, host_);
    Lane& lane = step.lanes[routes_.local_rank(carrier)];
    share.lane->for_each(share.range.begin, share.range.end, [&](const Piece& piece) {
      lane.append(piece.input, carrier == rank_ ? &slot.buffers->inputs[lane.bytes] : nullptr,
                  piece.bytes);
    });
  }
  step.fit_scatter_bytes();
  within_host_.collect->start(step);
}

void HierarchicalBackend::send_inputs(Slot& slot) {
  Batch& batch = *slot.chunk.batch;
  if (batch.kind == Batch::Kind::Alltoall) send_alltoall(slot);
  for (const auto& [share, at, rows_at] : slot.carried) {
    if (!batch.reduces() && share.lane->source != rank_) continue;
    std::byte* data = &(batch.reduces() ? slot.buffers->inputs : slot.buffers->results)[at];
    if (!batch.reduces()) {
      const Phase phase(Phase::kPack, batch);
      pack(*share.lane, share.range, data);
    }
    if (share.owner != rank_)
      send(slot, data, share.range.size(), share.owner, BulkChannel::kInput);
  }
}

void HierarchicalBackend::combine_and_spread(Slot& slot) {
  const Batch& batch = slot.batch();
  if (batch.kind == Batch::Kind::Alltoall) end_alltoall(slot);
  for (const Carried& carried : slot.carried) {
    const Share& share = carried.share;
    if (share.owner != rank_) continue;
    if (batch.reduces()) combine(slot, carried);
    // Each host starts with its next neighbour, so that none is everybody's first target.
    for (int step = 1; step < tree_.host_count(); ++step) {
      const int host = (host_ + step) % tree_.host_count();
      if (!needs_result(batch, share, host)) continue;
      send(slot, &slot.buffers->results[carried.at], share.range.size(),
           routes_.carrier(batch, share, host), BulkChannel::kResult);
    }
  }
}

void HierarchicalBackend::combine(Slot& slot, const Carried& own) {
  Batch& batch = *slot.chunk.batch;
  const Phase phase(batch.scatters() ? "MPI_REDUCESCATTER" : "MPI_ALLREDUCE", batch);
  const Range range = own.share.range;
  const auto reduce = [&](std::size_t offset, std::byte* output, std::size_t bytes) {
    for (int host = 0; host < tree_.host_count(); ++host) {
      sources_[host] = host == host_
                           ? &slot.buffers->inputs[own.at + offset]
                           : &slot.buffers->received[own.rows_at + host * range.size() + offset];
    }
    reducer_(sum_.between_hosts(batch.reduction), {.sources = sources_.data(),
                                                   .source_count = tree_.host_count(),
                                                   .weights = sum_.weights(batch.reduction),
                                                   .output = output,
                                                   .bytes = bytes});
  };
  if (own.share.target == rank_) {
    own.share.lane->for_each(range.begin, range.end,
                             [&](const Piece& p) { reduce(p.offset, p.output, p.bytes); });
  } else {
    reduce(0, &slot.buffers->results[own.at], range.size());
  }
}

void HierarchicalBackend::deliver(Slot& slot) {
  Batch& batch = *slot.chunk.batch;
  for (const auto& [share, at, rows_at] : slot.carried) {
    if (share.target != rank_ || share.owner == rank_) continue;
    const Phase phase(Phase::kUnpack, batch);
    unpack(*share.lane, share.range, &slot.buffers->results[at]);
  }
  if (batch.scatters() || (batch.root && tree_.host_of(*batch.root) != host_)) return;
  Batch& step = slot.local;
  step.reuse(Batch::Kind::Broadcast, static_cast<int>(local_ranks_.size()));
  for (const Share& share : slot.shares) {
    const int carrier = routes_.carrier(batch, share, host_);
    Lane& lane = step.lane_from(routes_.local_rank(carrier));
    share.lane->for_each(share.range.begin, share.range.end, [&](const Piece& piece) {
      // A source gives its tensor, so that it writes nothing where that is also its output.
      const bool is_source = !batch.reduces() && share.lane->source == rank_;
      const std::byte* input = is_source ? piece.input : nullptr;
      if (carrier == rank_ && !is_source) input = &slot.buffers->results[lane.bytes];
      lane.append(input, piece.output, piece.bytes);
    });
  }
  within_host_.deliver->start(step);
}

// The buffers have a row for each rank.
void HierarchicalBackend::begin_alltoall(Slot& slot) {
  const Batch& batch = slot.batch();
  const Range range = slot.chunk.range;
  std::byte* received = room_in(slot.buffers->received, range.size() * tree_.size());
  for (int peer = 0; peer < tree_.size(); ++peer) {
    if (tree_.host_of(peer) == host_) continue;
    receive(slot, received + peer * range.size(), range.within(batch.incoming[peer]).size(), peer,
            BulkChannel::kInput);
  }

  Batch& step = slot.local;
  step.reuse(Batch::Kind::Alltoall, static_cast<int>(local_ranks_.size()));
  step.scatter_bytes = range.size();
  for (const int peer : local_ranks_) {
    append_range(batch.lanes[peer], range, step.lanes[routes_.local_rank(peer)]);
    append_range(batch.incoming[peer], range, step.incoming[routes_.local_rank(peer)]);
  }
  within_host_.collect->start(step);
}

void HierarchicalBackend::send_alltoall(Slot& slot) {
  Batch& batch = *slot.chunk.batch;
  const Range range = slot.chunk.range;
  const Phase phase(Phase::kPack, batch);
  std::byte* rows = room_in(slot.buffers->inputs, range.size() * tree_.size());
  for (int step = 1; step < tree_.size(); ++step) {
    const int peer = (rank_ + step) % tree_.size();
    if (tree_.host_of(peer) == host_) continue;
    std::byte* row = rows + peer * range.size();
    pack(batch.lanes[peer], range, row);
    send(slot, row, range.within(batch.lanes[peer]).size(), peer, BulkChannel::kInput);
  }
}

void HierarchicalBackend::end_alltoall(Slot& slot) {
  Batch& batch = *slot.chunk.batch;
  const Range range = slot.chunk.range;
  const Phase phase(Phase::kUnpack, batch);
  for (int peer = 0; peer < tree_.size(); ++peer) {
    if (tree_.host_of(peer) == host_) continue;
    unpack(batch.incoming[peer], range, &slot.buffers->received[peer * range.size()]);
  }
}

void HierarchicalBackend::send(Slot& slot, const std::byte* data, std::size_t bytes, int to,
                               BulkChannel::Tag tag) {
  if (bytes == 0) return;
  channel_.send(data, bytes, to, tag, slot.sends);
  channel_.await_pace(slot.number, to, slot.sends);
}

void HierarchicalBackend::receive(Slot& slot, std::byte* data, std::size_t bytes, int from,
                                  BulkChannel::Tag tag) {
  if (bytes == 0) return;
  channel_.receive(data, bytes, from, tag, tag == BulkChannel::kInput ? slot.inputs : slot.results);
  channel_.report_pace(slot.number, from, slot.sends);
}

}  // namespace halay
