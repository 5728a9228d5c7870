#include "runtime/collectives/rules.h"

#include "runtime/core/key.h"
#include "support/text.h"

namespace halay {

[[gnu::noinline]] void refuse_request(const Request& request, const std::string& reason) {
  const Signature& s = request.signature;
  throw Error(ErrorCode::InvalidArgument,
              format_op(key_of(s.process_set, request.name), s) + ": " + reason);
}

void vote_rows(const Request& request, Operation& operation) {
  const Signature& s = request.signature;
  const Group& members = *operation.members;
  operation.votes.resize(tensor_count(s) * members.size());
  for (std::size_t i = 0; i < tensor_count(s); ++i) {
    operation.votes[i * members.size() + members.own] = tensor_of(s, i).shape.front();
  }
}

void allocate_output(Operation& operation, std::size_t tensor, std::size_t bytes) {
  TensorBuffers& buffers = operation.buffers(tensor);
  buffers.output = static_cast<std::byte*>(buffers.allocate(bytes));
  if (buffers.output != nullptr || bytes == 0) return;
  throw Error(ErrorCode::Aborted, concat(format_op(operation.signature.collective, operation.key),
                                         " got no memory for ", bytes, " bytes"));
}

}  // namespace halay
