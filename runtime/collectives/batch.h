#pragma once

#include <algorithm>
#include <memory>
#include <optional>
#include <vector>

#include "runtime/core/reduction.h"
#include "support/clock.h"

namespace halay {

namespace timeline {
class Recorder;
}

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
  std::byte* output;       ///< Null where another rank is the only target.
  std::size_t offset;      ///< In the lane.
  std::size_t bytes;
};

/// Tensors seen as one run of bytes, without being copied together. Back ends move ranges of it.
struct Lane {
  int source = 0;  ///< In a batch that copies: the rank whose bytes these are.
  std::vector<Piece> pieces{};
  std::size_t bytes = 0;

  void append(const std::byte* input, std::byte* output, std::size_t size) {
    if (size == 0) return;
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
      visit(Piece{piece->input == nullptr ? nullptr : piece->input + skip,
                  piece->output == nullptr ? nullptr : piece->output + skip, at - begin, size});
      at += size;
    }
  }
};

/// Fused ops, as a back end sees them. Ranks count within the process set. There are three kinds:
/// - One lane that all ranks reduce.
/// - Lanes that are each copied from their source to all ranks. A broadcast is one such lane, and
///   an allgather has one for each rank. None is empty, and they are in the order of their sources.
/// - A scatter, with a lane for each rank, which only that rank gets. There it is reduced with what
///   the others send (reducescatter), or else copied to `incoming` (alltoall).
struct Batch {
  enum class State {
    Running,
    Ordered,  ///< Queued on a device: `done` is set, and the buffers are still in use.
    Finished,
  };

  std::uint64_t id = 0;
  timeline::Recorder* recorder = nullptr;  ///< Only if the timeline is to show it.
  std::optional<Reduction> reduction;
  /// For a reduction of per-host means: how many ranks each source stands for.
  const int* weights = nullptr;
  std::vector<Lane> lanes;
  /// By source. This rank's own is empty, since its lane to itself has the outputs.
  std::vector<Lane> incoming;
  /// Not 0 in a scatter: a length that no lane of any rank exceeds. All ranks have the same.
  std::size_t scatter_bytes = 0;
  /// It is one allgather, to which all ranks give equally much.
  bool is_even_gather = false;
  std::vector<std::shared_ptr<Fence>> ready;  ///< On a device: when the buffers may be used.

  // Set by the back end.
  State state = State::Running;
  std::shared_ptr<Fence> done;
  Clock::time_point started;  ///< Only with a recorder.
  Clock::time_point ended;    ///< Likewise, and only on a device.

  bool scatters() const { return scatter_bytes > 0; }
  bool is_adasum() const { return reduction && reduction->op == Adasum; }

  /// For a step of another batch, under whose number the timeline shows it.
  void count_as(const Batch& whole) {
    id = whole.id;
    recorder = whole.recorder;
  }

  /// Gives an empty batch the lanes of a scatter.
  void make_scatter(int ranks) {
    lanes.resize(ranks);
    if (!reduction) incoming.resize(ranks);
  }
};

}  // namespace halay
