#pragma once

// A model whose training is exact. A gradient depends on the weights, so a batch that is lost,
// repeated or regrouped changes the result. The values stay small enough for a double.

#include <cstdint>
#include <span>
#include <vector>

namespace halay::test {

using Weights = std::span<std::uint64_t>;

inline std::uint64_t scramble(std::uint64_t value) {
  value = (value ^ (value >> 31)) * 0x9e3779b97f4a7c15;
  return value ^ (value >> 29);
}

inline void fill_weights(Weights weights, std::uint64_t seed) {
  for (std::uint64_t& weight : weights) weight = scramble(++seed) >> 48;
}

/// Makes each weight the sum of the samples' gradients, plus its old value if `keeps_weights`.
inline void apply_samples(Weights weights, std::int64_t epoch, const std::vector<int>& samples,
                          bool keeps_weights) {
  for (std::uint64_t& weight : weights) {
    std::uint64_t sum = keeps_weights ? weight : 0;
    for (const int sample : samples)
      sum += scramble(scramble(weight) + (epoch << 32) + sample) >> 48;
    weight = sum;
  }
}

inline std::uint64_t fingerprint(Weights weights) {
  std::uint64_t hash = 0;
  for (const std::uint64_t weight : weights) hash = scramble(hash + weight);
  return hash;
}

}  // namespace halay::test
