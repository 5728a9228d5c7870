// Each member sends a block to each member, and says how many elements it expects from each.
// The op's `counts` are the elements for each member.

#include "runtime/collectives/blocks.h"
#include "runtime/collectives/splits.h"
#include "support/text.h"

namespace halay {
namespace {

class AlltoallBlocksRules final : public BlockRules {
 public:
  void check(const Request& request, const Group& members) const override {
    BlockRules::check(request, members);
    const std::vector<std::int64_t>& counts = request.block_counts;
    if (std::ssize(counts) != 2 * std::ssize(members.ranks) || std::ranges::min(counts) < 0) {
      refuse_request(request, "it needs two counts for each member, none of them negative");
    }
  }

  void vote(const Request& request, Operation& operation) const override {
    const int size = operation.members->size();
    operation.counts.assign(request.block_counts.begin(), request.block_counts.begin() + size);
    vote_splits(operation.counts, std::span(request.block_counts).subspan(size), operation);
  }

  std::span<const std::byte> outgoing(const Operation& operation, int member) const override {
    return {input_of(operation.blocks[member]),
            operation.counts[member] * size_of(operation.signature.dtype)};
  }

  std::string mismatch(const Operation& operation, const Tree& tree) const override {
    if (operation.cargo.imbalance == 0) return {};
    const Group& members = *operation.members;
    std::string text;
    int first_sender = members.size();
    for (int to = 0; to < members.size(); ++to) {
      const std::vector<std::uint64_t> sent = counts_for(operation, to);
      const std::vector<std::uint64_t> expected = counts_for(operation, to, /*expected=*/true);
      const auto from = static_cast<int>(std::ranges::mismatch(sent, expected).in1 - sent.begin());
      if (from >= first_sender) continue;
      first_sender = from;
      text = concat("rank ", tree.in_job(members.ranks[from]), " sends ", sent[from],
                    " elements to rank ", tree.in_job(members.ranks[to]), ", which expects ",
                    expected[from]);
    }
    return text;
  }

  void settle(Operation& operation) const override {
    operation.first.bytes = settle_splits(operation.counts, operation).most() *
                            operation.members->size() * size_of(operation.signature.dtype);
  }

  Batch::Kind kind(const Group& /*members*/) const override { return Batch::Kind::Alltoall; }

  void add(Batch& batch, const AgreedTensor& op) const override {
    const std::size_t element = size_of(op.tensor.dtype);
    const OwnCounts counts{op.rows};
    for (int peer = 0; peer < op.members->size(); ++peer) {
      exchange(batch, op, peer, counts.sent()[peer] * element, counts.received()[peer] * element);
    }
    batch.scatter_bytes += counts.most() * element;
  }

 protected:
  Use use_of(const Request& request, const Group& members, std::size_t /*tensor*/,
             int member) const override {
    return {request.block_counts[member] > 0, request.block_counts[members.size() + member] > 0};
  }
};

constexpr AlltoallBlocksRules kAlltoallBlocksRules;

}  // namespace

constinit const CollectiveRules& alltoall_blocks_rules = kAlltoallBlocksRules;

}  // namespace halay
