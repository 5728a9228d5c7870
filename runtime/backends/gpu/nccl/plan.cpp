#include "runtime/backends/gpu/nccl/plan.h"

namespace halay::cuda {
namespace {

// Below this, a second call of NCCL costs more than the bytes that it saves.
constexpr std::size_t kLeastBytesToSlice = std::size_t{16} << 10;

// Up to so many pieces from each rank are broadcast where they lie, with a call for each.
constexpr std::size_t kMostBroadcastPieces = 4;

}  // namespace

void Plan::start(const Reduction& reduction, const Lane& lane) {
  lane_ = &lane;
  rows_ = nullptr;
  piece_ = taken_ = 0;
  const bool drops_nan = reduction.is_real_float() && (reduction.op == Min || reduction.op == Max);
  // NCCL adds float16 in float16, where a sum overflows, and values that are divided first vanish.
  gathers_ = drops_nan || reduction.is_elementwise() || reduction.is_bitwise() ||
             reduction.dtype == DataType::Float16 || reduction.dtype == DataType::Int16 ||
             reduction.dtype == DataType::UInt16;
  slices_ = gathers_ && ranks_ > 2 && lane.bytes >= kLeastBytesToSlice;
  pack_factor_ = gathers_ ? 1 : reduction.prescale;
  unpack_factor_ = gathers_ ? 1 : reduction.postscale / reduction.divisor;
}

void Plan::start_scatter(const Batch& batch, int rank) {
  start(batch.reduction, batch.lanes[rank]);
  rows_ = &batch;
  slices_ = false;
}

bool Plan::start_gather(const Batch& batch, int rank) {
  std::size_t pieces = 0, bytes = 0;
  for (const Lane& lane : batch.lanes) {
    pieces += lane.pieces.size();
    bytes += lane.bytes;
  }
  // Every row is as long as the longest, which must not add more than a quarter.
  if (ranks_ == 1 || std::ssize(batch.lanes) != ranks_ || pieces <= kMostBroadcastPieces * ranks_ ||
      batch.extent() * ranks_ > bytes + bytes / 4) {
    return false;
  }
  start_scatter(batch, rank);
  gathers_ = false;
  pack_factor_ = unpack_factor_ = 1;
  return true;
}

void Plan::advance() {
  load_.packs.clear();
  load_.unpacks.clear();
  if (rows_ != nullptr && !rows_->reduces()) {
    take_gathered_rows();
    return;
  }
  if (rows_ != nullptr) {
    take_rows();
    return;
  }
  if (slices_) {
    take_slices();
    return;
  }
  if (!gathers_ && lane_->pieces.size() == 1) {
    take_whole(lane_->pieces.front());
    return;
  }

  // Gathered rows fill the buffer from its start, and this rank's own is packed behind them.
  const std::size_t capacity =
      buffer_.size() / (gathers_ ? ranks_ + 1 : 1) / kUnitBytes * kUnitBytes;
  std::byte* packed = buffer_.data() + (gathers_ ? capacity * ranks_ : 0);
  load_.send = packed;
  load_.receive = buffer_.data();
  load_.bytes = pack(packed, load_.receive, capacity);
}

// Returns the bytes that it has taken, with their padding.
std::size_t Plan::pack(std::byte* packed, const std::byte* results, std::size_t capacity) {
  std::size_t used = 0;
  while (!is_last() && used < capacity) {
    const Piece& piece = lane_->pieces[piece_];
    const std::size_t bytes = std::min(piece.bytes - taken_, capacity - used);
    load_.packs.push_back({piece.input + taken_, packed + used, bytes});
    load_.unpacks.push_back({results + used, piece.output + taken_, bytes});
    used += (bytes + kUnitBytes - 1) / kUnitBytes * kUnitBytes;
    taken_ += bytes;
    if (taken_ < piece.bytes) continue;
    ++piece_;
    taken_ = 0;
  }
  return used;
}

// The first half of the buffer has the slices that are sent, and later the results. The second has
// those that arrive.
void Plan::take_slices() {
  const std::size_t step = kUnitBytes * ranks_;
  const std::size_t capacity = buffer_.size() / 2 / step * step;
  load_.send = load_.joined = buffer_.data();
  load_.receive = buffer_.data() + capacity;
  load_.bytes = (pack(load_.joined, load_.joined, capacity) + step - 1) / step * kUnitBytes;
}

// NCCL reduces the rows in place. Gathered ones arrive behind those that are sent.
void Plan::take_rows() {
  const std::size_t capacity =
      buffer_.size() / (gathers_ ? 2 : 1) / ranks_ / kUnitBytes * kUnitBytes;
  const std::size_t begin = taken_;
  taken_ = std::min(begin + capacity, rows_->scatter_bytes);
  load_.bytes = (taken_ - begin + kUnitBytes - 1) / kUnitBytes * kUnitBytes;
  load_.send = buffer_.data();
  load_.receive = buffer_.data() + (gathers_ ? ranks_ : lane_ - rows_->lanes.data()) * load_.bytes;
  std::byte* row = buffer_.data();
  for (const Lane& lane : rows_->lanes) {
    lane.for_each(begin, taken_, [&](const Piece& piece) {
      load_.packs.push_back({piece.input, row + piece.offset, piece.bytes});
    });
    row += load_.bytes;
  }
  lane_->for_each(begin, taken_, [&](const Piece& piece) {
    load_.unpacks.push_back({load_.receive + piece.offset, piece.output, piece.bytes});
  });
}

// NCCL gathers the rows in place.
void Plan::take_gathered_rows() {
  const std::size_t capacity = buffer_.size() / ranks_ / kUnitBytes * kUnitBytes;
  const std::size_t begin = taken_;
  taken_ = std::min(begin + capacity, rows_->extent());
  load_.bytes = (taken_ - begin + kUnitBytes - 1) / kUnitBytes * kUnitBytes;
  load_.receive = buffer_.data();
  load_.send = buffer_.data() + lane_->source * load_.bytes;
  for (const Lane& lane : rows_->lanes) {
    std::byte* row = buffer_.data() + lane.source * load_.bytes;
    lane.for_each(begin, taken_, [&](const Piece& piece) {
      if (&lane == lane_) load_.packs.push_back({piece.input, row + piece.offset, piece.bytes});
      if (piece.output != piece.input)
        load_.unpacks.push_back({row + piece.offset, piece.output, piece.bytes});
    });
  }
}

// A lone tensor needs no buffer, and a kernel only if it is scaled.
void Plan::take_whole(const Piece& piece) {
  if (pack_factor_ != 1) load_.packs.push_back({piece.input, piece.output, piece.bytes});
  if (unpack_factor_ != 1) load_.unpacks.push_back({piece.output, piece.output, piece.bytes});
  load_.send = load_.packs.empty() ? piece.input : piece.output;
  load_.receive = piece.output;
  load_.bytes = piece.bytes;
  piece_ = 1;
}

}  // namespace halay::cuda
