#pragma once

// What the CPU back ends share: cutting batches into chunks, and moving a chunk's bytes.

#include <deque>
#include <span>

#include "runtime/backends/copy_queue.h"
#include "runtime/backends/reduce/reducer.h"
#include "runtime/collectives/batch.h"

namespace halay {

/// Every cut is at a multiple of this, so no element and no cache line is split.
inline constexpr std::size_t kCutBytes = 64;

struct Range {
  std::size_t begin = 0;
  std::size_t end = 0;

  std::size_t size() const { return end - begin; }

  /// The largest that a slice can be.
  std::size_t slice_bytes(int count) const {
    const std::size_t cuts = (size() + kCutBytes - 1) / kCutBytes;
    return (cuts + count - 1) / count * kCutBytes;
  }

  /// Part `index` of `count` nearly equal parts. The last ones may be empty.
  Range slice(int index, int count) const {
    const std::size_t step = slice_bytes(count);
    return {std::min(begin + index * step, end), std::min(begin + (index + 1) * step, end)};
  }

  /// The part of this range that `lane` has.
  Range within(const Lane& lane) const {
    return {std::min(begin, lane.bytes), std::min(end, lane.bytes)};
  }
};

/// The same range of every lane of a batch.
struct Chunk {
  Batch* batch = nullptr;
  Range range;
  bool last = false;
};

/// Cuts batches into chunks, in order.
class ChunkQueue {
 public:
  void push(Batch& batch) { batches_.push_back(&batch); }
  bool empty() const { return batches_.empty(); }
  const Batch& front() const { return *batches_.front(); }

  /// The next chunk of the front batch, with at most `bytes` of each lane.
  Chunk pop(std::size_t bytes);

 private:
  std::deque<Batch*> batches_;
  std::size_t next_ = 0;
};

/// Copies the inputs in `range` to `to`, or leaves that to `later`.
void pack(const Lane& lane, Range range, std::byte* to, CopyQueue* later = nullptr);

/// Copies `from` to the outputs in `range`, or leaves that to `later`.
void unpack(const Lane& lane, Range range, const std::byte* from, CopyQueue* later = nullptr);

/// Copies the inputs in `range` to their outputs, unless they are the same.
void pass_through(const Lane& lane, Range range);

/// Reduces a range of a lane with the other ranks' packed copies of that range. This rank's own
/// values are read where they lie, and never packed.
class RangeReducer {
 public:
  RangeReducer(Reducer reducer, int rank, int size)
      : reducer_(reducer), rank_(rank), packed_(size), sources_(size) {}

  /// Where rank `source` has the range's first byte, for the next run().
  void set_source(int source, const std::byte* packed) { packed_[source] = packed; }

  enum class Into { Outputs, Both };

  /// Writes the result to the lane's outputs, and with Both to `packed` too. On its way it makes
  /// some of the copies in each of `aside`, which must not touch the range.
  void run(const Reduction& reduction, const Lane& lane, Range range, Into into, std::byte* packed,
           std::span<CopyQueue> aside = {});

 private:
  Reducer reducer_;
  std::size_t rank_;
  std::vector<const std::byte*> packed_, sources_;
  std::vector<SideCopy> side_copies_;
};

}  // namespace halay
