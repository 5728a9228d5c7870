#include "runtime/backends/direct/offer.h"

#include <algorithm>
#include <span>
#include <utility>

#include "runtime/ipc/arena.h"

namespace halay {
namespace {

bool is_read_by_others(const Batch& batch, std::size_t lane, int rank) {
  if (batch.kind == Batch::Kind::Allreduce) return true;
  if (batch.scatters()) return std::cmp_not_equal(lane, rank);
  return batch.lanes[lane].source == rank;
}

}  // namespace

std::uint64_t Offer::describe(const Batch& batch, int rank) {
  const Arena& arena = Arena::get();
  const bool is_allreduce = batch.kind == Batch::Kind::Allreduce;
  std::uint64_t access = is_allreduce ? kAnyAccess : kReadAny;
  count_ = 0;
  for (std::size_t lane = 0; lane < batch.lanes.size(); ++lane) {
    if (!is_read_by_others(batch, lane, rank)) continue;
    for (const Piece& piece : batch.lanes[lane].pieces) {
      const std::optional<std::uint64_t> input = arena.locate(piece.input, piece.bytes);
      if (!input) return kNone;
      std::optional<std::uint64_t> output = input;
      if (is_allreduce && piece.output == piece.input) {
        access &= ~kReadAny;
      } else if (is_allreduce) {
        output = arena.locate(piece.output, piece.bytes);
      }
      if (!output) access &= ~kOwnSlice;
      const Entry entry{lane, piece.offset + piece.bytes, *input - piece.offset,
                        output.value_or(*input) - piece.offset};
      if (!append(entry)) return kNone;
    }
  }
  return access;
}

bool Offer::append(const Entry& entry) {
  if (count_ > 0) {
    Entry& last = entries_[count_ - 1];
    if (last.lane == entry.lane && last.input_shift == entry.input_shift &&
        last.output_shift == entry.output_shift) {
      last.end = entry.end;
      return true;
    }
  }
  if (count_ == kMostEntries) return false;
  entries_[count_++] = entry;
  return true;
}

Offer::Run Offer::run_at(std::size_t lane, std::size_t position) const {
  using Key = std::pair<std::uint64_t, std::uint64_t>;
  const Entry& entry =
      *std::ranges::upper_bound(std::span(entries_).first(count_), Key(lane, position), {},
                                [](const Entry& each) { return Key(each.lane, each.end); });
  return {entry.input_shift + position, entry.output_shift + position, entry.end - position};
}

}  // namespace halay
