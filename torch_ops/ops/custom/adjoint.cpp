// Gradients of the collectives. Each backward is the op's adjoint, which gives the gradient of the
// sum of all ranks' losses. It is a blocking collective itself, so every rank must reach it.

#include "torch_ops/ops/custom/adjoint.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>

#include "torch_ops/ops/core/autograd_node.h"
#include "torch_ops/ops/core/error_translator.h"

namespace halay {
namespace {

using detail::Call;
using dispatch::Op;
using dispatch::Tensors;

// The adjoints of one call, for the tensors that can have gradients.
class Adjoint {
 public:
  Adjoint(const Op& op, Call call, c10::SymIntArrayRef rows, std::optional<at::Tensor> received)
      : grouped_(op.grouped),
        forward_(std::move(call)),
        rows_(C10_AS_INTARRAYREF_SLOW(rows).vec()),
        received_(std::move(received)) {}

  Tensors operator()(const Tensors& gradients) const {
    if (!is_linear(forward_)) return only_of_zeros(gradients);
    switch (forward_.signature.collective) {
      case Collective::Allreduce: return run(as(Collective::Allreduce), gradients);
      case Collective::Broadcast: return of_broadcast(gradients.front());
      case Collective::Allgather: return of_allgather(gradients);
      case Collective::Alltoall: return of_alltoall(gradients.front());
      default: return of_reducescatter(gradients);
    }
  }

 private:
  ProcessSet set() const { return dispatch::to_process_set(forward_.signature.process_set); }

  Call as(Collective collective, const char* ending = ".backward") const {
    Call call = forward_;
    call.name += ending;
    call.signature.collective = collective;
    return call;
  }

  Tensors run(const Call& call, at::TensorList tensors) const {
    return Op{call.signature.collective, grouped_}(call, tensors);
  }

  Tensors sum(at::TensorList tensors, const char* ending = ".backward") const {
    Call call = as(Collective::Allreduce, ending);
    call.signature.op = Sum;
    return run(call, tensors);
  }

  // A compiled graph runs the backward of all its outputs, with zeros for those that no loss uses.
  Tensors only_of_zeros(const Tensors& gradients) const {
    Tensors results;
    for (std::size_t i = 0; i < gradients.size(); ++i) {
      if (gradients[i].any().item<bool>()) detail::refuse_gradient(forward_.label());
      at::DimVector sizes(gradients[i].sizes());
      if (!sizes.empty()) sizes.front() = rows_[i];
      results.push_back(at::zeros(sizes, gradients[i].options()));
    }
    return results;
  }

  Tensors of_broadcast(const at::Tensor& gradient) const {
    const at::Tensor total = sum(gradient).front();
    // A select, not a fresh tensor of zeros: a second backward must reach the sum on every rank.
    const at::Tensor is_root =
        at::scalar_tensor(rank() == forward_.signature.root, total.options().dtype(at::kBool));
    return {total.where(is_root, at::zeros_like(total))};
  }

  Tensors of_allgather(const Tensors& gradients) const {
    const int own = set().rank();
    // Each rank adds its rows to the offsets of those behind it.
    const at::Tensor before = at::zeros({std::ssize(rows_), set().size() + 1}, at::kLong);
    for (int i = 0; i < std::ssize(rows_); ++i) before[i].slice(0, own + 1).fill_(rows_[i]);
    const at::Tensor offsets = sum(before, ".backward.rows").front();
    Tensors results = sum(gradients);
    for (int i = 0; i < std::ssize(rows_); ++i) {
      if (offsets[i][-1].item<std::int64_t>() != results[i].size(0)) {
        throw Error(ErrorCode::InvalidUsage,
                    forward_.label() + ": a rank gave rows, and joined without running backward");
      }
      results[i] = results[i].narrow(0, offsets[i][own].item<std::int64_t>(), rows_[i]);
    }
    return results;
  }

  Tensors of_alltoall(const at::Tensor& gradient) const {
    Call call = as(Collective::Alltoall);
    const auto* splits = received_->const_data_ptr<std::int64_t>();
    call.splits.assign(splits, splits + received_->numel());
    return {run(call, gradient).front()};
  }

