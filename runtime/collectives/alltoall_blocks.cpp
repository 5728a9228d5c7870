// Each member sends a block to each member, and says how many elements it expects from each.
//
// The votes begin with a word for each member: 1 more than its count, if all of its blocks have the
// same. A member whose blocks differ has 0 there, and its `block_counts` in a row further on.
// Settling replaces the votes by this rank's `block_counts`, and then the largest count of any
// member.

#include "runtime/collectives/blocks.h"
#include "support/text.h"

namespace halay {
namespace {

class Counts {
 public:
  explicit Counts(const Operation& operation)
      : votes_(operation.votes), size_(operation.members->size()) {}

  static std::size_t row_of(std::size_t member, std::size_t size) {
    return size + member * 2 * size;
  }

  std::uint64_t sent(int from, int to) const { return count(from, to); }
  std::uint64_t expected(int from, int to) const { return count(to, size_ + from); }

  bool are_all_alike() const {
    return votes_.size() == size_ && std::cmp_equal(std::ranges::count(votes_, votes_[0]), size_);
  }

  std::uint64_t largest() const {
    const std::uint64_t most =
        std::max<std::uint64_t>(std::ranges::max(votes_.first(size_)), 1) - 1;
    return votes_.size() == size_ ? most : std::max(most, std::ranges::max(votes_.subspan(size_)));
  }

 private:
  std::uint64_t count(int member, std::size_t index) const {
    return votes_[member] > 0 ? votes_[member] - 1 : votes_[row_of(member, size_) + index];
  }

  std::span<const std::uint64_t> votes_;
  std::size_t size_;
};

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
    const std::vector<std::int64_t>& counts = request.block_counts;
    const Group& members = *operation.members;
    operation.votes.resize(members.size());
    if (std::ranges::count(counts, counts[0]) == std::ssize(counts)) {
      operation.votes[members.own] = counts[0] + 1;
      return;
    }
    operation.votes.resize(Counts::row_of(members.own, members.size()));
    operation.votes.insert(operation.votes.end(), counts.begin(), counts.end());
  }

  std::string mismatch(const Operation& operation, const Tree& tree) const override {
    const Counts counts(operation);
    if (counts.are_all_alike()) return {};
    const Group& members = *operation.members;
    for (int from = 0; from < members.size(); ++from) {
      for (int to = 0; to < members.size(); ++to) {
        if (counts.sent(from, to) == counts.expected(from, to)) continue;
        return concat("rank ", tree.in_job(members.ranks[from]), " sends ", counts.sent(from, to),
                      " elements to rank ", tree.in_job(members.ranks[to]), ", which expects ",
                      counts.expected(from, to));
      }
    }
    return {};
  }

  void settle(Operation& operation) const override {
    const Counts counts(operation);
    const int size = operation.members->size(), own = operation.members->own;
    std::vector<std::uint64_t> words(2 * size + 1);
    for (int peer = 0; peer < size; ++peer) {
      words[peer] = counts.sent(own, peer);
      words[size + peer] = counts.expected(peer, own);
    }
    words.back() = counts.largest();
    operation.first.bytes = words.back() * size * size_of(operation.signature.dtype);
    operation.votes = std::move(words);
  }

  Batch::Kind kind(const Group& /*members*/) const override { return Batch::Kind::Alltoall; }

  void add(Batch& batch, const AgreedTensor& op) const override {
    const std::size_t element = size_of(op.tensor.dtype);
    const int size = op.members->size();
    for (int peer = 0; peer < size; ++peer) {
      exchange(batch, op, peer, op.rows[peer] * element, op.rows[size + peer] * element);
    }
    batch.scatter_bytes += op.rows.back() * element;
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
