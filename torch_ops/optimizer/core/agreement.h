#pragma once

// Finding out whether ranks have the same of something, without sending it.

#include <halay/torch/collectives.h>

#include <bit>

namespace halay::detail {

/// Adds a value to a hash.
inline std::uint64_t mix(std::uint64_t hash, auto value) {
  return (std::rotl(hash, 5) ^ static_cast<std::uint64_t>(value)) * 0x9e3779b97f4a7c15 + 1;
}

/// Of its sizes and its kind of device.
std::uint64_t shape_hash(const at::Tensor& tensor);

/// Of the order of its elements in memory. 0 unless it fills that memory without gaps.
std::uint64_t strides_hash(const at::Tensor& tensor);

/// Words that the negotiation combines with OR, so no rank has to read anything from its device.
/// Each part of the optimizer adds its words, and afterwards takes them in the same order.
class Vote {
 public:
  void add(std::uint64_t word) { request_.votes.push_back(word); }
  std::uint64_t take() { return work_->tally()[taken_++]; }

  /// A hash goes with its complement. If ranks differ in a bit, the OR has it in both.
  void add_hash(std::uint64_t hash) {
    add(hash);
    add(~hash);
  }
  bool take_agreement() {
    const std::uint64_t any = take();
    return (any & take()) == 0;
  }

  std::size_t size() const { return request_.votes.size(); }

  /// Throws Mismatch if the ranks have added different numbers of words.
  void run(Runtime& runtime, std::string name, const ProcessSet& set);

  /// The members that have joined.
  std::span<const int> absent() const { return work_->absent(); }

 private:
  Request request_;
  std::optional<Work> work_;
  std::size_t taken_ = 0;
};

/// Like a Vote, for numbers of which the largest counts. It is an allreduce.
class MaxVote {
 public:
  void add(std::int64_t number) { numbers_.push_back(number); }
  std::int64_t take() { return numbers_[taken_++]; }

  void add_hash(std::uint64_t hash) {
    add(static_cast<std::int64_t>(hash));
    add(static_cast<std::int64_t>(~hash));
  }
  bool take_agreement() {
    const std::int64_t largest = take();
    return largest == ~take();
  }

  void run(Runtime& runtime, std::string name, const ProcessSet& set);

 private:
  std::vector<std::int64_t> numbers_;
  std::size_t taken_ = 0;
};

}  // namespace halay::detail
