// Gradients of the collectives. Each backward is the op's adjoint, which gives the gradient of the
// sum of all ranks' losses. It is a blocking collective itself, so every rank must reach it.

#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>
#include <torch/csrc/autograd/custom_function.h>

#include "torch_ops/dispatch.h"

namespace halay {
namespace {

using detail::Call;
using detail::needs_gradient;
using dispatch::Op;
using dispatch::Tensors;
using torch::autograd::AutogradContext;
using Step = std::function<Tensors(const Tensors&)>;

struct SavedStep : torch::CustomClassHolder {
  explicit SavedStep(Step step) : step(std::move(step)) {}
  Step step;
};

// An autograd node from two functions. If `forward` returns its argument, it worked in place.
struct CollectiveNode : torch::autograd::Function<CollectiveNode> {
  static Tensors forward(AutogradContext* context, at::TensorList inputs, const Step& forward,
                         const Step& backward) {
    context->saved_data["backward"] =
        c10::IValue::make_capsule(c10::make_intrusive<SavedStep>(backward));
    const at::AutoDispatchBelowAutograd below;
    Tensors results = forward(inputs.vec());
    if (results.front().is_same(inputs.front())) context->mark_dirty({inputs.front()});
    return results;
  }

  static Tensors backward(AutogradContext* context, const Tensors& gradients) try {
    const auto saved = context->saved_data["backward"].toCapsule();
    Tensors results = static_cast<const SavedStep&>(*saved).step(gradients);
    results.resize(results.size() + 2);  // For the two functions.
    return results;
  } catch (const Error& error) {
    dispatch::translate(error);
    throw;
  }
};

Step refusal(const std::string& label) {
  return [label](const Tensors&) -> Tensors {
    throw Error(ErrorCode::InvalidUsage,
                label +
                    " has no gradient. Only blocking, out-of-place ops on dense tensors have one, "
                    "and among reductions only Sum and Average.");
  };
}

// The adjoints of one call, for the tensors that can have gradients.
class Adjoint {
 public:
  /// `rows` has those of each input, and `received` is an alltoall's second result.
  Adjoint(const Op& op, Call call, c10::SymIntArrayRef rows, std::optional<at::Tensor> received)
      : grouped_(op.grouped),
        forward_(std::move(call)),
        rows_(C10_AS_INTARRAYREF_SLOW(rows).vec()),
        received_(std::move(received)) {}

