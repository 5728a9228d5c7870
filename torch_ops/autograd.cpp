// Gradients of the collectives. Each backward is the op's adjoint, which gives the gradient of the
// sum of all ranks' losses. It is a blocking collective itself, so every rank must reach it.

#include <ATen/ops/constant_pad_nd.h>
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

  static Tensors backward(AutogradContext* context, const Tensors& gradients) {
    const auto saved = context->saved_data["backward"].toCapsule();
    Tensors results = static_cast<const SavedStep&>(*saved).step(gradients);
    results.resize(results.size() + 2);  // For the two functions.
    return results;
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
  Adjoint(const Op& op, Call call) : grouped_(op.grouped), forward_(std::move(call)) {}

  std::vector<std::int64_t> rows;      // Of each input.
  std::vector<std::int64_t> received;  // An alltoall's splits.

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
    const at::Tensor before = at::zeros({std::ssize(rows), set().size() + 1}, at::kLong);
    for (int i = 0; i < std::ssize(rows); ++i) before[i].slice(0, own + 1).fill_(rows[i]);
    const at::Tensor offsets = sum(before, ".backward.rows").front();
    Tensors results = sum(gradients);
    for (int i = 0; i < std::ssize(rows); ++i) {
      if (offsets[i][-1].item<std::int64_t>() != results[i].size(0)) {
        throw Error(ErrorCode::InvalidUsage,
                    forward_.label() + ": a rank gave rows, and joined without running backward");
      }
      results[i] = results[i].narrow(0, offsets[i][own].item<std::int64_t>(), rows[i]);
    }
    return results;
  }

  Tensors of_alltoall(const at::Tensor& gradient) const {
    Call call = as(Collective::Alltoall);
    call.splits = received;
    return {run(call, gradient).front()};
  }

  Tensors of_reducescatter(const Tensors& gradients) const {
    const Signature& s = forward_.signature;
    const ProcessSet members = set();
    Tensors results = run(as(Collective::Allgather), gradients);
    if (std::ranges::equal(results, rows, {}, [](const at::Tensor& t) { return t.size(0); })) {
      const double factor = s.prescale * s.postscale / (s.op == Average ? members.size() : 1);
      for (at::Tensor& result : results) result = factor == 1 ? result : result * factor;
      return results;
    }
    // Some ranks have joined. Their rows have no gradient, but must keep their places.
    for (std::size_t i = 0; i < rows.size(); ++i) {
      const std::int64_t first = rows[i] / members.size() * members.rank() +
                                 std::min<std::int64_t>(rows[i] % members.size(), members.rank());
      std::vector<std::int64_t> padding(2 * gradients[i].dim() - 2);  // From the last dimension.
      padding.insert(padding.end(), {first, rows[i] - first - gradients[i].size(0)});
      results[i] = at::constant_pad_nd(gradients[i], padding);
    }
    return run(as(Collective::Allreduce), results);
  }

  bool grouped_;
  Call forward_;
};

Tensors record_gradient(const Op& op, Call& call, const Tensors& inputs) {
  // The backward op is named after the forward op, so an unnamed one needs its number now.
  if (call.name.empty() && !inputs.front().is_meta()) {
    Call described = call;
    describe(inputs, described);
    runtime().check(described);
    call.name = runtime().automatic_name(call.signature.process_set);
  }
  const auto adjoint = std::make_shared<Adjoint>(op, call);
  std::vector<std::size_t> floats;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (!inputs[i].is_floating_point() && !inputs[i].is_complex()) continue;
    floats.push_back(i);
    adjoint->rows.push_back(inputs[i].dim() == 0 ? 0 : inputs[i].size(0));
  }

  const Step forward = [&](const Tensors& tensors) {
    Tensors outputs = op(call, tensors);
    if (op.collective != Collective::Alltoall) return outputs;
    const auto* splits = outputs.back().const_data_ptr<std::int64_t>();
    adjoint->received.assign(splits, splits + outputs.back().numel());
    return outputs;
  };
  const Step backward = [adjoint, floats, count = inputs.size()](const Tensors& gradients) {
    Tensors chosen, results(count);
    for (const std::size_t i : floats) chosen.push_back(gradients[i]);
    chosen = (*adjoint)(chosen);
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

TORCH_LIBRARY_IMPL(halay, Autograd, m) {
  for (const Op& op : dispatch::all_ops()) {
    if (!op.async) m.impl(op.name().c_str(), make_kernel(op, autograd_kernel));
  }
}

}  // namespace halay
