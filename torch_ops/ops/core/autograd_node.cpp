#include "torch_ops/ops/core/autograd_node.h"

#include <torch/csrc/autograd/custom_function.h>

#include "torch_ops/ops/core/error_translator.h"

namespace halay::detail {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct SavedFunction : torch::CustomClassHolder {
  explicit SavedFunction(TensorFunction function) : function(std::move(function)) {}
  TensorFunction function;
};

struct CollectiveNode : torch::autograd::Function<CollectiveNode> {
  static variable_list forward(AutogradContext* context, at::TensorList inputs,
                               const TensorFunction& forward, const TensorFunction& backward) {
    context->saved_data["backward"] =
        c10::IValue::make_capsule(c10::make_intrusive<SavedFunction>(backward));
    const at::AutoDispatchBelowAutograd below;
    variable_list results = forward(inputs.vec());
    if (results.front().is_same(inputs.front())) context->mark_dirty({inputs.front()});
    return results;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) try {
    const auto saved = context->saved_data["backward"].toCapsule();
    variable_list results = static_cast<const SavedFunction&>(*saved).function(gradients);
    results.resize(results.size() + 2);  // For the two functions.
    return results;
  } catch (const Error& error) {
    translate_error(error);
    throw;
  }
};

}  // namespace

variable_list apply_with_backward(at::TensorList inputs, const TensorFunction& forward,
                                  const TensorFunction& backward) {
  return CollectiveNode::apply(inputs, forward, backward);
}

void refuse_gradient(const std::string& label) {
  throw Error(ErrorCode::InvalidUsage,
              label +
                  " has no gradient. Only blocking, out-of-place ops on dense tensors have one, "
                  "and among reductions only Sum and Average.");
}

TensorFunction refusing_backward(const std::string& label) {
  return [label](const variable_list&) -> variable_list { refuse_gradient(label); };
}

at::Tensor forbid_backward(const at::Tensor& input, const at::Tensor& result,
                           const std::string& label) {
  if (result.is_same(input) && (input.is_view() ? input._base() : input).is_leaf()) return result;
  try {
    const TensorFunction forward = [&](const variable_list&) { return variable_list{result}; };
    return apply_with_backward(input, forward, refusing_backward(label)).front();
  } catch (const c10::Error& error) {
    throw Error(ErrorCode::InvalidUsage, label + ": " + error.what_without_backtrace());
  }
}

}  // namespace halay::detail
