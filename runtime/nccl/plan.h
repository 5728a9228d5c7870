#pragma once

#include <algorithm>
#include <vector>

#include "runtime/fusion/batch.h"
#include "runtime/nccl/device_code.h"

namespace halay::cuda {

/// One fill of the fusion buffer.
struct Load {
  std::vector<Copy> packs;
  std::vector<Copy> unpacks;
  std::size_t bytes = 0;  ///< With the padding that keeps each tensor aligned.
};

/// Lays a lane out in loads of at most `capacity` bytes, which are packed at `in` and unpacked from
/// `out`. The layout depends only on the sizes, so it is the same on every rank.
inline std::vector<Load> plan_loads(const Lane& lane, std::size_t capacity, std::byte* in,
                                    const std::byte* out) {
  capacity = capacity / kUnitBytes * kUnitBytes;
  std::vector<Load> loads;
  for (const Piece& piece : lane.pieces) {
    for (std::size_t done = 0; done < piece.bytes;) {
      if (loads.empty() || loads.back().bytes == capacity) loads.emplace_back();
      Load& load = loads.back();
      const std::size_t bytes = std::min(piece.bytes - done, capacity - load.bytes);
      load.packs.push_back({piece.input + done, in + load.bytes, bytes});
      load.unpacks.push_back({out + load.bytes, piece.output + done, bytes});
      load.bytes += (bytes + kUnitBytes - 1) / kUnitBytes * kUnitBytes;
      done += bytes;
    }
  }
  return loads;
}

}  // namespace halay::cuda
