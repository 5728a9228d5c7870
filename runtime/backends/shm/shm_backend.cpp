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

// A host's sum of 16-bit floats could overflow or lose bits on its way to an Average, so hosts
// exchange their means, and weigh them by their sizes.
bool exchanges_means(const Reduction& reduction) {
  return reduction.is_16_bit_float() && reduction.divisor > 1;
}

Reduction within_host(Reduction whole, int host_size) {
  whole.divisor = exchanges_means(whole) ? host_size : 1;
  whole.postscale = 1;
  return whole;
}

Reduction between_hosts(Reduction whole) {
  whole.prescale = 1;
  return whole;
}

}  // namespace

std::size_t ShmBackend::region_bytes(std::size_t chunk_bytes, int ranks) {
  return sizeof(Counts) + kSlots * slot_bytes(chunk_bytes, ranks);
}

ShmBackend::ShmBackend(std::unique_ptr<Segment> segment, std::vector<Doorbell*> doorbells, int rank,
                       std::optional<Uplink> uplink, Reducer reducer, ChunkSizes chunks)
    : segment_(std::move(segment)),
      doorbells_(std::move(doorbells)),
      rank_(rank),
      size_(static_cast<int>(doorbells_.size())),
      uplink_(std::move(uplink)),
      reducer_(reducer, rank, size_),
      chunks_(chunks),
      slot_bytes_(slot_bytes(chunks.largest, size_)) {}

bool ShmBackend::progress() {
  int rounds = 0;
  for (; rounds < kRoundsPerCall; ++rounds) {
    bool moved = advance();
    if (leaders() != nullptr) moved |= exchange();
    if (!moved) break;
  }
  return rounds > 0;
}

bool ShmBackend::advance() {
  const bool stages = can_stage(), reduces = can_reduce(), drains = can_drain();
  if (reduces && in_flight_[reduced_ % kSlots].way == Way::Sliced) {
    if (stages) stage(&aside_.front());
    if (drains) drain(&aside_.back());
    reduce();
    for (CopyQueue& queue : aside_) queue.flush();
    if (stages) end_stage();
    if (drains) end_drain();
    return true;
  }
  if (stages) stage(nullptr), end_stage();
  if (reduces) reduce();
  if (drains) drain(nullptr), end_drain();
  return stages || reduces || drains;
}

std::size_t ShmBackend::chunk_bytes_for(const Batch& batch) const {
  if (batch.scatters()) return chunks_.copy / size_;
  return batch.reduction ? chunks_.largest : chunks_.copy;
}

ShmBackend::Way ShmBackend::way_for(const Chunk& chunk) const {
  if (chunk.batch->scatters()) return Way::Scatter;
  if (!chunk.batch->reduction) return Way::Copy;
  return !uplink_ && chunk.range.size() * size_ <= kWholeBytes ? Way::Whole : Way::Sliced;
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
  return reduced_ < staged_ && others_have_staged(reduced_);
}

bool ShmBackend::can_drain() const {
  if (drained_ == reduced_) return false;
  if (in_flight_[drained_ % kSlots].way != Way::Sliced) return true;
  return uplink_ ? counts(0).exchanged > drained_ : others_have_reduced(drained_);
}

void ShmBackend::stage(CopyQueue* later) {
  InFlight& work = in_flight_[staged_ % kSlots];
  work.chunk = queue_.pop(chunk_bytes_for(queue_.front()));
  work.way = way_for(work.chunk);
  Batch& batch = *work.chunk.batch;
  const Range range = work.chunk.range;
  const Phase phase(Phase::kPack, batch, /*shown=*/later == nullptr);
  std::byte* slot = data(rank_, staged_);
  if (work.way == Way::Sliced) {
    const Range own = range.slice(rank_, size_);
    pack(batch.lanes.front(), {range.begin, own.begin}, slot, later);
    pack(batch.lanes.front(), {own.end, range.end}, slot + (own.end - range.begin), later);
  } else if (work.way == Way::Whole) {
    pack(batch.lanes.front(), range, slot, later);
  } else if (work.way == Way::Scatter) {
    for (int target = 0; target < size_; ++target) {
      if (target != rank_) pack(batch.lanes[target], range, row(rank_, target, staged_), later);
    }
  } else if (const auto lane = std::ranges::find(batch.lanes, rank_, &Lane::source);
             lane != batch.lanes.end()) {
    pack(*lane, range, slot, later);
  }
}

void ShmBackend::end_stage() {
  publish(staged(rank_, staged_), staged_ + 1);
  ++staged_;
}

