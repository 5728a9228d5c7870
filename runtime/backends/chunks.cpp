#include "runtime/backends/chunks.h"

#include <cstring>

namespace halay {
namespace {

void copy(std::byte* to, const std::byte* from, std::size_t bytes, CopyQueue* later) {
  if (later != nullptr) {
    later->push(to, from, bytes);
  } else {
    std::memcpy(to, from, bytes);
  }
}

}  // namespace

Chunk ChunkQueue::pop(std::size_t bytes) {
  Batch* batch = batches_.front();
  const std::size_t longest = batch->extent();
  const std::size_t step = std::max(bytes / kCutBytes, std::size_t{1}) * kCutBytes;
  const Range range{next_, std::min(next_ + step, longest)};
  const bool last = range.end == longest;
  next_ = last ? 0 : range.end;
  if (last) batches_.pop_front();
  return {batch, range, last};
}

void pack(const Lane& lane, Range range, std::byte* to, CopyQueue* later) {
  lane.for_each(range.begin, range.end,
                [=](const Piece& p) { copy(to + p.offset, p.input, p.bytes, later); });
}

void unpack(const Lane& lane, Range range, const std::byte* from, CopyQueue* later) {
  lane.for_each(range.begin, range.end,
                [=](const Piece& p) { copy(p.output, from + p.offset, p.bytes, later); });
}

void pass_through(const Lane& lane, Range range) {
  lane.for_each(range.begin, range.end, [](const Piece& p) {
    if (p.output != p.input) std::memcpy(p.output, p.input, p.bytes);
  });
}

void RangeReducer::run(const Reduction& reduction, const Lane& lane, Range range, Into into,
                       std::byte* packed, std::span<CopyQueue> aside) {
  const auto reduce = [&](const Piece& piece, std::size_t skip, std::size_t bytes) {
    const std::size_t offset = piece.offset + skip;
    for (std::size_t source = 0; source < sources_.size(); ++source) {
      sources_[source] = source == rank_ ? piece.input + skip : packed_[source] + offset;
    }
    reducer_(reduction, {.sources = sources_.data(),
                         .source_count = static_cast<int>(sources_.size()),
                         .output = piece.output + skip,
                         .copy = into == Into::Both ? packed + offset : nullptr,
                         .bytes = bytes,
                         .side_copies = side_copies_.data(),
                         .side_copy_count = static_cast<int>(side_copies_.size())});
  };
  lane.for_each(range.begin, range.end, [&](const Piece& piece) {
    for (std::size_t done = 0, bytes = 0; done < piece.bytes; done += bytes) {
      bytes = piece.bytes - done;
      side_copies_.clear();
      if (bytes >= CopyQueue::kLeastBytes) {
        for (const CopyQueue& queue : aside) {
          const std::size_t next = queue.next_bytes();
          if (next > 0 && next < bytes) bytes = next / kCutBytes * kCutBytes;
        }
        for (CopyQueue& queue : aside) {
          if (queue.next_bytes() > 0) side_copies_.push_back(queue.take(bytes));
        }
      }
      reduce(piece, done, bytes);
    }
  });
}

}  // namespace halay
