// Each member sends some of its rows to each member.
//
// The votes are a word with each member's rows, and then a row of splits for each member, which is
// zero or missing where a member splits evenly. Settling replaces them by the words of OwnRows.

#include <numeric>

#include "runtime/collectives/rules.h"
#include "support/text.h"

namespace halay {
namespace {

// What this rank receives from each member, what it sends to each, and then the most that any
// member sends to another.
struct OwnRows {
  std::span<const std::uint64_t> words;

  std::span<const std::uint64_t> received() const { return words.first(words.size() / 2); }
  std::span<const std::uint64_t> sent() const {
    return words.subspan(words.size() / 2, words.size() / 2);
  }
  std::uint64_t most() const { return words.back(); }
};

// The rows from `source` to each member, from the votes.
std::vector<std::uint64_t> splits_of(const Operation& operation, int source) {
  const auto size = static_cast<std::size_t>(operation.members->size());
  const std::span<const std::uint64_t> votes = operation.votes;
  const std::size_t first = size + source * size;
  if (first < votes.size()) {
    const auto splits = votes.subspan(first, size);
    if (std::ranges::max(splits) > 0) return {splits.begin(), splits.end()};
  }
  std::vector<std::uint64_t> even(size, votes[source] / size);
  return even;
}

class AlltoallRules final : public CollectiveRules {
 public:
  void check(const Request& request, const Group& members) const override {
    const auto refuse = [&](const auto&... reason) { refuse_request(request, concat(reason...)); };
    const int size = members.size();
    const std::int64_t rows = request.signature.shape.front();
    const std::vector<std::int64_t>& splits = request.splits;
    if (splits.empty()) {
      if (rows % size != 0) refuse(rows, " rows do not divide among ", size, " ranks; give splits");
      return;
    }
    if (std::ssize(splits) != size) {
      refuse("there are ", splits.size(), " splits for ", size, " ranks");
    }
    std::int64_t sum = 0;
    for (const std::int64_t split : splits) {
      if (split < 0) refuse("the split ", split, " is negative");
      if (__builtin_add_overflow(sum, split, &sum)) sum = INT64_MAX;
    }
    if (sum != rows) refuse("the splits add up to ", sum, ", but the tensor has ", rows, " rows");
  }

  void vote(const Request& request, Operation& operation) const override {
    vote_rows(request, operation);
    if (request.splits.empty()) return;
    const auto size = static_cast<std::size_t>(operation.members->size());
    operation.votes.resize(size + operation.members->own * size);
    operation.votes.insert(operation.votes.end(), request.splits.begin(), request.splits.end());
  }

  std::string problem_of_absence(const Operation& operation) const override {
    const Group& members = *operation.members;
    for (int source = 0; source < members.size(); ++source) {
      const std::vector<std::uint64_t> splits = splits_of(operation, source);
      for (const int rank : operation.absent) {
        if (splits[members.position_of(rank)] == 0) continue;
        return concat("rank ", members.ranks[source], " has rows for rank ", rank,
                      ", which is in join() and would lose them");
      }
    }
    return {};
  }

  void settle(Operation& operation) const override {
    const Group& members = *operation.members;
    std::vector<std::uint64_t> words;
    words.reserve(2 * members.size() + 1);
    std::uint64_t most = 0;
    for (int source = 0; source < members.size(); ++source) {
      const std::vector<std::uint64_t> splits = splits_of(operation, source);
      words.push_back(splits[members.own]);
      most = std::max(most, std::ranges::max(splits));
    }
    const std::uint64_t received = std::reduce(words.begin(), words.end());
    std::ranges::copy(splits_of(operation, members.own), std::back_inserter(words));
    words.push_back(most);
    operation.votes = std::move(words);

    const std::size_t row_bytes = tensor_of(operation.signature, 0).row_bytes();
    operation.first.bytes = most * members.size() * row_bytes;
    allocate_output(operation, 0, received * row_bytes);
  }

  std::span<const std::uint64_t> rows(const Operation& operation,
                                      std::size_t /*tensor*/) const override {
    return operation.votes;
  }

  Batch::Kind kind(const Group& /*members*/) const override { return Batch::Kind::Alltoall; }

  void add(Batch& batch, const AgreedTensor& op) const override {
    const OwnRows rows{op.rows};
    const std::size_t row_bytes = op.tensor.row_bytes();
    const std::byte* input = op.input;
    std::byte* output = op.output;
    for (int peer = 0; peer < op.members->size(); ++peer) {
      const bool own = peer == op.members->own;
      batch.lanes[peer].append(input, own ? output : nullptr, rows.sent()[peer] * row_bytes);
      if (!own) batch.incoming[peer].append(nullptr, output, rows.received()[peer] * row_bytes);
      input += rows.sent()[peer] * row_bytes;
      output += rows.received()[peer] * row_bytes;
    }
    batch.scatter_bytes += rows.most() * row_bytes;
  }

  std::span<const std::uint64_t> tally(const Operation& operation) const override {
    return OwnRows{operation.votes}.received();
  }
};

constexpr AlltoallRules kAlltoallRules;

}  // namespace

constinit const CollectiveRules& alltoall_rules = kAlltoallRules;

}  // namespace halay
