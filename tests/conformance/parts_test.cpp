// An allreduce of several buffers, as if they lay end to end.

#include "tests/conformance/fixture.h"

namespace halay::test {
namespace {

using enum DataType;

CONFORMANCE_TEST(ReducesPartsHoweverEachRankCutsThem) {
  if (on_gpu()) GTEST_SKIP() << "only CPU ops have parts";
  constexpr std::int64_t kCount = 70'001;
  const std::array<std::int64_t, 4> counts{rank() + 1, 0, 40'000 - rank(), 30'000};
  const Signature signature = allreduce_of(Float32, {kCount}, Sum);
  const Bytes own = encode(Float32, small_numbers(Float32, rank(), kCount, 1));

  Request request{.name = "parts", .signature = signature};
  std::vector<Buffer> outputs;
  const std::byte* next = own.data();
  for (const std::int64_t& count : counts) {
    const Buffer& output = outputs.emplace_back(Bytes(count * 4));
    request.parts.push_back({"part", {&count, 1}, next, output.data()});
    next += count * 4;
  }
  runtime().run(request);

  Bytes joined;
  for (const Buffer& output : outputs) std::ranges::copy(output.read(), std::back_inserter(joined));
  Op whole = start_small("parts", signature, 1);
  EXPECT_TRUE(is_right(whole, 1));
  EXPECT_TRUE(joined == whole.bytes());
}

CONFORMANCE_TEST(RefusesPartsThatDoNotMakeUpTheTensor) {
  std::array<float, 4> values{};
  const std::array<std::int64_t, 1> four{4};
  const Part part{"p", four, values.data(), values.data()};
  const auto refused = [&](const Signature& signature, const Part& given, std::string_view reason) {
    return fails(ErrorCode::InvalidArgument, {"\"bad\"", reason}, [&] {
      runtime().submit({.name = "bad", .signature = signature, .parts = {given}});
    });
  };
  EXPECT_TRUE(refused(allreduce_of(Float32, {3}, Sum), part, "more elements"));
  EXPECT_TRUE(refused(allreduce_of(Float32, {5}, Sum), part, "fewer elements"));
  EXPECT_TRUE(refused(broadcast_of(Float32, {4}, 0), part, "only an allreduce"));
  EXPECT_TRUE(
      refused(allreduce_of(Float32, {4}, Sum), {"p", four, nullptr, nullptr}, "\"p\" is missing"));
}

}  // namespace
}  // namespace halay::test
