#pragma once

#include <algorithm>
#include <memory>
#include <optional>
#include <vector>

#include "runtime/common/clock.h"
#include "runtime/reduce/reduction.h"

namespace halay {

/// A point in a device's stream.
class Fence {
 public:
  virtual ~Fence() = default;
  /// Makes later work on `stream` wait for this point. Does not block. Thread-safe.
  virtual void order(void* stream) = 0;
};

/// One tensor's part in a Lane.
struct Piece {
  const std::byte* input;  ///< Null where another rank is the source.
  std::byte* output;
  std::size_t offset;  ///< In the lane.
  std::size_t bytes;
};

/// Tensors seen as one run of bytes, without being copied together. Back ends move ranges of it.
struct Lane {
  int source = 0;  ///< In a batch that copies: the rank whose bytes these are.
  std::vector<Piece> pieces{};
  std::size_t bytes = 0;

  void append(const std::byte* input, std::byte* output, std::size_t size) {
    pieces.push_back({input, output, bytes, size});
    bytes += size;
  }

  /// Calls `visit` with what lies in [begin, end) of each piece, with offsets from `begin`.
  template <typename Visit>
  void for_each(std::size_t begin, std::size_t end, Visit visit) const {
    end = std::min(end, bytes);
    if (begin >= end) return;
    auto piece = std::prev(std::ranges::upper_bound(pieces, begin, {}, &Piece::offset));
    for (std::size_t at = begin; at < end; ++piece) {
      const std::size_t skip = at - piece->offset;
      const std::size_t size = std::min(piece->bytes - skip, end - at);
      visit(Piece{piece->input == nullptr ? nullptr : piece->input + skip, piece->output + skip,
                  at - begin, size});
      at += size;
    }
  }
};

/// Fused ops, as a back end sees them. There are two kinds: one lane that all ranks reduce, or
/// lanes that are each copied from their source to all ranks. A broadcast is one such lane, and an
/// allgather has one for each rank.
struct Batch {
  enum class State {
    Running,
    Ordered,  ///< Queued on a device: `done` is set, and the buffers are still in use.
    Finished,
  };

  std::uint64_t id = 0;
  std::optional<Reduction> reduction;
  /// For a reduction of per-host means: how many ranks each source stands for.
  const int* weights = nullptr;
  std::vector<Lane> lanes;  ///< None is empty. In the order of their sources.
  /// It is one allgather, to which all ranks give equally much.
  bool is_even_gather = false;
  std::vector<std::shared_ptr<Fence>> ready;  ///< On a device: when the buffers may be used.

  // Set by the back end.
  State state = State::Running;
  std::shared_ptr<Fence> done;
  Clock::time_point started;  ///< Only while a timeline is recorded.
  Clock::time_point ended;    ///< Likewise, and only on a device.
};

}  // namespace halay
