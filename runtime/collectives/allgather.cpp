// Every member gets the rows of all members. A broadcast of an object is an allgather to which only
// the root gives rows.

#include <numeric>

#include "runtime/collectives/rules.h"

namespace halay {
namespace {

class AllgatherRules final : public CollectiveRules {
 public:
  void vote(const Request& request, Operation& operation) const override {
    vote_rows(request, operation);
  }

  void settle(Operation& operation) const override {
    for (std::size_t i = 0; i < tensor_count(operation.signature); ++i) {
      const std::span<const std::uint64_t> given = rows(operation, i);
      const std::size_t bytes =
          std::reduce(given.begin(), given.end()) * tensor_of(operation.signature, i).row_bytes();
      operation.buffers(i).bytes = bytes;
      allocate_output(operation, i, bytes);
    }
  }

  // Each member's.
  std::span<const std::uint64_t> rows(const Operation& operation,
                                      std::size_t tensor) const override {
    const auto size = static_cast<std::size_t>(operation.members->size());
    return std::span(operation.votes).subspan(tensor * size, size);
  }

  Batch::Kind kind(const Group& /*members*/) const override { return Batch::Kind::Broadcast; }

  void add(Batch& batch, const AgreedTensor& op) const override {
    const bool is_alone_and_even =
        op.signature->collective == Collective::Allgather && batch.lanes.empty() &&
        std::ranges::count(op.rows, op.rows.front()) == std::ssize(op.rows);
    batch.kind = is_alone_and_even ? Batch::Kind::Allgather : Batch::Kind::Broadcast;
    const std::size_t row_bytes = op.tensor.row_bytes();
    std::byte* output = op.output;
    for (int source = 0; source < op.members->size(); ++source) {
      const std::size_t bytes = op.rows[source] * row_bytes;
      if (bytes == 0) continue;
      batch.lane_from(source).append(source == op.members->own ? op.input : nullptr, output, bytes);
      output += bytes;
    }
  }
};

constexpr AllgatherRules kAllgatherRules;

}  // namespace

constinit const CollectiveRules& allgather_rules = kAllgatherRules;

}  // namespace halay
