#include "runtime/collectives/requests.h"

#include "runtime/collectives/blocks.h"
#include "runtime/core/key.h"
#include "support/attributes.h"
#include "support/text.h"

namespace halay {
namespace {

void check_parts(const Request& request) {
  const Signature& s = request.signature;
  if (s.collective != Collective::Allreduce || s.device != DeviceKind::Cpu || !s.group.empty()) {
    refuse_request(request, "only an allreduce of one tensor on the CPU can have parts");
  }
  if (s.op == Adasum) refuse_request(request, "Adasum needs whole tensors, and so takes no parts");
  std::size_t left = tensor_of(s, 0).bytes();
  for (const Part& part : request.parts) {
    const std::size_t bytes = TensorView{s.dtype, part.shape}.bytes();
    if (bytes > left) refuse_request(request, "its parts have more elements than its shape");
    if (bytes > 0 && (part.input == nullptr || part.output == nullptr)) {
      refuse_request(request, "the input or output of " + quote(part.name) + " is missing");
    }
    left -= bytes;
  }
  if (left > 0) refuse_request(request, "its parts have fewer elements than its shape");
}

// `buffers` is a Request or GroupBuffers.
void check_tensor(const Request& request, const Group& members, const TensorView& tensor,
                  const auto& buffers) {
  const Signature& s = request.signature;
  const Traits& traits = traits_of(s.collective);
  const bool empty = tensor.bytes() == 0;
  const bool is_root = s.root == members.ranks[members.own];
  const bool gives =
      s.collective != Collective::Receive && (!traits.rooted || traits.reduces || is_root);
  const bool gets = s.collective == Collective::Reduce
                        ? is_root || reduce_needs_scratch(members.size())
                        : s.collective != Collective::Send;
  if (traits.uneven && !gives && tensor.shape[0] > 0)
    refuse_request(request, "only the root may have rows");
  const bool has_output =
      traits.uneven
          ? buffers.allocate != nullptr
          : buffers.output != nullptr || rules_of(s.collective).output_bytes(tensor, members) == 0;
  if ((has_output || !gets) && (empty || !gives || buffers.input != nullptr)) return;
  refuse_request(request, "its input or output is missing");
}

std::string problem_of_absence(const Operation& operation) {
  const Signature& s = operation.signature;
  const Traits& traits = traits_of(s.collective);
  if (traits.in_blocks) {
    return concat("it has no stand-in, and so cannot run during the join() of ",
                  format_ranks(operation.absent));
  }
  if (traits.rooted && std::ranges::binary_search(operation.absent, s.root)) {
    return concat("its root, rank ", s.root, ", is in join() and has no values to give");
  }
  const bool scales_identity = s.op == Min || s.op == Max || s.op == Product;
  if (traits.reduces && scales_identity && s.prescale != 1) {
    return concat(name_of(s.op), " cannot have a prescale while a rank is in join(), as ",
                  format_ranks(operation.absent), " is; scale the tensor itself");
  }
  return rules_of(s.collective).problem_of_absence(operation);
}

}  // namespace

HALAY_FLATTEN void check_buffers(const Request& request, const Group& members) {
  const Signature& s = request.signature;
  if (traits_of(s.collective).in_blocks) {
    static_cast<const BlockRules&>(rules_of(s.collective)).check_blocks(request, members);
    return;
  }
  if (!request.parts.empty() && request.input == nullptr) {
    check_parts(request);
    return;
  }
  if (!traits_of(s.collective).has_tensors()) return;
  if (request.group.size() != s.group.size()) {
    refuse_request(request, "its group has another number of buffers than of tensors");
  }
  check_tensor(request, members, tensor_of(s, 0), request);
  for (std::size_t i = 1; i < tensor_count(s); ++i) {
    check_tensor(request, members, tensor_of(s, i), request.group[i - 1]);
  }
}

HALAY_FLATTEN void fill_operation(const Request& request, const Group& members,
                                  Operation& operation) {
  Signature& signature = operation.signature = request.signature;
  const Traits& traits = traits_of(signature.collective);
  const auto take = [&](std::size_t index, const auto& buffers) {
    TensorBuffers& memory = operation.buffers(index);
    memory.input = static_cast<const std::byte*>(buffers.input);
    memory.output = static_cast<std::byte*>(buffers.output);
    memory.bytes = traits.has_tensors() ? tensor_of(signature, index).bytes() : 0;
    if (traits.uneven) memory.allocate = buffers.allocate;
  };
  operation.others.resize(signature.group.size());
  take(0, request);
  for (std::size_t i = 1; i < tensor_count(signature); ++i) {
    if (traits.in_blocks) {
      take(i, GroupBuffers{});
    } else {
      take(i, request.group[i - 1]);
    }
  }
  operation.block_counts.clear();
  if (traits.in_blocks) operation.blocks = request.blocks;
  if (!signature.counts.empty()) operation.block_counts = request.block_counts;
  operation.tag = request.tag;
  operation.timeout = request.timeout;

  operation.votes.clear();
  operation.cargo.clear();
  operation.runs_alone = false;
  operation.members = &members;
  rules_of(signature.collective).vote(request, operation);
  make_canonical(signature);
  operation.absent.clear();
  operation.error.reset();
  operation.speculative.store(request.speculative, std::memory_order_relaxed);
  operation.spoiled.store(false, std::memory_order_relaxed);
  operation.awaited.store(false, std::memory_order_relaxed);
  operation.spared_until.store({}, std::memory_order_relaxed);
  operation.running = false;
  operation.early = request.speculative;
  operation.owner = request.owner;
  if (!operation.parts.empty() || !request.parts.empty()) operation.parts = request.parts;
  operation.stream = request.stream;
  operation.ready.clear();
  operation.done.reset();
}

std::optional<Error> object_to_absence(const Operation& operation) {
  const std::string problem = problem_of_absence(operation);
  if (problem.empty()) return std::nullopt;
  return Error(ErrorCode::InvalidUsage,
               format_op(operation.signature.collective, operation.key) + ": " + problem);
}

void fill_agreed(Operation& operation, std::size_t index, AgreedTensor& agreed) {
  const Signature& s = operation.signature;
  const TensorBuffers& memory = operation.buffers(index);
  agreed.signature = &s;
  agreed.members = operation.members;
  agreed.tensor = tensor_of(s, index);
  agreed.input = memory.input;
  agreed.output = memory.output;
  agreed.bytes = memory.bytes;
  if (memory.input == nullptr) agreed.parts = operation.parts;
  const Traits& traits = traits_of(s.collective);
  if (traits.uneven || traits.in_blocks)
    agreed.rows = rules_of(s.collective).rows(operation, index);
  if (!traits.in_blocks) return;
  const auto members = static_cast<std::size_t>(operation.members->size());
  agreed.blocks = operation.blocks;
  agreed.block_counts = operation.block_counts;
  if (agreed.block_counts.empty()) agreed.blocks = agreed.blocks.subspan(index * members, members);
}

}  // namespace halay
