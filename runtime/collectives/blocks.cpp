#include "runtime/collectives/blocks.h"

#include "support/text.h"

namespace halay {
namespace {

void check_rows(const Request& request) {
  std::vector<std::int64_t> left = request.signature.counts;
  const std::vector<std::int64_t>& counts = request.block_counts;
  bool fits = counts.size() == request.blocks.size() && counts.size() % left.size() == 0;
  for (std::size_t i = 0; fits && i < counts.size(); ++i) {
    std::int64_t& of_member = left[i % left.size()];
    fits = counts[i] >= 0 && counts[i] <= of_member;
    if (fits) of_member -= counts[i];
  }
  if (!fits || std::ranges::max(left) > 0)
    refuse_request(request, "the elements of its blocks do not add up to its counts");
}

}  // namespace

void BlockRules::check(const Request& request, const Group& members) const {
  const Signature& s = request.signature;
  if (s.counts.empty()) return;
  if (s.collective != Collective::AllgatherBlocks &&
      s.collective != Collective::ReducescatterBlocks) {
    refuse_request(request, "its blocks cannot have counts");
  }
  auto left = static_cast<std::int64_t>(tensor_of(s, 0).bytes() / size_of(s.dtype));
  for (const std::int64_t count : s.counts) left = count < 0 || left < 0 ? -1 : left - count;
  if (left != 0 || std::ssize(s.counts) != members.size()) {
    refuse_request(request,
                   concat("the counts ", format_shape(s.counts), " do not divide the shape ",
                          format_shape(s.shape), " among ", members.size(), " ranks"));
  }
}

void BlockRules::check_blocks(const Request& request, const Group& members) const {
  const std::vector<Block>& blocks = request.blocks;
  const auto size = static_cast<std::size_t>(members.size());
  const bool has_rows = !request.signature.counts.empty() && !request.block_counts.empty();
  if (has_rows) {
    check_rows(request);
  } else if (blocks.size() != tensor_count(request.signature) * size) {
    refuse_request(request, "each of its tensors needs a block for each member");
  }
  for (std::size_t i = 0; i < blocks.size(); ++i) {
    if (has_rows && request.block_counts[i] == 0) continue;
    const auto member = static_cast<int>(i % size);
    const Use use = use_of(request, members, has_rows ? 0 : i / size, member);
    if ((use.input && blocks[i].input == nullptr) || (use.output && blocks[i].output == nullptr)) {
      refuse_request(request, concat("the input or output for member ", member, " is missing"));
    }
  }
}

void BlockRules::settle(Operation& operation) const {
  const Signature& s = operation.signature;
  if (!s.counts.empty()) return;
  for (std::size_t i = 0; i < tensor_count(s); ++i) {
    operation.buffers(i).bytes = tensor_of(s, i).bytes() * operation.members->size();
  }
}

void BlockRules::exchange(Batch& batch, const AgreedTensor& op, int peer, std::size_t sent,
                          std::size_t received) {
  const Block& block = op.blocks[peer];
  const bool own = peer == op.members->own;
  batch.lanes[peer].append(input_of(block), own ? output_of(block) : nullptr, sent);
  if (!own) batch.incoming[peer].append(nullptr, output_of(block), received);
}

}  // namespace halay
