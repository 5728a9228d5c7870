// The same as peers/workloads.py, which a test checks.

#include "benchmarks/workloads.h"

namespace bench {
namespace {

// In the order of backward.
TensorList resnet50() {
  std::vector<std::int64_t> sizes;
  const auto add = [&](std::int64_t in, std::int64_t out) {
    sizes.insert(sizes.end(), {in * out, out, out});
  };
  add(3 * 7 * 7, 64);
  std::int64_t channels = 64;
  for (const auto& [width, blocks] : {std::pair(64, 3), {128, 4}, {256, 6}, {512, 3}}) {
    for (int block = 0; block < blocks; ++block) {
      add(channels, width);
      add(width * 9, width);
      add(width, width * 4);
      if (block == 0) add(channels, width * 4);
      channels = width * 4;
    }
  }
  sizes.insert(sizes.end(), {channels * 1000, 1000});
  return {{sizes.rbegin(), sizes.rend()}};
}

}  // namespace

std::vector<Workload> all_workloads() {
  return {{"scalar", TensorList{{1}}, 500},
          {"64KiB", TensorList{{16'384}}, 300},
          {"1MiB", TensorList{{262'144}}, 200},
          {"16MiB", TensorList{{4'194'304}}, 30},
          {"256MB", TensorList{{64'000'000}}, 7},
          {"tiny1000", TensorList{std::vector<std::int64_t>(1000, 64)}, 20},
          {"resnet50", resnet50(), 15},
          {"train-deep", Model{100, 64, 32}, 60},
          {"train-wide", Model{8, 1024, 64}, 25}};
}

}  // namespace bench
