// Sizes past 32 bits. With HALAY_TEST_FULL_SIZE=1 they really are, which takes 13 GiB on 2 or 3
// ranks. Otherwise the same ops are a thousandth as long, and so are their chunks. The first test
// takes only 2 GiB on each rank, so the suite also runs that one at its full size.

#include <gtest/gtest.h>
#include <halay/runtime.h>

#include <algorithm>

#include "runtime/core/launch_environment.h"
#include "tests/support/gpu.h"
#include "tests/support/ranks.h"

namespace halay {
namespace {

class Huge : public testing::Test {
 protected:
  // A pattern of prime length shows a chunk that lands in the wrong place.
  static constexpr std::int64_t kPeriod = 251;

  static bool is_full_size() { return number_in("HALAY_TEST_FULL_SIZE") == 1; }
  static std::int64_t two_to_the(int power) { return 1L << (is_full_size() ? power : power - 10); }

  static Settings settings() {
    Settings settings = Settings::from_environment();
    if (!is_full_size()) settings.chunk_bytes = 1024;
    return settings;
  }

  template <typename T>
  static std::vector<T> pattern(std::int64_t count, int factor) {
    std::vector<T> values(count);
    for (std::int64_t i = 0; i < std::min(count, kPeriod); ++i)
      values[i] = static_cast<T>((i + 1) * factor);
    for (std::int64_t at = kPeriod; at < count; at *= 2) {
      std::copy_n(values.begin(), std::min(at, count - at), values.begin() + at);
    }
    return values;
  }

  // Whether `count` values are the pattern from its element `first` on.
  template <typename T>
  static bool has_pattern(const T* values, std::int64_t count, int factor, std::int64_t first = 0) {
    const std::vector<T> start = pattern<T>(2 * kPeriod, factor);
    return std::equal(values, values + kPeriod, start.begin() + first % kPeriod) &&
           std::equal(values + kPeriod, values + count, values);
  }

  // Runs the op on the device under test. It is in place unless `output` is given, or allocated.
  template <typename T>
  std::vector<T> run(Request request, std::vector<T> values, std::int64_t output = -1) {
    request.signature.shape = {std::ssize(values)};
    std::vector<T> result;
    std::shared_ptr<std::byte> given, got;
    std::size_t size = values.size() * sizeof(T);
    request.input = request.output = values.data();
    if (test::uses_gpu()) {
      got = given = test::allocate_on_gpu(size, {});
      test::upload(given.get(), values.data(), size);
      values = std::vector<T>();
      request.input = request.output = given.get();
      request.signature.device = DeviceKind::Cuda;
      request.device_index = test::gpu_index();
      request.stream = test::test_stream();
    }
    request.allocate = [&](std::size_t bytes) -> void* {
      size = bytes;
      if (given) return (got = test::allocate_on_gpu(bytes, {})).get();
      result.resize(bytes / sizeof(T));
      return result.data();
    };
    if (output >= 0) request.output = request.allocate(output * sizeof(T));
    runtime_.run(request);
    if (!got) return std::move(result.empty() ? values : result);
    given.reset();
    result.resize(size / sizeof(T));
    test::download(result.data(), got.get(), size);
    return result;
  }

  template <typename T>
  void reduce_and_broadcast(DataType dtype, std::int64_t count) {
    for (const Collective collective : {Collective::Allreduce, Collective::Broadcast}) {
      const auto values = run({.signature = {collective, dtype, {}, Sum, 1, 1, size() - 1}},
                              pattern<T>(count, rank() + 1));
      EXPECT_TRUE(has_pattern(values.data(), count,
                              collective == Collective::Broadcast ? size() : total()));
    }
  }

  std::vector<std::uint8_t> result_of(Request request, std::int64_t count) {
    const bool scatters = request.signature.collective == Collective::Reducescatter;
    request.signature.dtype = DataType::UInt8;
    return run(request, pattern<std::uint8_t>(count, rank() + 1),
               scatters ? scattered_rows(count, rank(), size()) : -1);
  }

  void join() { runtime_.join({.device = test::uses_gpu() ? test::gpu_index() : -1}); }

  static int total() { return size() * (size() + 1) / 2; }

 private:
  Runtime runtime_{settings()};
};

TEST_F(Huge, ReducesAndBroadcastsMoreThan2To31ElementsOfUint8) {
  reduce_and_broadcast<std::uint8_t>(DataType::UInt8, two_to_the(31) + 16);
}

TEST_F(Huge, ReducesAndBroadcastsMoreThan2To31BytesOfFloat32) {
  reduce_and_broadcast<float>(DataType::Float32, two_to_the(29) + 4);
}

TEST_F(Huge, StandsInForMoreThan2To31Elements) {
  const std::int64_t count = two_to_the(31) + 16;
  if (rank() != 0) {
    const auto sum = result_of({.signature = {.op = Sum}}, count);
    EXPECT_TRUE(has_pattern(sum.data(), count, total() - 1));
  }
  join();
}

TEST_F(Huge, AdasumKeepsEqualInputsOfMoreThan2To31Bytes) {
  const std::int64_t count = two_to_the(29) + 4;
  const auto result = run({.signature = {.op = Adasum}}, pattern<float>(count, 1));
  EXPECT_TRUE(has_pattern(result.data(), count, 1));
}

TEST_F(Huge, GathersMoreThan2To31Bytes) {
  const std::int64_t each = two_to_the(30) + 8;
  const auto all = result_of({.signature = {.collective = Collective::Allgather}}, each);
  ASSERT_EQ(all.size(), each * size());
  for (int r = 0; r < size(); ++r) EXPECT_TRUE(has_pattern(all.data() + r * each, each, r + 1));
}

TEST_F(Huge, ScattersMoreThan2To31Elements) {
  const std::int64_t each = two_to_the(31) / size() + 1000, count = each * size();
  {
    const auto own =
        result_of({.signature = {.collective = Collective::Reducescatter, .op = Sum}}, count);
    EXPECT_TRUE(has_pattern(own.data(), each, total(), rank() * each));
  }
  // One rank's rows for the next are that many by themselves.
  std::vector<std::int64_t> splits(size(), 0);
  splits[(rank() + 1) % size()] = count;
  const auto got =
      result_of({.signature = {.collective = Collective::Alltoall}, .splits = splits}, count);
  ASSERT_EQ(got.size(), count);
  EXPECT_TRUE(has_pattern(got.data(), count, (rank() + size() - 1) % size() + 1));
}

}  // namespace
}  // namespace halay
