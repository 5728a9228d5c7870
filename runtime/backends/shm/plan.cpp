#include "runtime/backends/shm/plan.h"

#include <algorithm>

namespace halay {
namespace {

// Up to this many bytes from all ranks together, each rank sums everything. It reads every rank's
// slot for that, so a slot counts for at least kLeastSlotCost, which rules out large hosts.
constexpr std::size_t kWholeBytes = std::size_t{16} << 10, kLeastSlotCost = 512;

// A short sum on many ranks is left to a few of them, rather than cut into slices below this.
constexpr std::size_t kLeastSliceBytes = 1024;

// The receivers of a broadcast are idle until its first chunk is staged, so a short one is cut into
// several, down to this size. Elsewhere all ranks work from the start, and long chunks are fastest.
constexpr int kBroadcastSteps = 4;
constexpr std::size_t kLeastBroadcastStep = std::size_t{16} << 10;

// A rank that goes through this much of its tensors has pushed the first bytes out of its cache by
// the end.
constexpr std::size_t kBeyondCacheBytes = std::size_t{24} << 20;

ShmPlan::Algorithm algorithm_for(const Batch& batch, Range range, std::size_t chunk_bytes,
                                 int ranks) {
  using enum ShmPlan::Algorithm;
  switch (batch.kind) {
    case Batch::Kind::Allreduce: {
      const std::size_t cost = std::max(range.size(), kLeastSlotCost) * ranks;
      return cost <= kWholeBytes && range.size() <= chunk_bytes ? ReduceWhole : ReduceSlices;
    }
    case Batch::Kind::Reducescatter: return ReduceRows;
    case Batch::Kind::Alltoall: return CopyRows;
    case Batch::Kind::Broadcast:
    case Batch::Kind::Allgather: break;
  }
  return CopyLanes;
}

std::size_t bytes_touched(const Batch& batch, int rank) {
  if (batch.kind == Batch::Kind::Allreduce) return batch.lanes[0].bytes;
  std::size_t bytes = batch.scatters() ? batch.lanes[rank].bytes : 0;
  for (const Lane& lane : batch.incoming) bytes += lane.bytes;
  for (const Lane& lane : batch.lanes) {
    bytes += !batch.scatters() && lane.source == rank ? 2 * lane.bytes : lane.bytes;
  }
  return bytes;
}

}  // namespace

std::size_t ShmPlan::chunks(const Batch& batch, std::size_t chunk_bytes, int ranks) {
  return batch.extent() * (batch.scatters() ? ranks : 1) / chunk_bytes;
}

ShmPlan ShmPlan::of(const Batch& batch, Range range, std::size_t chunk_bytes, int rank, int ranks) {
  ShmPlan plan{.algorithm = algorithm_for(batch, range, chunk_bytes, ranks),
               .range = range,
               .run_bytes = range.size()};
  const bool is_sliced = plan.algorithm == Algorithm::ReduceSlices;
  if (is_sliced) {
    const auto slices = std::clamp<std::size_t>(range.size() / kLeastSliceBytes, 1, ranks);
    plan.run_bytes = range.slice_bytes(static_cast<int>(slices));
  }

  const int rows = is_sliced || batch.scatters() ? std::max(ranks - 1, 1) : 1;
  plan.step_bytes = std::max(chunk_bytes / rows / kCutBytes, std::size_t{1}) * kCutBytes;
  const auto has_bytes = [](const Lane& lane) { return lane.bytes > 0; };
  if (plan.algorithm == Algorithm::CopyLanes &&
      std::ranges::count_if(batch.lanes, has_bytes) == 1) {
    const std::size_t step = std::max(range.slice_bytes(kBroadcastSteps), kLeastBroadcastStep);
    plan.step_bytes = std::min(plan.step_bytes, step);
  }
  plan.exceeds_cache = bytes_touched(batch, rank) >= kBeyondCacheBytes;
  return plan;
}

}  // namespace halay