  Tensors of_reducescatter(const Tensors& gradients) const {
    const Signature& s = forward_.signature;
    const ProcessSet members = set();
    Tensors results = run(as(Collective::Allgather), gradients);
    if (std::ranges::equal(results, rows_, {}, [](const at::Tensor& t) { return t.size(0); })) {
      const double factor = s.prescale * s.postscale / (s.op == Average ? members.size() : 1);
      if (factor == 1) return results;
      for (at::Tensor& result : results) result = result * factor;
      return results;
    }
    // Some ranks have joined. Their rows have no gradient, but must keep their places.
    for (std::size_t i = 0; i < rows_.size(); ++i) {
      const std::int64_t first = rows_[i] / members.size() * members.rank() +
                                 std::min<std::int64_t>(rows_[i] % members.size(), members.rank());
      std::vector<std::int64_t> padding(2 * gradients[i].dim() - 2);  // From the last dimension.
      padding.insert(padding.end(), {first, rows_[i] - first - gradients[i].size(0)});
      results[i] = at::constant_pad_nd(gradients[i], padding);
    }
    return run(as(Collective::Allreduce), results);
  }

  bool grouped_;
  Call forward_;
  std::vector<std::int64_t> rows_;
  std::optional<at::Tensor> received_;
};

// The kernel of halay::_adjoint. An adjoint looks at values, so a traced graph holds it as one op.
Tensors run_adjoint(at::TensorList gradients, c10::SymIntArrayRef rows,
                    const std::optional<at::Tensor>& received, std::int64_t collective,
                    bool grouped, std::int64_t root, const std::string& name, std::int64_t op,
                    double prescale, double postscale, std::int64_t compression,
                    std::int64_t set) try {
  Call call(
      static_cast<Collective>(collective),
      AllreduceOptions{name, dispatch::to_reduce_op(op), prescale, postscale,
                       static_cast<Compression::Kind>(compression), dispatch::to_process_set(set)});
  call.signature.root = static_cast<int>(root);
  Tensors results =
      Adjoint({call.signature.collective, grouped}, call, rows, received)(gradients.vec());
  for (at::Tensor& result : results) {
    if (result.storage_offset() != 0 || !result.is_contiguous())
      result = detail::plain_copy(result);
  }
  return results;
} catch (const Error& error) {
  detail::translate_error(error);
  throw;
}

void shape_adjoint(const c10::OperatorHandle& /*op*/, torch::jit::Stack* stack) {
  constexpr std::size_t kArguments = 12;
  const at::ArrayRef<c10::IValue> arguments = torch::jit::last(*stack, kArguments);
  Tensors results = arguments[0].toTensorVector();
  const std::vector<c10::SymInt> rows = arguments[1].toSymIntVector();
  for (std::size_t i = 0; i < results.size(); ++i) {
    std::vector<c10::SymInt> sizes = results[i].sym_sizes().vec();
    if (!sizes.empty()) sizes.front() = rows.at(i);
    results[i] = at::empty_symint(sizes, results[i].options());
  }
  torch::jit::drop(*stack, kArguments);
  stack->emplace_back(results);
}

}  // namespace

Tensors detail::SavedForward::adjoint_of(const Tensors& gradients) const {
  if (!traced) return Adjoint(op, call, rows, received)(gradients);
  const Signature& s = call.signature;
  torch::jit::Stack stack{gradients,
                          c10::SymIntArrayRef(rows),
                          received,
                          static_cast<int>(s.collective),
                          op.grouped,
                          s.root,
                          call.name,
                          static_cast<int>(s.op),
                          s.prescale,
                          s.postscale,
                          static_cast<int>(call.compression.kind),
                          s.process_set};
  const at::AutoDispatchBelowAutograd below;
  c10::Dispatcher::singleton().findSchemaOrThrow("halay::_adjoint", "").callBoxed(stack);
  return stack.front().toTensorVector();
}

TORCH_LIBRARY_FRAGMENT(halay, m) {
  m.def(
      "_adjoint(Tensor[] gradients, SymInt[] rows, Tensor? received, int collective, bool grouped, "
      "int root, str name, int op, float prescale, float postscale, int compression, "
      "int process_set) -> Tensor[]",
      {at::Tag::cudagraph_unsafe});
  m.impl("_adjoint", torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, run_adjoint));
  m.impl("_adjoint", torch::dispatch(c10::DispatchKey::Meta,
                                     torch::CppFunction::makeFromBoxedFunction<shape_adjoint>()));
}

}  // namespace halay
