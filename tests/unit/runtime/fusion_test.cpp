#include "runtime/collectives/fusion.h"

#include <gtest/gtest.h>

#include "runtime/backends/chunk_size.h"
#include "runtime/backends/chunks.h"

namespace halay {
namespace {

using Groups = std::vector<std::vector<std::size_t>>;

Groups groups_of(const std::vector<std::pair<Signature, std::size_t>>& ops, std::size_t threshold) {
  static std::array<std::byte, 1> somewhere;
  const Group members(0, {0, 1}, 0);
  std::vector<AgreedTensor> round;
  round.reserve(ops.size());
  for (const auto& [signature, bytes] : ops) {
    round.push_back({&signature,
                     &members,
                     tensor_of(signature, 0),
                     somewhere.data(),
                     somewhere.data(),
                     bytes,
                     {}});
  }
  Groups groups;
  for (const Fused& fused : fuse(round, threshold)) groups.push_back(fused.positions);
  return groups;
}

TEST(Fusion, JoinsOpsOfOneKindPastOthers) {
  const Signature half{.dtype = DataType::Float16}, brain{.dtype = DataType::BFloat16},
      scaled{.dtype = DataType::Float16, .prescale = 2},
      gpu{.dtype = DataType::Float16, .device = DeviceKind::Cuda},
      from_0{.collective = Collective::Broadcast},
      from_1{.collective = Collective::Broadcast, .dtype = DataType::Int8, .root = 1};
  EXPECT_EQ(
      groups_of({{half, 8}, {brain, 8}, {from_0, 8}, {half, 8}, {scaled, 8}, {from_1, 3}, {gpu, 8}},
                100),
      (Groups{{0, 3}, {1}, {2, 5}, {4}, {6}}));
}

TEST(Fusion, KeepsToTheThreshold) {
  const Signature s;
  EXPECT_EQ(groups_of({{s, 40}, {s, 60}, {s, 4}, {s, 400}, {s, 4}}, 100),
            (Groups{{0, 1}, {2}, {3}, {4}}));
  EXPECT_EQ(groups_of({{s, 4}, {s, 4}}, 0), (Groups{{0}, {1}}));
}

TEST(Chunks, SlicesCoverARangeOnceAndSplitNoElement) {
  constexpr std::size_t kBegin = std::size_t{1} << 33;
  for (const std::size_t bytes : {1, 16, 64, 65, 1000, 262144}) {
    for (int count = 1; count < 70; ++count) {
      const Range range{kBegin, kBegin + bytes};
      std::size_t next = range.begin;
      for (int i = 0; i < count; ++i) {
        const Range slice = range.slice(i, count);
        EXPECT_EQ(slice.begin, next);
        EXPECT_TRUE(slice.end % kCutBytes == 0 || slice.end == range.end);
        next = slice.end;
      }
      EXPECT_EQ(next, range.end);
    }
  }
}

TEST(Chunks, HaveASizeThatFollowsTheJobsShape) {
  EXPECT_EQ(choose_chunk_bytes({}, {.ranks = 3}), 192 << 10);
  EXPECT_EQ(choose_chunk_bytes({}, {.ranks = 64}), 256 << 10);
  EXPECT_EQ(choose_chunk_bytes({}, {.ranks = 128}), 512 << 10);
  EXPECT_EQ(choose_chunk_bytes({}, {.ranks = 3, .crowded = true}), 256 << 10);
  EXPECT_EQ(choose_chunk_bytes({}, {.ranks = 3, .hosts = 3}), 256 << 10);
  EXPECT_EQ(choose_chunk_bytes({}, {.ranks = 99, .hosts = 99}), 2 << 20);
  EXPECT_EQ(choose_chunk_bytes({.chunk_bytes = 1024}, {.ranks = 2}), 1024);
}

}  // namespace
}  // namespace halay
