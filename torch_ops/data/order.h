#pragma once

#include <cstdint>
#include <numeric>
#include <random>
#include <vector>

namespace halay::detail {

/// The order of an epoch's samples. It does not use std::shuffle, whose result differs between
/// standard libraries, and so could between hosts.
inline std::vector<std::size_t> sample_order(std::size_t samples, bool shuffle, std::uint64_t seed,
                                             std::uint64_t epoch) {
  std::vector<std::size_t> order(samples);
  std::iota(order.begin(), order.end(), 0);
  if (!shuffle) return order;
  std::seed_seq seeds{seed, seed >> 32, epoch, epoch >> 32};
  std::mt19937_64 random(seeds);
  for (std::size_t left = samples; left > 1; --left)
    std::swap(order[left - 1], order[random() % left]);
  return order;
}

}  // namespace halay::detail
