#include "runtime/fusion/chunks.h"

#include <cstring>

namespace halay {

Chunk ChunkQueue::pop(std::size_t bytes) {
  Batch* batch = batches_.front();
  const std::size_t longest = std::ranges::max_element(batch->lanes, {}, &Lane::bytes)->bytes;
  const std::size_t step = std::max(bytes / kCutBytes, std::size_t{1}) * kCutBytes;
  const Range range{next_, std::min(next_ + step, longest)};
  const bool last = range.end == longest;
  next_ = last ? 0 : range.end;
  if (last) batches_.pop_front();
  return {batch, range, last};
}

void pack(const Lane& lane, Range range, std::byte* to) {
  lane.for_each(range.begin, range.end,
                [to](const Piece& p) { std::memcpy(to + p.offset, p.input, p.bytes); });
}

void unpack(const Lane& lane, Range range, const std::byte* from) {
  lane.for_each(range.begin, range.end,
                [from](const Piece& p) { std::memcpy(p.output, from + p.offset, p.bytes); });
}

void pass_through(const Lane& lane, Range range) {
  lane.for_each(range.begin, range.end, [](const Piece& p) {
    if (p.output != p.input) std::memcpy(p.output, p.input, p.bytes);
  });
}

void RangeReducer::run(const Reduction& reduction, const int* weights, const Lane& lane,
                       Range range, Into into, std::byte* packed) {
  lane.for_each(range.begin, range.end, [&](const Piece& piece) {
    for (std::size_t source = 0; source < sources_.size(); ++source) {
      sources_[source] = source == rank_ ? piece.input : packed_[source] + piece.offset;
    }
    reducer_(reduction, {.sources = sources_.data(),
                         .source_count = static_cast<int>(sources_.size()),
                         .weights = weights,
                         .output = into == Into::Packed ? packed + piece.offset : piece.output,
                         .copy = into == Into::Both ? packed + piece.offset : nullptr,
                         .bytes = piece.bytes});
  });
}

}  // namespace halay
