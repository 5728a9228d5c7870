#pragma once

#include <span>

#include "runtime/backends/gpu/nccl/device_code.h"
#include "runtime/collectives/batch.h"

namespace halay::cuda {

/// Holds a batch of the default size with the padding between its tensors.
inline constexpr std::size_t kBufferBytes = std::size_t{33} << 20;

/// One pack, one call of NCCL and one unpack. Either list may be empty.
struct Load {
  std::vector<Copy> packs;
  std::vector<Copy> unpacks;
  const std::byte* send = nullptr;
  std::byte* receive = nullptr;
  std::size_t bytes = 0;        ///< Of one rank's row, with the padding that keeps tensors aligned.
  std::byte* joined = nullptr;  ///< Where the reduced slices of all ranks go, if there are slices.
};

/// How lanes are reduced or gathered on a GPU, a load at a time. The cuts depend only on the sizes,
/// so they are the same on every rank. Its lists keep their room from one lane to the next.
class Plan {
 public:
  /// `buffer` is the fusion buffer.
  Plan(std::span<std::byte> buffer, int ranks) : buffer_(buffer), ranks_(ranks) {}

  void start(const Reduction& reduction, const Lane& lane);

  /// For a reducescatter on rank `rank`. Each load then sends a row to each rank.
  void start_scatter(const Batch& batch, int rank);

  /// For a batch that copies, on rank `rank`. Each load then gathers a row from each rank. Returns
  /// false, on all ranks, where a broadcast of each piece is better.
  bool start_gather(const Batch& batch, int rank);

  /// Moves on to the first load, or the next.
  void advance();
  const Load& load() const { return load_; }
  bool is_last() const {
    return rows_ != nullptr ? taken_ == rows_->extent() : piece_ == lane_->pieces.size();
  }

  /// True where NCCL lacks the type, or would give another result than a CPU. Each load is then
  /// gathered from all ranks, and a kernel reduces those rows into the first.
  bool gathers() const { return gathers_; }

  /// True if each rank gathers and reduces only its slice of a load, and a second call joins the
  /// results. That moves no more bytes than NCCL's own allreduce.
  bool slices() const { return slices_; }

  double pack_factor() const { return pack_factor_; }
  double unpack_factor() const { return unpack_factor_; }

 private:
  void take_whole(const Piece& piece);
  void take_rows();
  void take_gathered_rows();
  void take_slices();
  std::size_t pack(std::byte* packed, const std::byte* results, std::size_t capacity);

  std::span<std::byte> buffer_;
  int ranks_;

  const Lane* lane_ = nullptr;   // With rows, this rank's.
  const Batch* rows_ = nullptr;  // The batch, if it has a lane for each rank.
  bool gathers_ = false;
  bool slices_ = false;
  double pack_factor_ = 1;
  double unpack_factor_ = 1;

  std::size_t piece_ = 0;  // The next load starts in this piece,
  std::size_t taken_ = 0;  // after this many of its bytes, or of each rank's lane.
  Load load_;
};

}  // namespace halay::cuda
