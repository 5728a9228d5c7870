#pragma once

#include <array>
#include <cstdint>

#include "runtime/collectives/batch.h"

namespace halay {

/// Where one rank has the bytes of a batch that the other ranks need, as offsets in its arena.
/// It lies in shared memory.
class Offer {
 public:
  /// A run of one lane's bytes that is contiguous in the arena.
  struct Run {
    std::uint64_t input;
    std::uint64_t output;  ///< Only with kOwnSlice.
    std::size_t bytes;
  };

  /// What the other ranks may do with those bytes, as bits.
  enum Access : std::uint64_t {
    kNone = 0,
    kReadAny = 1,   ///< Read any of the inputs, since the batch does not change them.
    kOwnSlice = 2,  ///< In an allreduce: read their slices of the inputs, and write the outputs'.
    kAnyAccess = 3,
  };

  /// Returns the Access. None if an input is not in the arena, or they lie in too many places.
  std::uint64_t describe(const Batch& batch, int rank);

  /// The run that starts at `position`, which must lie in a lane that the others need.
  Run run_at(std::size_t lane, std::size_t position) const;

 private:
  static constexpr std::size_t kMostEntries = 248;

  struct Entry {
    std::uint64_t lane;
    std::uint64_t end;  // In the lane.
    // Added to a position in the lane, modulo 2^64, these give offsets in the arena.
    std::uint64_t input_shift;
    std::uint64_t output_shift;
  };

  bool append(const Entry& entry);

  std::uint64_t count_;
  std::array<Entry, kMostEntries> entries_;  // By lane and end.
};

}  // namespace halay
