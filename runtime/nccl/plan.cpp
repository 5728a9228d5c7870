#include "runtime/nccl/plan.h"

#include <bit>

namespace halay::cuda {

void Plan::start(const Reduction& reduction, const Lane& lane) {
  lane_ = &lane;
  scatter_ = nullptr;
  piece_ = taken_ = 0;
  const bool drops_nan = reduction.is_real_float() && (reduction.op == Min || reduction.op == Max);
  gathers_ = drops_nan || reduction.is_elementwise() || reduction.dtype == DataType::Int16 ||
             reduction.dtype == DataType::UInt16;

  // NCCL adds float16 in float16, so an Average divides first, lest the sum overflow. It divides by
  // a power of two, which rounds nothing but the smallest values.
  const double early = reduction.dtype == DataType::Float16
                           ? std::bit_ceil(static_cast<unsigned>(reduction.divisor))
                           : 1;
  pack_factor_ = gathers_ ? 1 : reduction.prescale / early;
  unpack_factor_ = gathers_ ? 1 : reduction.postscale * early / reduction.divisor;
}

void Plan::start_scatter(const Batch& batch, int rank) {
  start(*batch.reduction, batch.lanes[rank]);
  scatter_ = &batch;
}

void Plan::advance() {
  load_.packs.clear();
  load_.unpacks.clear();
  if (scatter_ != nullptr) return take_rows();
  if (!gathers_ && lane_->pieces.size() == 1) return take_whole(lane_->pieces.front());

  // Gathered rows fill the buffer from its start, and this rank's own is packed behind them.
  const std::size_t capacity =
      buffer_.size() / (gathers_ ? ranks_ + 1 : 1) / kUnitBytes * kUnitBytes;
  std::byte* packed = buffer_.data() + (gathers_ ? capacity * ranks_ : 0);
  load_.send = packed;
  load_.receive = buffer_.data();
  load_.bytes = 0;
  while (!is_last() && load_.bytes < capacity) {
    const Piece& piece = lane_->pieces[piece_];
    const std::size_t bytes = std::min(piece.bytes - taken_, capacity - load_.bytes);
    load_.packs.push_back({piece.input + taken_, packed + load_.bytes, bytes});
    load_.unpacks.push_back({load_.receive + load_.bytes, piece.output + taken_, bytes});
    load_.bytes += (bytes + kUnitBytes - 1) / kUnitBytes * kUnitBytes;
    taken_ += bytes;
    if (taken_ < piece.bytes) continue;
    ++piece_;
    taken_ = 0;
  }
}

// NCCL reduces the rows in place. Gathered ones arrive behind those that are sent.
void Plan::take_rows() {
  const std::size_t capacity =
      buffer_.size() / (gathers_ ? 2 : 1) / ranks_ / kUnitBytes * kUnitBytes;
  const std::size_t begin = taken_;
  taken_ = std::min(begin + capacity, scatter_->scatter_bytes);
  load_.bytes = (taken_ - begin + kUnitBytes - 1) / kUnitBytes * kUnitBytes;
  load_.send = buffer_.data();
  load_.receive =
      buffer_.data() + (gathers_ ? ranks_ : lane_ - scatter_->lanes.data()) * load_.bytes;
  std::byte* row = buffer_.data();
  for (const Lane& lane : scatter_->lanes) {
    lane.for_each(begin, taken_, [&](const Piece& piece) {
      load_.packs.push_back({piece.input, row + piece.offset, piece.bytes});
    });
    row += load_.bytes;
  }
  lane_->for_each(begin, taken_, [&](const Piece& piece) {
    load_.unpacks.push_back({load_.receive + piece.offset, piece.output, piece.bytes});
  });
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
