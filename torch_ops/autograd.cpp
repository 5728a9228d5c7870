// Gradients of the collectives. Each backward is the op's adjoint, which gives the gradient of the
// sum of all ranks' losses. It is a blocking collective itself, so every rank must reach it.

#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/zeros_like.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "torch_ops/dispatch.h"

namespace halay {
namespace {

using detail::Call;
using detail::needs_gradient;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using Name = std::string_view;
using Step = std::function<at::Tensor(const at::Tensor&)>;

struct SavedStep : torch::CustomClassHolder {
  explicit SavedStep(Step step) : step(std::move(step)) {}
  Step step;
};

// An autograd node from two functions. If `forward` returns its argument, it worked in place.
struct CollectiveNode : torch::autograd::Function<CollectiveNode> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input, const Step& forward,
                            const Step& backward) {
    context->saved_data["backward"] =
        c10::IValue::make_capsule(c10::make_intrusive<SavedStep>(backward));
    const at::AutoDispatchBelowAutograd below;
    at::Tensor result = forward(input);
    if (result.is_same(input)) context->mark_dirty({input});
    return result;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const auto saved = context->saved_data["backward"].toCapsule();
    return {static_cast<const SavedStep&>(*saved).step(gradients.front()), {}, {}};
  }
};

Step refusal(const std::string& label) {
  return [label](const at::Tensor&) -> at::Tensor {
    throw Error(ErrorCode::InvalidUsage,
                label +
                    " has no gradient. Only the blocking, out-of-place forms of broadcast, "
                    "allgather and a Sum or Average allreduce have one.");
  };
}

// The backward op is named after the forward op, so an unnamed one needs its number now.
std::string fix_name(Call call, const at::Tensor& tensor) {
  if (!call.name.empty() || tensor.is_meta()) return call.name;
  detail::describe(tensor, call);
  runtime().check(call.name, call.signature);
  return runtime().automatic_name();
}

at::Tensor allreduce_autograd(const at::Tensor& tensor, Name name, std::int64_t op, double prescale,
                              double postscale) {
  if (!needs_gradient(tensor)) {
    const at::AutoDispatchBelowAutograd below;
    return dispatch::allreduce(tensor, name, op, prescale, postscale);
  }
  const Call call = dispatch::allreduce_call(name, op, prescale, postscale);
  const auto named = [=](const std::string& as) -> Step {
    return [=](const at::Tensor& t) { return dispatch::allreduce(t, as, op, prescale, postscale); };
  };
  const std::string fixed = fix_name(call, tensor);
  const bool linear = call.signature.op == Sum || call.signature.op == Average;
  return CollectiveNode::apply(tensor, named(fixed),
                               linear ? named(fixed + ".backward") : refusal(call.label()));
}

at::Tensor broadcast_autograd(const at::Tensor& tensor, std::int64_t root, Name name) {
  if (!needs_gradient(tensor)) {
    const at::AutoDispatchBelowAutograd below;
    return dispatch::broadcast(tensor, root, name);
  }
  const std::string fixed = fix_name(Call::broadcast(root, name), tensor);
  const Step forward = [&](const at::Tensor& t) { return dispatch::broadcast(t, root, fixed); };
  const Step backward = [=](const at::Tensor& gradient) {
    const at::Tensor sum = allreduce(gradient, {.name = fixed + ".backward", .op = Sum});
    // A select, not a fresh tensor of zeros: a second backward must reach the sum on every rank.
    const at::Tensor is_root = at::scalar_tensor(rank() == root, sum.options().dtype(at::kBool));
    return sum.where(is_root, at::zeros_like(sum));
  };
  return CollectiveNode::apply(tensor, forward, backward);
}

at::Tensor allgather_autograd(const at::Tensor& tensor, Name name) {
  if (!needs_gradient(tensor)) {
    const at::AutoDispatchBelowAutograd below;
    return dispatch::allgather(tensor, name);
  }
  const std::string fixed = fix_name(Call::allgather(name), tensor);
  const std::int64_t rows = tensor.dim() == 0 ? 0 : tensor.size(0);
  const Step forward = [&](const at::Tensor& t) { return dispatch::allgather(t, fixed); };
  const Step backward = [=](const at::Tensor& gradient) {
    const at::Tensor counts = allgather(at::scalar_tensor(rows, at::kLong).unsqueeze(0),
                                        {.name = fixed + ".backward.rows"});
    const auto first = counts.narrow(0, 0, rank()).sum().item<std::int64_t>();
    return allreduce(gradient, {.name = fixed + ".backward", .op = Sum}).narrow(0, first, rows);
  };
  return CollectiveNode::apply(tensor, forward, backward);
}

void allreduce_in_place(const at::Tensor& tensor, Name name, std::int64_t op, double prescale,
                        double postscale) {
  {
    const at::AutoDispatchBelowAutograd below;
    dispatch::allreduce_(tensor, name, op, prescale, postscale);
  }
  if (!needs_gradient(tensor)) return;
  detail::forbid_backward(tensor, tensor,
                          dispatch::allreduce_call(name, op, prescale, postscale).label());
}

void broadcast_in_place(const at::Tensor& tensor, std::int64_t root, Name name) {
  {
    const at::AutoDispatchBelowAutograd below;
    dispatch::broadcast_(tensor, root, name);
  }
  if (!needs_gradient(tensor)) return;
  detail::forbid_backward(tensor, tensor, Call::broadcast(root, name).label());
}

}  // namespace

at::Tensor detail::forbid_backward(const at::Tensor& input, const at::Tensor& result,
                                   const std::string& label) {
  if (result.is_same(input) && (input.is_view() ? input._base() : input).is_leaf()) return result;
  try {
    return CollectiveNode::apply(input, Step([&](const at::Tensor&) { return result; }),
                                 refusal(label));
  } catch (const c10::Error& error) {
    throw Error(ErrorCode::InvalidUsage, label + ": " + error.what_without_backtrace());
  }
}

TORCH_LIBRARY_IMPL(halay, Autograd, m) {
  m.impl("allreduce", allreduce_autograd);
  m.impl("allreduce_", allreduce_in_place);
  m.impl("broadcast", broadcast_autograd);
  m.impl("broadcast_", broadcast_in_place);
  m.impl("allgather", allgather_autograd);
}

}  // namespace halay
