// Each member sends some of its rows to each member.
// The op's `counts` are the rows for each member.

#include <numeric>

#include "runtime/collectives/rules.h"
#include "runtime/collectives/splits.h"
#include "support/text.h"

namespace halay {
namespace {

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
    const int size = operation.members->size();
    if (request.splits.empty()) {
      operation.counts.assign(size, request.signature.shape.front() / size);
    } else {
      operation.counts = request.splits;
    }
    vote_splits(operation.counts, {}, operation);
  }

  std::span<const std::byte> outgoing(const Operation& operation, int member) const override {
    const std::size_t row_bytes = tensor_of(operation.signature, 0).row_bytes();
    const auto before = std::span(operation.counts).first(member);
    return {operation.first.input + std::reduce(before.begin(), before.end()) * row_bytes,
            operation.counts[member] * row_bytes};
  }

  std::string problem_of_absence(const Operation& operation) const override {
    const Group& members = *operation.members;
    for (const int rank : operation.absent) {
      const std::vector<std::uint64_t> rows = counts_for(operation, members.position_of(rank));
      for (int source = 0; source < members.size(); ++source) {
        if (rows[source] == 0) continue;
        return concat("rank ", members.ranks[source], " has rows for rank ", rank,
                      ", which is in join() and would lose them");
      }
    }
    return {};
  }

  void settle(Operation& operation) const override {
    const OwnCounts rows = settle_splits(operation.counts, operation);
    const std::size_t row_bytes = tensor_of(operation.signature, 0).row_bytes();
    operation.first.bytes = rows.most() * operation.members->size() * row_bytes;
    allocate_output(operation, 0,
                    std::reduce(rows.received().begin(), rows.received().end()) * row_bytes);
  }

  std::span<const std::uint64_t> rows(const Operation& operation,
                                      std::size_t /*tensor*/) const override {
    return operation.votes;
  }

  Batch::Kind kind(const Group& /*members*/) const override { return Batch::Kind::Alltoall; }

  void add(Batch& batch, const AgreedTensor& op) const override {
    const OwnCounts rows{op.rows};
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
    return OwnCounts{operation.votes}.received();
  }
};

constexpr AlltoallRules kAlltoallRules;

}  // namespace

constinit const CollectiveRules& alltoall_rules = kAlltoallRules;

}  // namespace halay
