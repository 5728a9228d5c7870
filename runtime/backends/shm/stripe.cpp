#include "runtime/backends/shm/stripe.h"

#include <cstring>

namespace halay {
namespace {

std::size_t slot_bytes(std::size_t chunk_bytes, int ranks) {
  return std::max<std::size_t>(chunk_bytes / kCutBytes, ranks) * kCutBytes;
}

}  // namespace

std::size_t Stripe::region_bytes(std::size_t chunk_bytes, int ranks) {
  return Flags::bytes() + Flags::kSlots * slot_bytes(chunk_bytes, ranks);
}

Stripe::Stripe(HostMemory memory, Reducer reducer, std::size_t chunk_bytes)
    : memory_(std::move(memory)),
      rank_(memory_.rank),
      size_(memory_.size()),
      flags_(memory_),
      kernels_(reducer),
      reducer_(reducer, rank_, size_),
      chunk_bytes_(chunk_bytes),
      slot_bytes_(slot_bytes(chunk_bytes, size_)) {}

void Stripe::push(Batch& batch, Range range) {
  queue_.push_back({&batch, ShmPlan::of(batch, range, chunk_bytes_, rank_, size_)});
  ++pushed_;
}

bool Stripe::advance(bool records) {
  records_ = records;
  const bool stages = can_stage(), takes = can_take();
  // Within the cache, memcpy is faster than a shared loop, and the flag is set sooner.
  if (takes && in_flight(taken_).is_sliced() && in_flight(taken_).plan.exceeds_cache) {
    const bool drains = can_drain();
    if (stages) stage(&aside_.front());
    if (drains) drain(&aside_.back());
    take();
    for (CopyQueue& queue : aside_) queue.flush();
    if (stages) end_stage();
    if (drains) end_drain();
    return true;
  }
  if (stages) {
    stage(nullptr);
    end_stage();
  }
  if (takes) take();
  const bool drains = can_drain();
  if (drains) {
    drain(nullptr);
    end_drain();
  }
  return stages || takes || drains;
}

std::optional<Phase> Stripe::phase(std::string_view name, const InFlight& chunk, bool shown) const {
  if (!records_) return std::nullopt;
  return std::optional<Phase>(std::in_place, name, *chunk.batch, shown);
}

bool Stripe::can_stage() {
  if (queue_.empty() || staged_ - drained_ == Flags::kSlots) return false;
  return staged_ < Flags::kSlots || flags_.all_arrived(Flags::kDrained, staged_ - Flags::kSlots);
}

// Only sources are waited for, so the root of a broadcast has finished once it has staged.
bool Stripe::can_take() {
  if (taken_ == staged_) return false;
  const InFlight& chunk = in_flight(taken_);
  if (chunk.plan.algorithm != Algorithm::CopyLanes || flags_.is_tree()) {
    return flags_.all_arrived(Flags::kStaged, taken_);
  }
  return std::ranges::all_of(chunk.batch->lanes, [&](const Lane& lane) {
    return lane.source == rank_ || flags_.has_staged(lane.source, taken_);
  });
}

bool Stripe::can_drain() {
  if (drained_ == taken_) return false;
  return !in_flight(drained_).is_sliced() || flags_.all_arrived(Flags::kReduced, drained_);
}

void Stripe::stage(CopyQueue* later) {
  const Part& part = queue_.front();
  InFlight& chunk = in_flight(staged_);
  chunk = {part, staged_, next_offset_,
           std::min(part.plan.step_bytes, part.plan.run_bytes - next_offset_)};
  next_offset_ = chunk.is_last() ? 0 : next_offset_ + chunk.bytes;
  if (chunk.is_last()) queue_.pop_front();

  const auto recorded = phase(Phase::kPack, chunk, /*shown=*/later == nullptr);
  const std::vector<Lane>& lanes = chunk.batch->lanes;
  switch (chunk.plan.algorithm) {
    case Algorithm::ReduceSlices:
      for (int target = 0; target < size_; ++target) {
        if (target != rank_) pack(lanes[0], chunk.range(target), row(rank_, target, chunk), later);
      }
      break;
    case Algorithm::ReduceWhole: pack(lanes[0], chunk.range(), whole(rank_, chunk), later); break;
    case Algorithm::ReduceRows:
    case Algorithm::CopyRows:
      for (int target = 0; target < size_; ++target) {
        if (target != rank_) pack(lanes[target], chunk.range(), row(rank_, target, chunk), later);
      }
      break;
    case Algorithm::CopyLanes:
      for (const Lane& lane : lanes) {
        if (lane.source == rank_) pack(lane, chunk.range(), whole(rank_, chunk), later);
      }
      break;
  }
}

// A rank's copy to itself comes here, while the others' chunks are on their way.
void Stripe::end_stage() {
  const InFlight& chunk = in_flight(staged_);
  flags_.arrive(Flags::kStaged, staged_++);
  if (chunk.batch->reduces()) return;
  const auto recorded = phase(Phase::kPack, chunk);
  if (chunk.plan.algorithm == Algorithm::CopyRows) {
    write_outputs(chunk, chunk.batch->lanes[rank_], nullptr);
    return;
  }
  for (const Lane& lane : chunk.batch->lanes) {
    if (lane.source == rank_) write_outputs(chunk, lane, nullptr);
  }
}

void Stripe::take() {
  const InFlight& chunk = in_flight(taken_);
  {
    const auto recorded = phase(Phase::in_shared_memory(*chunk.batch), chunk);
    if (chunk.batch->reduces()) {
      reduce(chunk);
    } else {
      copy_out(chunk);
    }
  }
  if (chunk.is_sliced()) flags_.arrive(Flags::kReduced, taken_);
  ++taken_;
}

void Stripe::reduce(const InFlight& chunk) {
  using enum RangeReducer::Into;
  const Batch& batch = *chunk.batch;
  const bool is_whole = chunk.plan.algorithm == Algorithm::ReduceWhole;
  for (int source = 0; source < size_; ++source) {
    if (source == rank_) continue;
    reducer_.set_source(source, is_whole ? whole(source, chunk) : row(source, rank_, chunk));
  }
  if (chunk.is_sliced()) {
    reducer_.run(batch.reduction, batch.lanes[0], chunk.range(rank_), Both, sum(rank_, chunk),
                 aside_);
  } else {
    const Lane& lane = batch.lanes[is_whole ? 0 : rank_];
    reducer_.run(batch.reduction, lane, chunk.range(), Outputs, nullptr);
  }
}

void Stripe::copy_out(const InFlight& chunk) const {
  if (chunk.plan.algorithm == Algorithm::CopyLanes) {
    for (const Lane& lane : chunk.batch->lanes) {
      if (lane.source != rank_) write_outputs(chunk, lane, whole(lane.source, chunk));
    }
    return;
  }
  for (int source = 0; source < size_; ++source) {
    if (source == rank_) continue;
    write_outputs(chunk, chunk.batch->incoming[source], row(source, rank_, chunk));
  }
}

void Stripe::drain(CopyQueue* later) {
  const InFlight& chunk = in_flight(drained_);
  if (!chunk.is_sliced()) return;
  const auto recorded = phase(Phase::kUnpack, chunk, /*shown=*/later == nullptr);
  // Each rank starts with another, so that they do not all ask one core at once.
  for (int i = 1; i < size_; ++i) {
    const int rank = (rank_ + i) % size_;
    unpack(chunk.batch->lanes[0], chunk.range(rank), sum(rank, chunk), later);
  }
}

void Stripe::end_drain() {
  if (in_flight(drained_).is_last()) ++finished_;
  flags_.arrive(Flags::kDrained, drained_++);
}

// From `staged`, or without that from the lane's inputs.
void Stripe::write_outputs(const InFlight& chunk, const Lane& lane, const std::byte* staged) const {
  const Range range = chunk.range();
  lane.for_each(range.begin, range.end, [&](const Piece& piece) {
    const std::byte* from = staged == nullptr ? piece.input : staged + piece.offset;
    if (from == piece.output) return;
    if (chunk.plan.exceeds_cache) {
      kernels_.copy_past_cache(piece.output, from, piece.bytes);
    } else {
      std::memcpy(piece.output, from, piece.bytes);
    }
  });
}

Range Stripe::InFlight::range(int run) const {
  const std::size_t begin = plan.range.begin + run * plan.run_bytes + offset;
  return {std::min(begin, plan.range.end), std::min(begin + bytes, plan.range.end)};
}

std::byte* Stripe::slot(int rank, const InFlight& chunk) const {
  return memory_.region(rank) + Flags::bytes() + chunk.number % Flags::kSlots * slot_bytes_;
}

std::byte* Stripe::whole(int source, const InFlight& chunk) const {
  const bool is_tiny = chunk.bytes <= Flags::kTinyBytes && !flags_.is_tree();
  return is_tiny ? flags_.tiny_slot(source, chunk.number) : slot(source, chunk);
}

std::byte* Stripe::row(int source, int target, const InFlight& chunk) const {
  const std::size_t index = source > target ? source - target - 1 : source + size_ - target - 1;
  if (chunk.bytes * (size_ - 1) <= Flags::kTinyBytes && !chunk.is_sliced() && !flags_.is_tree()) {
    return flags_.tiny_slot(source, chunk.number) + index * chunk.bytes;
  }
  return slot(target, chunk) + index * Range{0, chunk.bytes}.slice_bytes(1);
}

// A sum overwrites its first row. The summing core has just fetched those cache lines, and the next
// rank gets them back when it drains, in time to stage into them again.
std::byte* Stripe::sum(int rank, const InFlight& chunk) const {
  return slot(rank, chunk);
}

}  // namespace halay
