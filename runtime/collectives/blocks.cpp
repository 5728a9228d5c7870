#include "runtime/collectives/blocks.h"

#include "support/text.h"

namespace halay {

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
  const std::size_t tensors = tensor_count(request.signature);
  if (request.blocks.size() != tensors * members.size()) {
    refuse_request(request, "each of its tensors needs a block for each member");
  }
  auto block = request.blocks.begin();
  for (std::size_t tensor = 0; tensor < tensors; ++tensor) {
    for (int member = 0; member < members.size(); ++member, ++block) {
      const Use use = use_of(request, members, tensor, member);
      if ((use.input && block->input == nullptr) || (use.output && block->output == nullptr)) {
        refuse_request(request, concat("the input or output for member ", member, " is missing"));
      }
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
