#pragma once

// Puts an op into autograd's graph.

#include <ATen/core/Tensor.h>
#include <ATen/core/grad_mode.h>

#include <algorithm>
#include <functional>
#include <string>
#include <vector>

namespace halay::detail {

using TensorFunction = std::function<std::vector<at::Tensor>(const std::vector<at::Tensor>&)>;

/// Runs `forward` on `inputs`, and records a node that runs `backward`. If `forward` returns its
/// argument, it has worked in place.
std::vector<at::Tensor> apply_with_backward(at::TensorList inputs, const TensorFunction& forward,
                                            const TensorFunction& backward);

/// Throws InvalidUsage for the op with that label.
[[noreturn]] void refuse_gradient(const std::string& label);

/// A backward function that calls refuse_gradient().
TensorFunction refusing_backward(const std::string& label);

/// Has `result` depend on `input` through a node that throws on backward. For an in-place op they
/// are the same tensor; a leaf is then left as it is, like any parameter that gets new values.
at::Tensor forbid_backward(const at::Tensor& input, const at::Tensor& result,
                           const std::string& label);

/// Whether autograd is recording what happens to `tensor`.
inline bool needs_gradient(const at::Tensor& tensor) {
  return tensor.defined() && tensor.requires_grad() && at::GradMode::is_enabled();
}

inline bool needs_gradient(at::TensorList tensors) {
  return std::ranges::any_of(tensors, [](const at::Tensor& t) { return needs_gradient(t); });
}

}  // namespace halay::detail
