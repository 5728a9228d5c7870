#include "runtime/backends/shm/shm_backend.h"

namespace halay {
namespace {

// A slot starts with a cache line that holds its flag, and a tiny chunk behind that.
constexpr std::size_t kLine = 64;
constexpr std::size_t kTinyOffset = 16;

// Up to this many bytes from all ranks together, each rank sums the whole chunk.
constexpr std::size_t kWholeBytes = std::size_t{16} << 10;

// Enough to make the rest of the engine's step cheap, and few enough to keep it responsive.
constexpr int kRoundsPerCall = 8;

std::size_t slot_bytes(std::size_t chunk_bytes, int ranks) {
  return kLine + std::max<std::size_t>(chunk_bytes / kCutBytes, ranks) * kCutBytes;
}

}  // namespace

std::size_t ShmBackend::region_bytes(std::size_t chunk_bytes, int ranks) {
  return sizeof(Counts) + kSlots * slot_bytes(chunk_bytes, ranks);
}

ShmBackend::ShmBackend(HostMemory memory, Reducer reducer, std::size_t chunk_bytes,
                       std::string_view scatter_phase)
    : memory_(std::move(memory)),
      rank_(memory_.rank),
      size_(memory_.size()),
      reducer_(reducer, rank_, size_),
      chunk_bytes_(chunk_bytes),
      slot_bytes_(slot_bytes(chunk_bytes, size_)),
      scatter_phase_(scatter_phase) {}

bool ShmBackend::progress() {
  int rounds = 0;
  while (rounds < kRoundsPerCall && advance()) ++rounds;
  return rounds > 0;
}

bool ShmBackend::advance() {
  const bool stages = can_stage(), reduces = can_reduce(), drains = can_drain();
  if (reduces && in_flight_[reduced_ % kSlots].algorithm == Algorithm::ReduceSlices) {
    if (stages) stage(&aside_.front());
    if (drains) drain(&aside_.back());
    reduce();
    for (CopyQueue& queue : aside_) queue.flush();
    if (stages) end_stage();
    if (drains) end_drain();
    return true;
  }
  if (stages) {
    stage(nullptr);
    end_stage();
  }
  if (reduces) reduce();
  if (drains) {
    drain(nullptr);
    end_drain();
  }
  return stages || reduces || drains;
}

ShmBackend::Algorithm ShmBackend::algorithm_for(const Chunk& chunk) const {
  switch (chunk.batch->kind) {
    case Batch::Kind::Allreduce:
      return chunk.range.size() * size_ <= kWholeBytes ? Algorithm::ReduceWhole
                                                       : Algorithm::ReduceSlices;
    case Batch::Kind::Reducescatter: return Algorithm::ReduceRows;
    case Batch::Kind::Alltoall: return Algorithm::CopyRows;
    case Batch::Kind::Broadcast:
    case Batch::Kind::Allgather: break;
  }
  return Algorithm::CopyLanes;
}

bool ShmBackend::can_stage() {
  if (queue_.empty()) return false;
  if (staged_ >= drained_by_all_ + kSlots) {
    std::uint64_t least = drained_;
    for (int rank = 0; rank < size_; ++rank) {
      if (rank != rank_) least = std::min(least, counts(rank).drained.load());
    }
    drained_by_all_ = least;
  }
  return staged_ < drained_by_all_ + kSlots;
}

bool ShmBackend::can_reduce() const {
  const auto count = [this](int rank) { return staged(rank, reduced_).load(); };
  return reduced_ < staged_ && memory_.others_have_passed(reduced_, count);
}

bool ShmBackend::can_drain() const {
  if (drained_ == reduced_) return false;
  if (in_flight_[drained_ % kSlots].algorithm != Algorithm::ReduceSlices) return true;
  const auto count = [this](int rank) { return counts(rank).reduced.load(); };
  return memory_.others_have_passed(drained_, count);
}

void ShmBackend::stage(CopyQueue* later) {
  InFlight& work = in_flight_[staged_ % kSlots];
  work.chunk = queue_.pop(queue_.front().scatters() ? chunk_bytes_ / size_ : chunk_bytes_);
  work.algorithm = algorithm_for(work.chunk);
  Batch& batch = *work.chunk.batch;
  const Range range = work.chunk.range;
  const Phase phase(Phase::kPack, batch, /*shown=*/later == nullptr);
  std::byte* slot = data(rank_, staged_);
  switch (work.algorithm) {
    case Algorithm::ReduceSlices: {
      const Range own = range.slice(rank_, size_);
      pack(batch.lanes.front(), {range.begin, own.begin}, slot, later);
      pack(batch.lanes.front(), {own.end, range.end}, slot + (own.end - range.begin), later);
      break;
    }
    case Algorithm::ReduceWhole: pack(batch.lanes.front(), range, slot, later); break;
    case Algorithm::ReduceRows:
    case Algorithm::CopyRows:
      for (int target = 0; target < size_; ++target) {
        if (target != rank_) pack(batch.lanes[target], range, row(rank_, target, staged_), later);
      }
      break;
    case Algorithm::CopyLanes:
      for (const Lane& lane : batch.lanes) {
        if (lane.source == rank_) pack(lane, range, slot, later);
      }
      break;
  }
}

void ShmBackend::end_stage() {
  memory_.publish(staged(rank_, staged_), staged_ + 1);
  ++staged_;
}

void ShmBackend::reduce() {
  using enum RangeReducer::Into;
  const InFlight& work = in_flight_[reduced_ % kSlots];
  Batch& batch = *work.chunk.batch;
  const Range range = work.chunk.range;
  const bool sliced = work.algorithm == Algorithm::ReduceSlices;
  if (work.algorithm == Algorithm::ReduceRows) {
    const Phase phase(scatter_phase_, batch);
    for (int rank = 0; rank < size_; ++rank) reducer_.set_source(rank, row(rank, rank_, reduced_));
    reducer_.run(batch.reduction, nullptr, batch.lanes[rank_], range, Outputs, nullptr);
  } else if (batch.reduces()) {
    const Phase phase("SHM_ALLREDUCE", batch);
    const Range own = sliced ? range.slice(rank_, size_) : range;
    const std::size_t at = own.begin - range.begin;
    for (int rank = 0; rank < size_; ++rank) reducer_.set_source(rank, data(rank, reduced_) + at);
    reducer_.run(batch.reduction, nullptr, batch.lanes.front(), own, sliced ? Both : Outputs,
                 result(rank_, reduced_), aside_);
  }
  ++reduced_;
  if (sliced) memory_.publish(counts(rank_).reduced, reduced_);
}

void ShmBackend::drain(CopyQueue* later) {
  const InFlight& work = in_flight_[drained_ % kSlots];
  if (work.algorithm == Algorithm::ReduceWhole || work.algorithm == Algorithm::ReduceRows) return;
  Batch& batch = *work.chunk.batch;
  const Range range = work.chunk.range;
  const Phase phase(Phase::kUnpack, batch, /*shown=*/later == nullptr);
  if (work.algorithm == Algorithm::ReduceSlices) {
    for (int rank = 0; rank < size_; ++rank) {
      if (rank == rank_) continue;  // The sum went straight into the tensors.
      unpack(batch.lanes.front(), range.slice(rank, size_), result(rank, drained_), later);
    }
  } else if (work.algorithm == Algorithm::CopyLanes) {
    for (const Lane& lane : batch.lanes) {
      if (lane.source == rank_) {
        pass_through(lane, range);
      } else {
        unpack(lane, range, data(lane.source, drained_), later);
      }
    }
  } else {
    pass_through(batch.lanes[rank_], range);
    for (int source = 0; source < size_; ++source) {
      unpack(batch.incoming[source], range, row(source, rank_, drained_), later);
    }
  }
}

void ShmBackend::end_drain() {
  const Chunk& chunk = in_flight_[drained_ % kSlots].chunk;
  if (chunk.last) chunk.batch->state = Batch::State::Finished;
  memory_.publish(counts(rank_).drained, ++drained_);
}

ShmBackend::Counts& ShmBackend::counts(int rank) const {
  return *reinterpret_cast<Counts*>(memory_.region(rank));
}

ShmBackend::Count& ShmBackend::staged(int rank, std::uint64_t chunk) const {
  return *reinterpret_cast<Count*>(memory_.region(rank) + sizeof(Counts) +
                                   chunk % kSlots * slot_bytes_);
}

std::byte* ShmBackend::data(int rank, std::uint64_t chunk) const {
  const bool tiny = in_flight_[chunk % kSlots].chunk.range.size() <= kLine - kTinyOffset;
  return reinterpret_cast<std::byte*>(&staged(rank, chunk)) + (tiny ? kTinyOffset : kLine);
}

std::byte* ShmBackend::row(int source, int target, std::uint64_t chunk) const {
  return data(source, chunk) + target * in_flight_[chunk % kSlots].chunk.range.slice_bytes(1);
}

// A sum overwrites one of its sources. The summing core has just fetched those cache lines, and the
// next rank gets them back when it drains, in time to stage into them again.
std::byte* ShmBackend::result(int rank, std::uint64_t chunk) const {
  const Range range = in_flight_[chunk % kSlots].chunk.range;
  return data((rank + 1) % size_, chunk) + (range.slice(rank, size_).begin - range.begin);
}

}  // namespace halay
