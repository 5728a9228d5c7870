// Tensors past 2^31 elements, at full size. A program of its own, for its memory and time.

#include <gtest/gtest.h>
#include <halay/runtime.h>
#include <unistd.h>

#include <algorithm>

namespace halay {
namespace {

TEST(Huge, ReducesAndBroadcastsMoreThan2To31Elements) {
  constexpr std::int64_t kCount = (std::int64_t{1} << 31) + 16;
  if (sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE) < 2 * kCount * size()) {
    GTEST_SKIP() << "too little memory";
  }
  // A pattern of prime length shows a chunk that lands in the wrong place.
  constexpr std::int64_t kPeriod = 65521;
  const auto pattern = [](int factor) {
    std::vector<std::uint8_t> period(kPeriod);
    for (int i = 0; i < kPeriod; ++i) period[i] = static_cast<std::uint8_t>((i % 251 + 1) * factor);
    return period;
  };
  std::vector<std::uint8_t> values(kCount);
  const auto run = [&](Signature signature, int expected_factor) {
    const auto own = pattern(rank() + 1), expected = pattern(expected_factor);
    for (std::int64_t at = 0; at < kCount; at += kPeriod) {
      std::copy_n(own.begin(), std::min(kPeriod, kCount - at), values.begin() + at);
    }
    signature.dtype = DataType::UInt8;
    signature.shape = {kCount};
    runtime().run({.signature = signature, .input = values.data(), .output = values.data()});
    for (std::int64_t at = 0; at < kCount; at += kPeriod) {
      const auto first = values.begin() + at;
      ASSERT_TRUE(std::equal(first, first + std::min(kPeriod, kCount - at), expected.begin()))
          << at;
    }
  };
  run({.op = Sum}, size() * (size() + 1) / 2);
  run({.collective = Collective::Broadcast, .root = size() - 1}, size());
}

}  // namespace
}  // namespace halay
