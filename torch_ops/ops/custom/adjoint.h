#pragma once

#include "torch_ops/ops/custom/dispatch.h"

namespace halay::detail {

inline bool is_linear(const Call& call) {
  return call.signature.op == Sum || call.signature.op == Average;
}

/// What a collective's backward needs of its forward.
struct SavedForward {
  dispatch::Op op;
  Call call;
  bool traced;                           ///< By torch.compile.
  std::vector<c10::SymInt> rows{};       ///< Of each input that can have a gradient.
  std::optional<at::Tensor> received{};  ///< An alltoall's second result.

  dispatch::Tensors adjoint_of(const dispatch::Tensors& gradients) const;
};

}  // namespace halay::detail