  Tensors operator()(const Tensors& gradients) const {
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
      for (at::Tensor& result : results) result = factor == 1 ? result : result * factor;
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

// One of torch.compile's stand-ins, which have no values and perhaps no known sizes.
bool is_traced(const at::Tensor& tensor) {
  return tensor.key_set().has(c10::DispatchKey::Python) ||
         tensor.key_set().has(c10::DispatchKey::Functionalize);
}

// The kernel of halay::_adjoint. An adjoint looks at values, so a traced graph holds it as one op.
Tensors run_adjoint(at::TensorList gradients, c10::SymIntArrayRef rows,
                    const std::optional<at::Tensor>& received, std::int64_t collective,
                    bool grouped, std::int64_t root, const std::string& name, std::int64_t op,
                    double prescale, double postscale, std::int64_t compression, std::int64_t set) {
  Call call(static_cast<Collective>(collective),
            AllreduceOptions{name, dispatch::to_reduce_op(op), prescale, postscale,
                             static_cast<Compression>(compression), dispatch::to_process_set(set)});
  call.signature.root = static_cast<int>(root);
  Tensors results =
      Adjoint({call.signature.collective, grouped}, call, rows, received)(gradients.vec());
  for (at::Tensor& result : results) {
    if (result.storage_offset() != 0 || !result.is_contiguous())
      result = detail::plain_copy(result);
  }
  return results;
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

// What a backward needs of its forward.
struct Memo {
  Op op;
  Call call;
  bool traced;
  std::vector<c10::SymInt> rows{};
  std::optional<at::Tensor> received{};

  Tensors adjoint_of(const Tensors& gradients) const {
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
                            static_cast<int>(call.compression),
                            s.process_set};
    const at::AutoDispatchBelowAutograd below;
    c10::Dispatcher::singleton().findSchemaOrThrow("halay::_adjoint", "").callBoxed(stack);
    return stack.front().toTensorVector();
  }
};

Tensors record_gradient(const Op& op, Call& call, const Tensors& inputs) {
  const bool traced = std::ranges::any_of(inputs, is_traced);
  // The backward op is named after the forward op, so an unnamed one needs its number now. A graph
  // runs many times, so there the backward ops share a name, and pair in call order.
  if (call.name.empty() && !inputs.front().is_meta() && !traced) {
    Call described = call;
    describe(inputs, described);
    runtime().check(described);
    call.name = runtime().automatic_name(call.signature.process_set);
  }
  const auto memo = std::make_shared<Memo>(Memo{op, call, traced});
  std::vector<std::size_t> floats;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (!inputs[i].is_floating_point() && !inputs[i].is_complex()) continue;
    floats.push_back(i);
    memo->rows.push_back(inputs[i].dim() == 0 ? c10::SymInt(0) : inputs[i].sym_size(0));
  }

  const Step forward = [&](const Tensors& tensors) {
    Tensors outputs = op(call, tensors);
    // The caller may change its own.
    if (op.collective == Collective::Alltoall) memo->received = outputs.back().clone();
    return outputs;
  };
  const Step backward = [memo, floats, count = inputs.size()](const Tensors& gradients) {
    Tensors chosen, results(count);
    for (const std::size_t i : floats) chosen.push_back(gradients[i]);
    chosen = memo->adjoint_of(chosen);
    for (std::size_t k = 0; k < floats.size(); ++k) results[floats[k]] = chosen[k];
    return results;
  };
  const bool linear = call.signature.op == Sum || call.signature.op == Average;
  return CollectiveNode::apply(at::TensorList(inputs), forward,
                               linear ? backward : refusal(call.label()));
}

c10::IValue autograd_kernel(const Op& op, Call& call, const Tensors& inputs) {
  if (!op.in_place && needs_gradient(inputs)) return record_gradient(op, call, inputs);
  Tensors outputs;
  {
    const at::AutoDispatchBelowAutograd below;
    outputs = op(call, inputs);
  }
  for (const at::Tensor& input : inputs) {
    if (needs_gradient(input)) detail::forbid_backward(input, input, call.label());
  }
  return outputs;
}

}  // namespace

at::Tensor detail::forbid_backward(const at::Tensor& input, const at::Tensor& result,
                                   const std::string& label) {
  if (result.is_same(input) && (input.is_view() ? input._base() : input).is_leaf()) return result;
  try {
    const Step forward = [&](const Tensors&) { return Tensors{result}; };
    return CollectiveNode::apply(at::TensorList(input), forward, refusal(label)).front();
  } catch (const c10::Error& error) {
    throw Error(ErrorCode::InvalidUsage, label + ": " + error.what_without_backtrace());
  }
}

TORCH_LIBRARY_FRAGMENT(halay, m) {
  m.def(
      "_adjoint(Tensor[] gradients, SymInt[] rows, Tensor? received, int collective, bool grouped, "
      "int root, str name, int op, float prescale, float postscale, int compression, "
      "int process_set) -> Tensor[]");
  m.impl("_adjoint", torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, run_adjoint));
  m.impl("_adjoint", torch::dispatch(c10::DispatchKey::Meta,
                                     torch::CppFunction::makeFromBoxedFunction<shape_adjoint>()));
}

TORCH_LIBRARY_IMPL(halay, Autograd, m) {
  for (const Op& op : dispatch::all_ops()) {
    if (!op.async) m.impl(op.name().c_str(), make_kernel(op, autograd_kernel));
  }
}

}  // namespace halay
