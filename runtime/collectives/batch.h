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

  void clear() {
    pieces.clear();
    bytes = 0;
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

/// Fused ops, as a back end sees them. Ranks count within the process set.
struct Batch {
  enum class Kind {
    /// One lane that all ranks reduce.
    Allreduce,
    /// Lanes that are each copied from their source to all ranks. None is empty, and they are in
    /// the order of their sources. Broadcasts and allgathers of any size share such a batch.
    Broadcast,
    /// The same for a lone allgather to which all ranks give equally much.
    Allgather,
    /// A lane for each rank, which only that rank gets, and copies to its `incoming`.
    Alltoall,
    /// A lane for each rank, which that rank reduces with what the others send it.
    Reducescatter,
  };

  enum class State {
    Running,
    Ordered,  ///< Queued on a device: `done` is set, and the buffers are still in use.
    Finished,
  };

  Kind kind = Kind::Allreduce;
  bool is_eager = false;  ///< Its data has come with the negotiation.
  std::uint64_t id = 0;
  timeline::Recorder* recorder = nullptr;  ///< Only if the timeline is to show it.
  Reduction reduction;                     ///< Only if it reduces().
  /// In an Allreduce: the only rank that needs the result, if there is one.
  std::optional<int> root;
  std::vector<Lane> lanes;
  /// By source. This rank's own is empty, since its lane to itself has the outputs.
  std::vector<Lane> incoming;
  /// If it scatters(): a length that no lane of any rank exceeds. All ranks have the same.
  std::size_t scatter_bytes = 0;
  std::vector<std::shared_ptr<Fence>> ready;  ///< On a device: when the buffers may be used.

  // Set by the back end.
  State state = State::Running;
  std::shared_ptr<Fence> done;
  Clock::time_point started;  ///< Only with a recorder.
  Clock::time_point ended;    ///< Likewise, and only on a device.

  static bool scatters(Kind kind) { return kind == Kind::Alltoall || kind == Kind::Reducescatter; }
  bool scatters() const { return scatters(kind); }
  bool reduces() const { return kind == Kind::Allreduce || kind == Kind::Reducescatter; }
  bool is_adasum() const { return kind == Kind::Allreduce && reduction.op == Adasum; }

  /// The length of the longest lane on any rank.
  std::size_t extent() const {
    if (scatters()) return scatter_bytes;
    std::size_t longest = 0;
    for (const Lane& lane : lanes) longest = std::max(longest, lane.bytes);
    return longest;
  }

  /// For a step of another batch, under whose number the timeline shows it.
  void count_as(const Batch& whole) {
    id = whole.id;
    recorder = whole.recorder;
  }

  /// Gives an empty batch its kind, and the lanes that every batch of that kind has.
  void lay_out(Kind new_kind, int ranks) {
    kind = new_kind;
    if (kind == Kind::Allreduce) lanes.resize(1);
    if (scatters()) lanes.resize(ranks);
    if (kind == Kind::Alltoall) incoming.resize(ranks);
  }

  /// Empties a batch that has finished, and lays it out again. Lanes that stay keep their room.
  void reuse(Kind new_kind, int ranks) {
    state = State::Running;
    scatter_bytes = 0;
    root.reset();
    if (new_kind == Kind::Broadcast) lanes.clear();
    for (Lane& lane : lanes) lane.clear();
    for (Lane& lane : incoming) lane.clear();
    lay_out(new_kind, ranks);
  }

  /// In a Reducescatter, whose lanes are as long on one rank as on another.
  void fit_scatter_bytes() {
    scatter_bytes = std::ranges::max_element(lanes, {}, &Lane::bytes)->bytes;
  }

  /// In a Broadcast: the lane from that rank, which is made if there is none.
  Lane& lane_from(int source) {
    const auto lane = std::ranges::lower_bound(lanes, source, {}, &Lane::source);
    if (lane != lanes.end() && lane->source == source) return *lane;
    return *lanes.insert(lane, Lane{.source = source});
  }
};

}  // namespace halay
