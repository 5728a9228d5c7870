#include "runtime/backends/net/net_backend.h"

#include <bit>

namespace halay {
namespace {

using enum BulkChannel::Tag;

bool has_one_source(const Batch& batch) {
  return batch.kind == Batch::Kind::Broadcast && batch.lanes.size() == 1;
}

}  // namespace

NetBackend::NetBackend(BulkChannel channel, std::vector<std::vector<int>> hosts, Reducer reducer,
                       std::size_t chunk_bytes)
    : channel_(std::move(channel)),
      rank_(channel_.rank()),
      size_(channel_.size()),
      hosts_(std::move(hosts)),
      place_in_ring_(size_),
      host_of_(size_),
      reducer_(reducer, rank_, size_),
      chunk_bytes_(chunk_bytes) {
  for (int host = 0; host < std::ssize(hosts_); ++host) {
    for (const int rank : hosts_[host]) {
      host_of_[rank] = host;
      place_in_ring_[rank] = static_cast<int>(ring_.size());
      ring_.push_back(rank);
    }
  }
  for (std::size_t i = 0; i < kSlots; ++i) slots_.emplace_back(channel_.transport());
}

bool NetBackend::progress() {
  const std::uint64_t before = posted_ + processed_ + finished_;
  if (!queue_.empty() && posted_ - finished_ < kSlots) post(slots_[posted_++ % kSlots]);
  if (Slot& slot = slots_[processed_ % kSlots]; processed_ < posted_ && slot.inputs.test()) {
    process(slot);
    ++processed_;
  }
  if (Slot& slot = slots_[finished_ % kSlots]; finished_ < processed_ && slot.rest.test()) {
    finish(slot);
    ++finished_;
  }
  return posted_ + processed_ + finished_ != before;
}

void NetBackend::post(Slot& slot) {
  slot.chunk = queue_.pop(chunk_bytes_ / queue_.front().lanes.size());
  Batch& batch = *slot.chunk.batch;
  const Phase phase(Phase::kPack, batch);
  if (batch.kind == Batch::Kind::Allreduce) {
    post_allreduce(slot);
  } else if (batch.scatters()) {
    post_scatter(slot);
  } else if (has_one_source(batch)) {
    post_broadcast(slot);
  } else {
    post_gather(slot);
  }
}

void NetBackend::process(Slot& slot) {
  switch (slot.chunk.batch->kind) {
    case Batch::Kind::Allreduce: reduce_slice(slot); break;
    case Batch::Kind::Reducescatter: reduce_rows(slot); break;
    case Batch::Kind::Alltoall: unpack_rows(slot); break;
    case Batch::Kind::Broadcast:
    case Batch::Kind::Allgather:
      for (const auto [to, at, bytes] : slot.forwards)
        channel_.send(slot.buffers->result.data() + at, bytes, to, kResult, slot.rest);
      slot.forwards.clear();
      break;
  }
}

void NetBackend::finish(Slot& slot) {
  Batch& batch = *slot.chunk.batch;
  const Range range = slot.chunk.range;
  const std::byte* result = slot.buffers->result.data();
  if (batch.kind == Batch::Kind::Allreduce) {
    const Phase phase(Phase::kUnpack, batch);
    for (int peer = 0; peer < size_; ++peer) {
      const Range slice = range.slice(peer, size_);
      if (peer != rank_) unpack(batch.lanes.front(), slice, result + (slice.begin - range.begin));
    }
  } else if (!batch.scatters()) {
    const Phase phase(Phase::kUnpack, batch);
    for (const Lane& lane : batch.lanes) {
      if (lane.source != rank_) unpack(lane, range, result);
      result += range.within(lane).size();
    }
  }
  if (slot.chunk.last) batch.state = Batch::State::Finished;
}

void NetBackend::post_allreduce(Slot& slot) {
  const Range range = slot.chunk.range;
  const std::size_t own_bytes = range.slice(rank_, size_).size();
  std::byte* sent = room_in(slot.buffers->sent, range.size());
  std::byte* received = room_in(slot.buffers->received, own_bytes * size_);
  std::byte* result = room_in(slot.buffers->result, range.size());
  // Each rank starts with its next neighbour, so that no rank is everybody's first target.
  for (int step = 1; step < size_; ++step) {
    const int peer = (rank_ + step) % size_;
    const Range slice = range.slice(peer, size_);
    const std::size_t at = slice.begin - range.begin;
    channel_.receive(received + peer * own_bytes, own_bytes, peer, kInput, slot.inputs);
    channel_.receive(result + at, slice.size(), peer, kResult, slot.rest);
    pack(slot.chunk.batch->lanes.front(), slice, sent + at);
    channel_.send(sent + at, slice.size(), peer, kInput, slot.rest);
  }
}

void NetBackend::reduce_slice(Slot& slot) {
  Batch& batch = *slot.chunk.batch;
  const Range own = slot.chunk.range.slice(rank_, size_);
  if (own.size() == 0) return;
  const Phase phase("MPI_ALLREDUCE", batch);
  std::byte* result = slot.buffers->result.data() + (own.begin - slot.chunk.range.begin);
  for (int peer = 0; peer < size_; ++peer) {
    reducer_.set_source(peer, slot.buffers->received.data() + peer * own.size());
  }
  reducer_.run(batch.reduction, batch.lanes.front(), own, RangeReducer::Into::Both, result);
  for (int step = 1; step < size_; ++step) {
    channel_.send(result, own.size(), (rank_ + step) % size_, kResult, slot.rest);
  }
}

void NetBackend::post_scatter(Slot& slot) {
  const Batch& batch = *slot.chunk.batch;
  const Range range = slot.chunk.range;
  std::byte* sent = room_in(slot.buffers->sent, range.size() * size_);
  std::byte* received = room_in(slot.buffers->received, range.size() * size_);
  for (int step = 1; step < size_; ++step) {
    const int peer = (rank_ + step) % size_;
    const std::size_t at = peer * range.size();
    const Lane& incoming = batch.reduces() ? batch.lanes[rank_] : batch.incoming[peer];
    channel_.receive(received + at, range.within(incoming).size(), peer, kInput, slot.inputs);
    pack(batch.lanes[peer], range, sent + at);
    channel_.send(sent + at, range.within(batch.lanes[peer]).size(), peer, kInput, slot.rest);
    if (range.within(incoming).size() > 0) report_pace(peer, slot);
    if (range.within(batch.lanes[peer]).size() > 0) await_pace(peer, slot);
  }
}

void NetBackend::reduce_rows(Slot& slot) {
  Batch& batch = *slot.chunk.batch;
  const Range range = slot.chunk.range;
  const Phase phase("MPI_REDUCESCATTER", batch);
  for (int peer = 0; peer < size_; ++peer) {
    reducer_.set_source(peer, slot.buffers->received.data() + peer * range.size());
  }
  reducer_.run(batch.reduction, batch.lanes[rank_], range, RangeReducer::Into::Outputs, nullptr);
}

void NetBackend::unpack_rows(Slot& slot) {
  Batch& batch = *slot.chunk.batch;
  const Range range = slot.chunk.range;
  const Phase phase(Phase::kUnpack, batch);
  for (int peer = 0; peer < size_; ++peer) {
    unpack(batch.incoming[peer], range, slot.buffers->received.data() + peer * range.size());
  }
  pass_through(batch.lanes[rank_], range);
}

void NetBackend::post_gather(Slot& slot) {
  const std::vector<Lane>& lanes = slot.chunk.batch->lanes;
  const Range range = slot.chunk.range;
  std::byte* part = room_in(slot.buffers->result, range.size() * lanes.size());
  for (const Lane& lane : lanes) {
    const std::size_t bytes = range.within(lane).size();
    if (bytes == 0) continue;
    const int relay = relay_of(lane.source, host_of_[rank_]);
    if (lane.source == rank_) {
      pack(lane, range, part);
      for (int step = 1; step < size_; ++step) {
        const int peer = (rank_ + step) % size_;
        if (host_of_[peer] != host_of_[rank_] && relay_of(rank_, host_of_[peer]) != peer) continue;
        channel_.send(part, bytes, peer, kInput, slot.rest);
        await_pace(peer, slot);
      }
      pass_through(lane, range);
    } else if (relay == rank_) {
      channel_.receive(part, bytes, lane.source, kInput, slot.inputs);
      report_pace(lane.source, slot);
      for (const int peer : hosts_[host_of_[rank_]]) {
        if (peer == rank_) continue;
        slot.forwards.push_back(
            {peer, static_cast<std::size_t>(part - slot.buffers->result.data()), bytes});
        await_pace(peer, slot);
      }
    } else {
      channel_.receive(part, bytes, relay, relay == lane.source ? kInput : kResult, slot.rest);
      report_pace(relay, slot);
    }
    part += bytes;
  }
}

void NetBackend::post_broadcast(Slot& slot) {
  const Lane& lane = slot.chunk.batch->lanes.front();
  const Range range = slot.chunk.range;
  // Places count around the ring from the source.
  const int first = place_in_ring_[lane.source];
  const int place = (place_in_ring_[rank_] + size_ - first) % size_;
  const auto rank_at = [&](int other) { return ring_[(first + other) % size_]; };

  // In a ring, the last rank waits for a chunk's time at each one before it. In a tree, the source
  // sends each chunk once for each level.
  const std::size_t chunks = (lane.bytes + chunk_bytes_ - 1) / chunk_bytes_;
  const auto levels = static_cast<std::size_t>(std::bit_width(size_ - 1U));
  int parent = place - 1;
  if (chunks + size_ - 2 < chunks * levels) {
    if (place + 1 < size_) slot.forwards.push_back({rank_at(place + 1), 0, range.size()});
  } else {
    const int span = place == 0 ? static_cast<int>(std::bit_ceil(0U + size_)) : place & -place;
    parent = place - span;
    for (int step = span / 2; step > 0; step /= 2) {
      if (place + step < size_) slot.forwards.push_back({rank_at(place + step), 0, range.size()});
    }
  }

  std::byte* result = room_in(slot.buffers->result, range.size());
  if (place == 0) {
    pack(lane, range, result);
    pass_through(lane, range);
  } else {
    channel_.receive(result, range.size(), rank_at(parent), kResult, slot.inputs);
  }
  if (place != 0) report_pace(rank_at(parent), slot);
  for (const Forward& forward : slot.forwards) await_pace(forward.to, slot);
}

// The rank that gives the others of `host` the lane of `source`. On its own host, that is the
// source.
int NetBackend::relay_of(int source, int host) const {
  const int local_rank = place_in_ring_[source] - place_in_ring_[hosts_[host_of_[source]].front()];
  return hosts_[host][local_rank % hosts_[host].size()];
}

}  // namespace halay
