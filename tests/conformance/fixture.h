#pragma once

#include <gtest/gtest.h>
#include <halay/runtime.h>

#include <optional>

#include "tests/conformance/job.h"
#include "tests/support/errors.h"
#include "tests/support/values.h"

namespace halay::test {

/// Memory on the device under test, with guard bytes on both sides.
class Buffer {
 public:
  /// `misalignment` moves the start that many bytes off a multiple of 64.
  explicit Buffer(const Bytes& content, std::size_t misalignment = 0);
  explicit Buffer(std::size_t size, std::size_t misalignment = 0);

  std::byte* data() const { return memory_.get() + offset_; }

  /// Also fails the test if a guard byte was written.
  Bytes read() const;

 private:
  std::size_t offset_;
  std::size_t size_;
  std::shared_ptr<std::byte> memory_;
};

/// An op with its buffers.
struct Op {
  Signature signature;
  Buffer input;
  std::shared_ptr<std::optional<Buffer>> output;
  std::optional<Work> work{};

  /// Waits for it.
  Bytes bytes();
  std::vector<Number> numbers() { return decode(signature.dtype, bytes()); }
};

enum class Into { Same, Other };

/// Every test runs under each of these, and must not be able to tell.
enum class Tuning { Default, Tiny, Unfused };

class Conformance : public testing::TestWithParam<Tuning> {
 protected:
  /// The same one for all tests with this tuning, so that each starts with a used cache.
  static Runtime& runtime(Tuning tuning = GetParam());

  static bool on_gpu();

  static Op start(const std::string& name, Signature signature, const Bytes& input,
                  Into into = Into::Same, Runtime& on = runtime());

  /// Runs a request whose memory is in Buffers, on their device and stream.
  static void run(Request request);

  /// Starts an op on small_numbers().
  static Op start_small(const std::string& name, const Signature& signature, unsigned seed,
                        Into into = Into::Same);

  /// Waits for an op from start_small(), and compares its result with the reference.
  static testing::AssertionResult is_right(Op& op, unsigned seed);

  /// Fails the test unless all ranks have the same bytes. Goes past Halay's runtime.
  static void expect_same_everywhere(const Bytes& bytes);

  static int rank() { return runtime().place().rank; }
  static int size() { return runtime().place().size; }
};

/// A test whose body runs on every rank, whether that is a process or a thread.
#define CONFORMANCE_TEST(name) \
  struct name : Conformance {  \
    static void body();        \
  };                           \
  TEST_P(Conformance, name) {  \
    on_each_rank(name::body);  \
  }                            \
  void name::body()

inline Signature allreduce_of(DataType dtype, std::vector<std::int64_t> shape, ReduceOp op) {
  return {.dtype = dtype, .shape = std::move(shape), .op = op};
}

inline Signature reducescatter_of(DataType dtype, std::vector<std::int64_t> shape, ReduceOp op) {
  return {
      .collective = Collective::Reducescatter, .dtype = dtype, .shape = std::move(shape), .op = op};
}

/// In a Trial, the first dimension is what goes to one rank.
inline Signature alltoall_of(DataType dtype, std::vector<std::int64_t> shape) {
  return {.collective = Collective::Alltoall, .dtype = dtype, .shape = std::move(shape)};
}

inline Signature broadcast_of(DataType dtype, std::vector<std::int64_t> shape, int root) {
  return {
      .collective = Collective::Broadcast, .dtype = dtype, .shape = std::move(shape), .root = root};
}

inline Signature allgather_of(DataType dtype, std::vector<std::int64_t> shape) {
  return {.collective = Collective::Allgather, .dtype = dtype, .shape = std::move(shape)};
}

}  // namespace halay::test
