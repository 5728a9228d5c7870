#include "runtime/backends/hierarchical/hierarchical_backend.h"

namespace halay {
namespace {

std::size_t slice_bytes(std::size_t chunk_bytes, int ranks) {
  return Range{0, chunk_bytes}.slice_bytes(ranks);
}

// A host's sum of 16-bit floats could overflow or lose bits on its way to an Average, so hosts
// exchange their means, and weigh them by their sizes.
bool exchanges_means(const Reduction& reduction) {
  return reduction.is_16_bit_float() && reduction.divisor > 1;
}

// What a host passes on has the tensor's type. Its mean always fits, but its sum need not.
bool may_overflow_on_a_host(const Reduction& reduction) {
  if (reduction.dtype != DataType::Float16) return false;
  if (reduction.op == Min || reduction.op == Max) return false;
  return reduction.divisor == 1 || reduction.prescale != 1;
}

// Readies a step for the next chunk. Its lanes keep their room.
void reuse(Batch& step, Batch::Kind kind, std::size_t lanes, const Batch& whole) {
  step.kind = kind;
  step.state = Batch::State::Running;
  step.reduction = whole.reduction;
  step.count_as(whole);
  step.lanes.resize(lanes);
  for (Lane& lane : step.lanes) {
    lane.pieces.clear();
    lane.bytes = 0;
  }
}

}  // namespace

std::size_t HierarchicalBackend::region_bytes(std::size_t chunk_bytes, int local_ranks) {
  return sizeof(Counts) + kSlots * slice_bytes(chunk_bytes, local_ranks);
}

std::size_t HierarchicalBackend::local_chunk_bytes(std::size_t chunk_bytes, int local_ranks) {
  return slice_bytes(chunk_bytes, local_ranks) * local_ranks;
}

bool HierarchicalBackend::takes(const Batch& batch) {
  return batch.kind == Batch::Kind::Allreduce && !batch.is_adasum() &&
         !batch.reduction.is_elementwise() && !may_overflow_on_a_host(batch.reduction);
}

HierarchicalBackend::HierarchicalBackend(std::unique_ptr<Backend> within_host,
                                         std::unique_ptr<Backend> between_hosts, HostMemory memory,
                                         std::vector<int> host_sizes, std::size_t chunk_bytes)
    : within_host_(std::move(within_host)),
      between_hosts_(std::move(between_hosts)),
      memory_(std::move(memory)),
      host_sizes_(std::move(host_sizes)),
      chunk_bytes_(chunk_bytes) {}

bool HierarchicalBackend::progress() {
  constexpr int kRoundsPerCall = 8;
  int rounds = 0;
  while (rounds < kRoundsPerCall && advance()) ++rounds;
  return rounds > 0;
}

bool HierarchicalBackend::advance() {
  Counts& own = counts(memory_.rank);
  bool moved = start_within_host();
  moved |= within_host_->progress();
  moved |= publish_finished(&Slot::within_host, reduced_, started_, own.reduced);
  if (between_hosts_) {
    moved |= start_between_hosts();
    moved |= between_hosts_->progress();
    moved |= publish_finished(&Slot::between_hosts, exchanged_, sent_, own.exchanged);
  }
  moved |= drain();
  return moved;
}

bool HierarchicalBackend::start_within_host() {
  if (queue_.empty() || started_ - drained_ == kSlots) return false;
  const auto drained = [this](int rank) { return counts(rank).drained.load(); };
  if (started_ >= kSlots && !memory_.others_have_passed(started_ - kSlots, drained)) return false;

  Slot& slot = slots_[started_ % kSlots];
  slot.chunk = queue_.pop(chunk_bytes_);
  Batch& whole = *slot.chunk.batch;
  const Phase marks_the_start(Phase::kPack, whole, /*shown=*/false);
  Batch& step = slot.within_host;
  reuse(step, Batch::Kind::Reducescatter, memory_.size(), whole);
  step.reduction.divisor = exchanges_means(whole.reduction) ? memory_.size() : 1;
  step.reduction.postscale = 1;
  for (int rank = 0; rank < memory_.size(); ++rank) {
    const Range range = slot.chunk.range.slice(rank, memory_.size());
    std::byte* sum = slice(rank, started_);
    whole.lanes.front().for_each(range.begin, range.end, [&](const Piece& piece) {
      step.lanes[rank].append(piece.input, sum + piece.offset, piece.bytes);
    });
  }
  step.scatter_bytes = step.lanes.front().bytes;
  within_host_->start(step);
  ++started_;
  return true;
}

bool HierarchicalBackend::start_between_hosts() {
  const auto reduced = [this](int rank) { return counts(rank).reduced.load(); };
  if (sent_ == reduced_ || !memory_.others_have_passed(sent_, reduced)) return false;

  Slot& slot = slots_[sent_ % kSlots];
  const Batch& whole = *slot.chunk.batch;
  Batch& step = slot.between_hosts;
  reuse(step, Batch::Kind::Allreduce, 1, whole);
  step.reduction.prescale = 1;
  step.weights = exchanges_means(whole.reduction) ? host_sizes_.data() : nullptr;
  for (int rank = 0; rank < memory_.size(); ++rank) {
    std::byte* sum = slice(rank, sent_);
    step.lanes.front().append(sum, sum, slot.chunk.range.slice(rank, memory_.size()).size());
  }
  between_hosts_->start(step);
  ++sent_;
  return true;
}

// Counts the chunks whose `step` has finished, and tells the host's other ranks.
bool HierarchicalBackend::publish_finished(Batch Slot::* step, std::uint64_t& finished,
                                           std::uint64_t started, HostMemory::Count& count) {
  const std::uint64_t before = finished;
  while (finished < started && (slots_[finished % kSlots].*step).state == Batch::State::Finished) {
    ++finished;
  }
  if (finished != before) memory_.publish(count, finished);
  return finished != before;
}

bool HierarchicalBackend::drain() {
  if (drained_ == reduced_ || counts(0).exchanged <= drained_) return false;
  const Chunk& chunk = slots_[drained_ % kSlots].chunk;
  {
    const Phase phase(Phase::kUnpack, *chunk.batch);
    for (int rank = 0; rank < memory_.size(); ++rank) {
      unpack(chunk.batch->lanes.front(), chunk.range.slice(rank, memory_.size()),
             slice(rank, drained_));
    }
  }
  if (chunk.last) chunk.batch->state = Batch::State::Finished;
  memory_.publish(counts(memory_.rank).drained, ++drained_);
  return true;
}

std::byte* HierarchicalBackend::slice(int rank, std::uint64_t chunk) const {
  return memory_.region(rank) + sizeof(Counts) +
         chunk % kSlots * slice_bytes(chunk_bytes_, memory_.size());
}

}  // namespace halay
