#pragma once

// The usual blocking op, on one contiguous CPU tensor. It needs no Handle, no staging and no ATen
// op, each of which would take about as long as a small op itself.

#include "torch_ops/ops/core/call.h"

namespace halay::detail {

/// Whether it is a contiguous CPU tensor to which no dispatch key gives a special meaning.
bool suits_plain_run(const at::Tensor& tensor);

enum class Target : std::uint8_t {
  NewTensor,
  InPlace,
  InPlaceUntracked,  ///< The tensor's version stays, so autograd does not notice.
};

struct PlainResult {
  Work work;
  at::Tensor output{};  ///< Only for a NewTensor.
};

/// Runs a call without compression on such a tensor, and records nothing for autograd. If the wait
/// is interrupted, the op goes on, and shares `call.owner` until it ends.
PlainResult run_plain(Runtime& runtime, Call& call, const at::Tensor& input, Target target);

}  // namespace halay::detail
