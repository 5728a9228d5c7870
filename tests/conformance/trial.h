#pragma once

// Any collective on small numbers, in any set and with ranks absent, and a plain reference for it.

#include <algorithm>

#include "tests/conformance/fixture.h"

namespace halay::test {

/// One op, as every rank can work it out for every other. Ranks here are the job's.
struct Trial {
  Signature signature;
  std::vector<int> members;
  unsigned seed = 0;
  std::vector<int> absent{};
  /// Where ranks may differ in their rows: each member has its own number of them, up to twice the
  /// signature's, and an alltoall has splits.
  bool uneven = false;

  bool is_absent(int rank) const { return std::ranges::count(absent, rank) > 0; }
  std::int64_t split(int source, int target) const;
  std::int64_t rows(int rank, std::size_t tensor) const;
  std::vector<Number> input(int rank, std::size_t tensor) const;
  std::vector<Number> expected(int rank, std::size_t tensor) const;

  /// Why it cannot run without the absent ranks, as a part of the message. Empty if it can.
  std::string objection() const;
};

/// A Trial in flight on this rank.
class Attempt {
 public:
  Attempt(Runtime& runtime, const std::string& name, Trial trial);

  /// Waits for it. Outputs, inputs and what the Work tells must all be as the reference says.
  testing::AssertionResult is_right();

  /// Waits for it to fail, without having written anything. Throws if the runtime has failed.
  testing::AssertionResult fails_with(ErrorCode code, std::string_view text);

  Work& work() { return *work_; }
  Bytes output(std::size_t tensor = 0) { return (*memory_)[tensor].output->read(); }

 private:
  struct Memory {
    Bytes given;
    Buffer input;
    std::optional<Buffer> output{};
  };

  Trial trial_;
  int rank_;
  std::shared_ptr<std::vector<Memory>> memory_ = std::make_shared<std::vector<Memory>>();
  std::optional<Work> work_;
};

std::vector<int> ranks_below(int count);

}  // namespace halay::test
