#include "runtime/backends/net/net_backend.h"

namespace halay {
namespace {

// Each kind of message is sent and received in the order of the chunks, which pairs them up.
constexpr int kInputTag = 0;
constexpr int kResultTag = 1;
constexpr int kCheckpointTag = 2;

// Open MPI sends up to 64 KiB over TCP at once. A longer message first asks the receiver, and the
// answer queues behind the receiver's own data, which leaves a slow link idle a fifth of the time.
constexpr std::size_t kMessageBytes = std::size_t{63} << 10;

std::byte* room(std::vector<std::byte>& buffer, std::size_t bytes) {
  if (buffer.size() < bytes) buffer.resize(bytes);
  return buffer.data();
}

int neighbour(const mpi::Communicator& comm, const std::vector<int>& ring, int steps) {
  if (ring.empty()) return (comm.rank() + steps) % comm.size();
  return ring[(std::ranges::find(ring, comm.rank()) - ring.begin() + steps) % comm.size()];
}

}  // namespace

NetBackend::NetBackend(mpi::Communicator comm, const std::vector<int>& ring, Reducer reducer,
                       std::size_t chunk_bytes)
    : comm_(std::move(comm)),
      previous_(neighbour(comm_, ring, comm_.size() - 1)),
      next_(neighbour(comm_, ring, 1)),
      reducer_(reducer, comm_.rank(), comm_.size()),
      chunk_bytes_(chunk_bytes) {}

bool NetBackend::progress() {
  const std::uint64_t before = posted_ + reduced_ + finished_;
  if (!queue_.empty() && posted_ - finished_ < kSlots) {
    Slot& slot = slots_[posted_++ % kSlots];
    slot.chunk = queue_.pop(chunk_bytes_ / queue_.front().lanes.size());
    slot.inputs.clear();
    slot.rest.clear();
    Batch& batch = *slot.chunk.batch;
    const Phase phase(Phase::kPack, batch);
    batch.scatters()  ? post_scatter(slot)
    : batch.reduction ? post_reduction(slot)
                      : post_copy(slot);
  }
  if (Slot& slot = slots_[reduced_ % kSlots]; reduced_ < posted_ && mpi::test(slot.inputs)) {
    if (const Batch& batch = *slot.chunk.batch; batch.scatters()) {
      take_scattered(slot);
    } else if (batch.reduction) {
      reduce(slot, *batch.reduction);
    } else if (is_passed_on(batch)) {
      pass_on(slot);
    }
    ++reduced_;
  }
  if (Slot& slot = slots_[finished_ % kSlots]; finished_ < reduced_ && mpi::test(slot.rest)) {
    if (!slot.chunk.batch->scatters()) unpack_results(slot);
    if (slot.chunk.last) slot.chunk.batch->state = Batch::State::Finished;
    ++finished_;
  }
  return posted_ + reduced_ + finished_ != before;
}

void NetBackend::post_reduction(Slot& slot) {
  const int rank = comm_.rank(), size = comm_.size();
  const Range range = slot.chunk.range;
  const std::size_t own_bytes = range.slice(rank, size).size();
  std::byte* sent = room(slot.sent, range.size());
  std::byte* received = room(slot.received, own_bytes * size);
  std::byte* result = room(slot.result, range.size());
  // Each rank starts with its next neighbour, so that no rank is everybody's first target.
  for (int step = 1; step < size; ++step) {
    const int peer = (rank + step) % size;
    const Range slice = range.slice(peer, size);
    const std::size_t at = slice.begin - range.begin;
    receive(received + peer * own_bytes, own_bytes, peer, kInputTag, slot.inputs);
    receive(result + at, slice.size(), peer, kResultTag, slot.rest);
    pack(slot.chunk.batch->lanes.front(), slice, sent + at);
    send(sent + at, slice.size(), peer, kInputTag, slot);
  }
}

void NetBackend::reduce(Slot& slot, const Reduction& reduction) {
  const int rank = comm_.rank(), size = comm_.size();
  Batch& batch = *slot.chunk.batch;
  const Range own = slot.chunk.range.slice(rank, size);
  if (own.size() == 0) return;
  const Phase phase("MPI_ALLREDUCE", batch);
  std::byte* result = slot.result.data() + (own.begin - slot.chunk.range.begin);
  for (int peer = 0; peer < size; ++peer) {
    reducer_.set_source(peer, slot.received.data() + peer * own.size());
  }
  reducer_.run(reduction, batch.weights, batch.lanes.front(), own, RangeReducer::Into::Both,
               result);
  for (int step = 1; step < size; ++step) {
    send(result, own.size(), (rank + step) % size, kResultTag, slot);
  }
}

void NetBackend::post_scatter(Slot& slot) {
  const int rank = comm_.rank(), size = comm_.size();
  const Batch& batch = *slot.chunk.batch;
  const Range range = slot.chunk.range;
  std::byte* sent = room(slot.sent, range.size() * size);
  std::byte* received = room(slot.received, range.size() * size);
  for (int step = 1; step < size; ++step) {
    const int peer = (rank + step) % size;
    const std::size_t at = peer * range.size();
    const Lane& incoming = batch.reduction ? batch.lanes[rank] : batch.incoming[peer];
    receive(received + at, range.within(incoming).size(), peer, kInputTag, slot.inputs);
    pack(batch.lanes[peer], range, sent + at);
    send(sent + at, range.within(batch.lanes[peer]).size(), peer, kInputTag, slot);
  }
}

void NetBackend::take_scattered(Slot& slot) {
  Batch& batch = *slot.chunk.batch;
  const Range range = slot.chunk.range;
  const Lane& own = batch.lanes[comm_.rank()];
  const Phase phase(batch.reduction ? "MPI_REDUCESCATTER" : Phase::kUnpack, batch);
  for (int peer = 0; peer < comm_.size(); ++peer) {
    const std::byte* row = slot.received.data() + peer * range.size();
    batch.reduction ? reducer_.set_source(peer, row) : unpack(batch.incoming[peer], range, row);
  }
  if (!batch.reduction) return pass_through(own, range);
  reducer_.run(*batch.reduction, nullptr, own, range, RangeReducer::Into::Outputs, nullptr);
}

void NetBackend::post_copy(Slot& slot) {
  const std::vector<Lane>& lanes = slot.chunk.batch->lanes;
  slot.counts.assign(comm_.size(), 0);
  slot.offsets.assign(comm_.size(), 0);
  int total = 0;
  for (const Lane& lane : lanes) {
    slot.offsets[lane.source] = total;
    total += slot.counts[lane.source] = static_cast<int>(slot.chunk.range.within(lane).size());
  }
  std::byte* result = room(slot.result, total);
  for (const Lane& lane : lanes) {
    if (lane.source != comm_.rank()) continue;
    pack(lane, slot.chunk.range, result + slot.offsets[lane.source]);
    pass_through(lane, slot.chunk.range);
  }

  if (is_passed_on(*slot.chunk.batch)) {
    if (lanes.front().source == comm_.rank()) return;
    if (is_checkpoint(slot)) {
      mpi::check(MPI_Irecv(nullptr, 0, MPI_BYTE, previous_, kCheckpointTag, comm_.get(),
                           &slot.rest.emplace_back()),
                 "MPI_Irecv");
    }
    return receive(result, total, previous_, kResultTag, slot.inputs);
  }
  MPI_Request* request = &slot.rest.emplace_back();
  if (lanes.size() == 1) {
    mpi::check(MPI_Ibcast(result, total, MPI_BYTE, lanes.front().source, comm_.get(), request),
               "MPI_Ibcast");
  } else {
    mpi::check(MPI_Iallgatherv(MPI_IN_PLACE, 0, MPI_BYTE, result, slot.counts.data(),
                               slot.offsets.data(), MPI_BYTE, comm_.get(), request),
               "MPI_Iallgatherv");
  }
}

// The last rank of the ring waits for a chunk's time at each one before it. With fewer chunks than
// ranks, MPI's tree is faster.
bool NetBackend::is_passed_on(const Batch& batch) const {
  return !batch.reduction && batch.lanes.size() == 1 &&
         batch.lanes.front().bytes / chunk_bytes_ >= static_cast<std::size_t>(comm_.size());
}

// About each 16 MiB, and the first chunk of each batch.
bool NetBackend::is_checkpoint(const Slot& slot) const {
  return slot.chunk.range.begin % (std::size_t{16} << 20) < chunk_bytes_;
}

void NetBackend::pass_on(Slot& slot) {
  if (next_ == slot.chunk.batch->lanes.front().source) return;
  // Nothing else comes back, and MPI would store whatever a slow receiver is sent. So now and then
  // the chunk is only over once the receiver has got that far.
  if (is_checkpoint(slot)) {
    mpi::check(MPI_Issend(nullptr, 0, MPI_BYTE, next_, kCheckpointTag, comm_.get(),
                          &slot.rest.emplace_back()),
               "MPI_Issend");
  }
  send(slot.result.data(), slot.chunk.range.size(), next_, kResultTag, slot);
}

void NetBackend::unpack_results(Slot& slot) {
  Batch& batch = *slot.chunk.batch;
  const Range range = slot.chunk.range;
  const Phase phase(Phase::kUnpack, batch);
  if (batch.reduction) {
    for (int peer = 0; peer < comm_.size(); ++peer) {
      if (peer == comm_.rank()) continue;
      const Range slice = range.slice(peer, comm_.size());
      unpack(batch.lanes.front(), slice, slot.result.data() + (slice.begin - range.begin));
    }
  } else {
    for (const Lane& lane : batch.lanes) {
      if (lane.source == comm_.rank()) continue;
      unpack(lane, range, slot.result.data() + slot.offsets[lane.source]);
    }
  }
}

void NetBackend::send(const std::byte* data, std::size_t bytes, int to, int tag, Slot& slot) {
  for (std::size_t at = 0; at < bytes; at += kMessageBytes) {
    const auto count = static_cast<int>(std::min(bytes - at, kMessageBytes));
    mpi::check(
        MPI_Isend(data + at, count, MPI_BYTE, to, tag, comm_.get(), &slot.rest.emplace_back()),
        "MPI_Isend");
  }
}

void NetBackend::receive(std::byte* data, std::size_t bytes, int from, int tag,
                         std::vector<MPI_Request>& requests) {
  for (std::size_t at = 0; at < bytes; at += kMessageBytes) {
    const auto count = static_cast<int>(std::min(bytes - at, kMessageBytes));
    mpi::check(
        MPI_Irecv(data + at, count, MPI_BYTE, from, tag, comm_.get(), &requests.emplace_back()),
        "MPI_Irecv");
  }
}

}  // namespace halay
