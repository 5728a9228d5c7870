// Ops on several buffers, as if they lay end to end.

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

// Tensors of which each member has a run of another length, or none.
struct Rows {
  Rows(Collective collective, int size) : request{.name = "rows"} {
    Signature& signature = request.signature;
    signature = {.collective = collective, .dtype = Float32, .shape = {0}};
    signature.counts.assign(size, 0);
    for (int row = 0; row < kRows; ++row) {
      for (int member = 0; member < size; ++member) {
        const std::int64_t count = (row + member) % 7 == 0 ? 0 : 900 + 37 * (row % 3) + member;
        request.block_counts.push_back(count);
        signature.counts[member] += count;
        signature.shape[0] += count;
      }
    }
  }

  Bytes values(int rank, std::size_t block) const {
    return small_bytes(Float32, rank, request.block_counts[block], block);
  }

  static constexpr int kRows = 14;
  Request request;
};

CONFORMANCE_TEST(GathersRowsOfBlocks) {
  for (const bool in_place : {true, false}) {
    Rows rows(Collective::AllgatherBlocks, size());
    std::vector<Buffer> inputs, outputs;
    for (std::size_t i = 0; i < rows.request.block_counts.size(); ++i) {
      const Buffer& input = inputs.emplace_back(rows.values(rank(), i), /*misalignment=*/i % 3 * 4);
      const Buffer& output = outputs.emplace_back(in_place ? input : Buffer(input.read().size()));
      rows.request.blocks.push_back({input.data(), output.data()});
    }
    run(rows.request);
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      EXPECT_TRUE(outputs[i].read() == rows.values(static_cast<int>(i) % size(), i)) << i;
    }
  }
}

CONFORMANCE_TEST(ReducesAndScattersRowsOfBlocks) {
  Rows rows(Collective::ReducescatterBlocks, size());
  rows.request.signature.op = Sum;
  std::vector<Buffer> inputs, outputs;
  for (std::size_t i = 0; i < rows.request.block_counts.size(); ++i) {
    const Bytes own = rows.values(rank(), i);
    rows.request.blocks.push_back(
        {inputs.emplace_back(own).data(), outputs.emplace_back(own.size()).data()});
  }
  run(rows.request);
  for (std::size_t i = rank(); i < outputs.size(); i += size()) {
    std::vector<std::vector<Number>> all(size());
    for (int r = 0; r < size(); ++r) all[r] = decode(Float32, rows.values(r, i));
    EXPECT_TRUE(outputs[i].read() == encode(Float32, reference(rows.request.signature, all))) << i;
    EXPECT_TRUE(inputs[i].read() == rows.values(rank(), i)) << i;
  }

  ++rows.request.block_counts.back();
  EXPECT_TRUE(fails(ErrorCode::InvalidArgument, {"do not add up"}, [&] { run(rows.request); }));
}

}  // namespace
}  // namespace halay::test
