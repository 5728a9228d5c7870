// The kernels and their plans, without NCCL. Each tensor ends where its allocation does, so that
// compute-sanitizer sees an access past its end.

#include "runtime/backends/gpu/nccl/kernels.h"

#include <gtest/gtest.h>

#include "runtime/backends/gpu/nccl/plan.h"
#include "tests/support/gpu.h"
#include "tests/support/values.h"

namespace halay::test {
namespace {

using enum DataType;

class Tensor {
 public:
  explicit Tensor(const Bytes& content, std::size_t offset = 0)
      : offset_(offset), size_(content.size()) {
    void* memory = nullptr;
    EXPECT_EQ(cudaMalloc(&memory, offset + size_), cudaSuccess);
    memory_ = std::shared_ptr<void>(memory, cudaFree);
    upload(data(), content.data(), size_);
  }

  std::byte* data() const { return static_cast<std::byte*>(memory_.get()) + offset_; }
  std::size_t size() const { return size_; }

  Bytes read() const {
    Bytes bytes(size_);
    download(bytes.data(), data(), size_);
    return bytes;
  }

 private:
  std::size_t offset_, size_;
  std::shared_ptr<void> memory_;
};

class Kernels : public testing::Test {
 protected:
  void SetUp() override { ASSERT_EQ(cuda::load_kernels(), cudaSuccess); }

  static cudaStream_t stream() { return static_cast<cudaStream_t>(test_stream()); }

  // What a world of one does, for which NCCL's call changes nothing. Returns the number of loads.
  static int pack_and_unpack(const Reduction& reduction, const Lane& lane, const Tensor& buffer) {
    cuda::Plan plan({buffer.data(), buffer.size()}, 1);
    Reduction planned = reduction;  // NCCL never adds float16, but the kernels copy it alike.
    if (planned.dtype == Float16) planned.dtype = BFloat16;
    plan.start(planned, lane);
    int loads = 0;
    for (; !plan.is_last(); ++loads) {
      plan.advance();
      const cuda::Load& load = plan.load();
      EXPECT_EQ(load.send, load.receive);
      if (lane.pieces.size() > 1) {  // A lone tensor stays out of the buffer.
        EXPECT_LE(load.bytes, buffer.size());
        for (const cuda::Copy& pack : load.packs) EXPECT_EQ((pack.to - buffer.data()) % 16, 0);
      }
      EXPECT_EQ(launch_copies(load.packs, reduction.dtype, plan.pack_factor(), stream()),
                cudaSuccess);
      EXPECT_EQ(launch_copies(load.unpacks, reduction.dtype, plan.unpack_factor(), stream()),
                cudaSuccess);
    }
    return loads;
  }
};

TEST_F(Kernels, PackAndUnpackAnyNumberOfTensorsOfAnySizeAndAlignment) {
  std::vector<std::size_t> counts{8, 1, 3, 16'384, 7, 40'001, 4096, 4095, 4097, 20'000};
  for (std::size_t i = 0; i < 300; ++i) counts.push_back(1 + i % 19);
  for (const DataType dtype : {Float16, BFloat16, Float32, Float64, Int8, Int32, Int64}) {
    const double factor = is_integer(dtype) ? 1 : 0.5;
    std::vector<Tensor> inputs, outputs;
    Lane lane;
    for (std::size_t i = 0; i < counts.size(); ++i) {
      const Bytes bytes = encode(dtype, small_numbers(dtype, 0, counts[i], i));
      inputs.emplace_back(bytes, i % 2 * size_of(dtype));
      outputs.emplace_back(Bytes(bytes.size()), i % 3 * size_of(dtype));
      lane.append(inputs[i].data(), outputs[i].data(), bytes.size());
    }
    const Reduction reduction{.dtype = dtype, .prescale = factor, .postscale = factor};
    EXPECT_GT(pack_and_unpack(reduction, lane, Tensor(Bytes(50'000))), 1);
    for (std::size_t i = 0; i < counts.size(); ++i) {
      std::vector<Number> expected = small_numbers(dtype, 0, counts[i], i);
      for (Number& number : expected) number *= factor * factor;
      EXPECT_TRUE(decode(dtype, outputs[i].read()) == expected) << name_of(dtype) << ' ' << i;
    }
  }
}

TEST_F(Kernels, ScaleALoneTensorWhereItLiesAndInFloat32) {
  for (const DataType dtype : {Float16, BFloat16}) {
    // 1/3 in 16 bits would be off by enough to change some of these.
    std::vector<Number> numbers, expected;
    for (int i = 0; i < 20'001; ++i) {
      numbers.emplace_back(i % 251);
      expected.emplace_back(static_cast<float>(i % 251) * static_cast<float>(1.0 / 3));
    }
    const Tensor tensor(encode(dtype, numbers)), buffer(Bytes(64));
    Lane lane;
    lane.append(tensor.data(), tensor.data(), tensor.size());
    EXPECT_EQ(pack_and_unpack({.dtype = dtype, .postscale = 1.0 / 3}, lane, buffer), 1);
    EXPECT_TRUE(tensor.read() == encode(dtype, expected)) << name_of(dtype);
    EXPECT_TRUE(buffer.read() == Bytes(64));
  }
}

TEST_F(Kernels, ReduceGatheredRowsLikeTheReference) {
  constexpr int kRanks = 3;
  constexpr std::size_t kCount = 300;
  for (const DataType dtype : kDataTypes) {
    for (const ReduceOp op : kOps) {
      const Signature signature{.dtype = dtype, .op = op};
      const Reduction reduction = Reduction::of(signature, kRanks);
      if (!is_defined(dtype, op) || op == Adasum) continue;
      std::vector<std::vector<Number>> inputs;
      std::vector<Number> all;
      for (int rank = 0; rank < kRanks; ++rank) {
        inputs.push_back(small_numbers(dtype, rank, kCount, 2));
        all.insert(all.end(), inputs.back().begin(), inputs.back().end());
      }
      const Tensor rows(encode(dtype, all));
      ASSERT_EQ(
          cuda::launch_reduce_rows(reduction, rows.data(), kRanks, rows.size() / kRanks, stream()),
          cudaSuccess);
      Bytes first = rows.read();
      first.resize(rows.size() / kRanks);
      EXPECT_EQ(decode(dtype, first), reference(signature, inputs))
          << name_of(op) << ' ' << name_of(dtype);
    }
  }
}

}  // namespace
}  // namespace halay::test

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  if (halay::test::find_gpu()) return RUN_ALL_TESTS();
  std::cout << "Skipped: this needs a GPU.\n";
  return 77;
}
