// Buffers from allocate_shared_memory() give the same bits as any others.

#include <halay/shared_memory.h>

#include <algorithm>

#include "tests/conformance/fixture.h"

namespace halay::test {
namespace {

// Starts off a cache line, with a guard on both sides.
class SharedBuffer {
 public:
  explicit SharedBuffer(const Bytes& content)
      : size_(content.size()),
        memory_(allocate_shared_memory(size_ + 2 * kMargin), free_shared_memory) {
    std::fill_n(data() - kMargin, size_ + 2 * kMargin, std::byte{0x5a});
    std::ranges::copy(content, data());
  }

  std::byte* data() const { return static_cast<std::byte*>(memory_.get()) + kMargin; }

  Bytes read() const {
    EXPECT_EQ(std::count(data() - kMargin, data(), std::byte{0x5a}), kMargin);
    EXPECT_EQ(std::count(data() + size_, data() + size_ + kMargin, std::byte{0x5a}), kMargin);
    return {data(), data() + size_};
  }

 private:
  static constexpr std::size_t kMargin = 16;

  std::size_t size_;
  std::shared_ptr<void> memory_;
};

// Their sums are rounded, so the order of the ranks shows.
Bytes uneven_values(DataType dtype, int rank, std::size_t count) {
  std::vector<Number> numbers = small_numbers(dtype, rank, count, 1);
  if (epsilon_of(dtype) == 0) return encode(dtype, numbers);
  for (Number& number : numbers) number *= 0.37 + 0.21 * rank;
  return encode(dtype, numbers);
}

CONFORMANCE_TEST(ReducesSharedBuffersToTheSameBits) {
  if (on_gpu()) GTEST_SKIP() << "only CPU buffers are shared";
  if (GetParam() == Tuning::Tiny) GTEST_SKIP() << "shared buffers are not cut into chunks";
  using enum DataType;
  constexpr std::int64_t kCount = 17'001;
  for (const auto& [dtype, op] : {std::pair(Float32, Average),
                                  {BFloat16, Sum},
                                  {Int8, Average},
                                  {Complex64, Product},
                                  {Float32, Adasum}}) {
    const Signature signature = allreduce_of(dtype, {kCount}, op);
    const Bytes own = uneven_values(dtype, rank(), kCount);
    const Bytes expected = start("shared", signature, own).bytes();

    const SharedBuffer input(own), output{Bytes(own.size())};
    runtime().run({"shared", signature, input.data(), output.data()});
    EXPECT_TRUE(output.read() == expected);
    EXPECT_TRUE(input.read() == own);

    Bytes ordinary(own.size());
    runtime().run({"shared", signature, input.data(), ordinary.data()});
    EXPECT_TRUE(ordinary == expected);

    ordinary = own;
    std::byte* mixed = rank() == size() - 1 ? ordinary.data() : input.data();
    runtime().run({"shared", signature, mixed, mixed});
    EXPECT_TRUE((rank() == size() - 1 ? ordinary : input.read()) == expected);
  }
}

CONFORMANCE_TEST(ReadsEveryCollectiveFromSharedBuffers) {
  if (on_gpu()) GTEST_SKIP() << "only CPU buffers are shared";
  if (GetParam() == Tuning::Tiny) GTEST_SKIP() << "shared buffers are not cut into chunks";
  using enum DataType;
  constexpr std::int64_t kRow = 4'099;
  for (const Signature& signature :
       {broadcast_of(Float32, {2, kRow}, size() - 1), allgather_of(Float32, {rank() + 1, kRow}),
        alltoall_of(Float32, {size(), kRow}), reducescatter_of(Float32, {size() + 1, kRow}, Sum)}) {
    const Bytes own = uneven_values(Float32, rank(), signature.shape[0] * kRow);
    const auto result_from = [&](const std::byte* input) {
      Bytes output(own.size());
      const auto allocate = [&](std::size_t bytes) {
        output.resize(bytes);
        return output.data();
      };
      runtime().run({"shared", signature, input, output.data(), allocate});
      return output;
    };
    const SharedBuffer input(own);
    EXPECT_TRUE(result_from(input.data()) == result_from(own.data()))
        << name_of(signature.collective);
    EXPECT_TRUE(input.read() == own);
  }
}

}  // namespace
}  // namespace halay::test