void ShmBackend::reduce() {
  const InFlight& work = in_flight_[reduced_ % kSlots];
  Batch& batch = *work.chunk.batch;
  if (batch.reduction && work.way == Way::Scatter) {
    reduce_rows(batch, work.chunk.range);
  } else if (batch.reduction) {
    const Phase phase("SHM_ALLREDUCE", batch);
    const Range range = work.chunk.range;
    const Range own = work.way == Way::Whole ? range : range.slice(rank_, size_);
    const std::size_t at = own.begin - range.begin;
    for (int rank = 0; rank < size_; ++rank) reducer_.set_source(rank, data(rank, reduced_) + at);
    using enum RangeReducer::Into;
    const RangeReducer::Into into = uplink_ ? Packed : work.way == Way::Whole ? Outputs : Both;
    reducer_.run(uplink_ ? within_host(*batch.reduction, size_) : *batch.reduction, nullptr,
                 batch.lanes.front(), own, into, result(rank_, reduced_), aside_);
  }
  ++reduced_;
  if (work.way == Way::Sliced) publish(counts(rank_).reduced, reduced_);
}

void ShmBackend::reduce_rows(Batch& batch, Range range) {
  const Phase phase("SHM_REDUCESCATTER", batch);
  for (int rank = 0; rank < size_; ++rank) reducer_.set_source(rank, row(rank, rank_, reduced_));
  reducer_.run(*batch.reduction, nullptr, batch.lanes[rank_], range, RangeReducer::Into::Outputs,
               nullptr);
}

bool ShmBackend::exchange() {
  if (sent_up_ < reduced_ && others_have_reduced(sent_up_)) {
    InFlight& work = in_flight_[sent_up_ % kSlots];
    const Range range = work.chunk.range;
    const Reduction& whole = work.chunk.batch->reduction.value();
    work.exchange = {};
    work.exchange.count_as(*work.chunk.batch);
    work.exchange.reduction = between_hosts(whole);
    if (exchanges_means(whole)) work.exchange.weights = uplink_->host_sizes.data();
    Lane& lane = work.exchange.lanes.emplace_back();
    for (int rank = 0; rank < size_; ++rank) {
      const std::size_t bytes = range.slice(rank, size_).size();
      if (bytes > 0) lane.append(result(rank, sent_up_), result(rank, sent_up_), bytes);
    }
    leaders()->start(work.exchange);
    ++sent_up_;
  }
  const bool moved = leaders()->progress();
  const std::uint64_t before = exchanged_;
  while (exchanged_ < sent_up_ &&
         in_flight_[exchanged_ % kSlots].exchange.state == Batch::State::Finished) {
    ++exchanged_;
  }
  if (exchanged_ != before) publish(counts(rank_).exchanged, exchanged_);
  return moved;
}

void ShmBackend::drain(CopyQueue* later) {
  const InFlight& work = in_flight_[drained_ % kSlots];
  Batch& batch = *work.chunk.batch;
  const Range range = work.chunk.range;
  if (work.way == Way::Sliced) {
    const Phase phase(Phase::kUnpack, batch, /*shown=*/later == nullptr);
    for (int rank = 0; rank < size_; ++rank) {
      if (rank == rank_ && !uplink_) continue;  // The sum went straight into the tensors.
      unpack(batch.lanes.front(), range.slice(rank, size_), result(rank, drained_), later);
    }
  } else if (work.way == Way::Copy) {
    const Phase phase(Phase::kUnpack, batch, /*shown=*/later == nullptr);
    for (const Lane& lane : batch.lanes) {
      if (lane.source == rank_) {
        pass_through(lane, range);
      } else {
        unpack(lane, range, data(lane.source, drained_), later);
      }
    }
  } else if (!batch.reduction) {
    const Phase phase(Phase::kUnpack, batch, /*shown=*/later == nullptr);
    pass_through(batch.lanes[rank_], range);
    for (int source = 0; source < size_; ++source) {
      unpack(batch.incoming[source], range, row(source, rank_, drained_), later);
    }
  }
}

void ShmBackend::end_drain() {
  const Chunk& chunk = in_flight_[drained_ % kSlots].chunk;
  if (chunk.last) chunk.batch->state = Batch::State::Finished;
  publish(counts(rank_).drained, ++drained_);
}

ShmBackend::Counts& ShmBackend::counts(int rank) const {
  return *reinterpret_cast<Counts*>(segment_->region(rank));
}

ShmBackend::Count& ShmBackend::staged(int rank, std::uint64_t chunk) const {
  return *reinterpret_cast<Count*>(segment_->region(rank) + sizeof(Counts) +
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

bool ShmBackend::others_have_staged(std::uint64_t chunk) const {
  for (int rank = 0; rank < size_; ++rank) {
    if (rank != rank_ && staged(rank, chunk) <= chunk) return false;
  }
  return true;
}

bool ShmBackend::others_have_reduced(std::uint64_t chunk) const {
  for (int rank = 0; rank < size_; ++rank) {
    if (rank != rank_ && counts(rank).reduced <= chunk) return false;
  }
  return true;
}

void ShmBackend::publish(Count& count, std::uint64_t chunks) const {
  count = chunks;
  for (int rank = 0; rank < size_; ++rank) {
    if (rank != rank_) doorbells_[rank]->ring();
  }
}

}  // namespace halay
