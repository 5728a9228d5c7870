// The parts of the GPU path that need no CUDA.

#include <gtest/gtest.h>

#include <random>

#include "runtime/backends/gpu/cuda/choice.h"
#include "runtime/backends/gpu/cuda/device_clock.h"
#include "tests/support/errors.h"

namespace halay::test {
namespace {

using namespace std::chrono_literals;
using cuda::GpuInfo;

GpuInfo card(unsigned char uuid, int visible = 2, int nccl = 22809) {
  return {{uuid}, 0, visible, nccl};
}

TEST(GpuChoice, TellsGpusApartByHostAndUuid) {
  const Tree tree({0, 0, 1, 1}, {"a", "b"});
  const auto choose = [&](const std::vector<GpuInfo>& cards) {
    return cuda::choose(cards, tree, GpuOperations::Auto);
  };
  const cuda::Choice apart = choose({card(1), card(2), card(1), card(2)});
  EXPECT_TRUE(apart.nccl && apart.warning.empty());

  const cuda::Choice one = choose({card(1), card(2), card(3, 1), card(3, 1)});
  EXPECT_FALSE(one.nccl);
  EXPECT_TRUE(
      mentions(one.warning, {"ranks 2-3 (b) share GPU 0 (GPU-03000000-0000-", "sees 1 GPU:"}));
  EXPECT_TRUE(mentions(choose({card(1), card(1), card(3), card(3)}).warning,
                       {"ranks 0-1 (a)", "one of 2 shared GPUs", "halay::device()"}));
}

TEST(GpuChoice, NeedsOneRecentNcclEverywhere) {
  const Tree tree({0, 1}, {"a", "b"});
  for (const auto& [version, text] : {std::pair{0, "built without NCCL on rank 1"},
                                      {2708, "NCCL is 2.7.8 on rank 1"},
                                      {22605, "2.27 or later"},
                                      {22809 + 100, "2.28.9 on rank 0, but 2.29.9 on rank 1"}}) {
    const std::vector cards{card(1), card(2, 2, version)};
    const cuda::Choice choice = cuda::choose(cards, tree, GpuOperations::Auto);
    EXPECT_FALSE(choice.nccl);
    EXPECT_TRUE(mentions(choice.warning, {text}));
    EXPECT_TRUE(
        fails(ErrorCode::Aborted, {text}, [&] { cuda::choose(cards, tree, GpuOperations::Nccl); }));
    EXPECT_EQ(cuda::choose(cards, tree, GpuOperations::Host).warning, "");
  }
}

TEST(DeviceClock, FollowsADeviceWhoseClockDrifts) {
  for (const double rate : {1.0, 1.0001, 0.9999}) {
    std::mt19937 random(3);
    const auto some = [&](unsigned most) { return std::chrono::microseconds(random() % most); };
    cuda::DeviceClock clock;
    Clock::time_point host(1h), last_passed = host, last_placed;
    for (int batch = 0; batch < 5000; ++batch) {
      // Three events are queued at once, of which the first finds the stream idle.
      host += some(20'000);
      std::vector<cuda::DeviceClock::Reading> readings;
      std::vector<Clock::time_point> truth;
      for (int i = 0; i < 3; ++i) {
        truth.push_back(i == 0 ? host + 5us : truth.back() + some(3000));
        readings.push_back({host, std::chrono::round<Duration>((truth[i] - last_passed) * rate)});
        last_passed = truth[i];
      }
      host = last_passed + some(500);
      clock.place(readings, host);
      for (int i = 0; i < 3; ++i) {
        ASSERT_GE(readings[i].passed, std::max(readings[i].queued, last_placed));
        ASSERT_LT(std::chrono::abs(readings[i].passed - truth[i]), rate > 1 ? 200us : 10us);
        last_placed = readings[i].passed;
      }
      ASSERT_EQ(readings[2].passed - readings[1].passed, readings[2].since_last);
    }
  }
}

}  // namespace
}  // namespace halay::test
