#pragma once

// From tensors to the runtime's requests, and back.

#include "torch_ops/ops/core/call.h"
#include "torch_ops/ops/core/stream.h"
#include "torch_ops/ops/memory/pin.h"

namespace halay::detail {

/// Whether the tensor's memory holds its values in their logical order. Ranks may lay one tensor
/// out differently, so that is the only order in which it can travel.
bool is_plain(const at::Tensor& tensor);
at::Tensor plain_copy(const at::Tensor& tensor, std::optional<at::ScalarType> type = {});

/// What the runtime holds while it works. Not tensors, which can be pointed elsewhere.
struct Buffers {
  Pin input{};
  c10::Storage output{};
};

/// For an op whose result's size does not depend on other ranks.
at::DimVector result_sizes(const Runtime& runtime, const at::Tensor& input, const Call& call);

/// Throws InvalidUsage for an op whose tensor has got other memory meanwhile.
[[noreturn]] void refuse_moved(const Work& work);

/// Runs `call` on `inputs` until it is complete, without recording anything for autograd.
Handle run_blocking(Runtime& runtime, Call call, at::TensorList inputs, bool in_place);

/// The same for one tensor. Returns the result.
at::Tensor run_op(Runtime& runtime, Call&& call, const at::Tensor& input, bool in_place);

/// Starts `call`, with results that throw on backward where an input needs a gradient.
Handle launch_async(Runtime& runtime, Call call, at::TensorList inputs, bool in_place);

/// Starts a send or a receive. A tensor on a GPU passes through the host's memory.
Handle launch_paired(Runtime& runtime, Call call, const at::Tensor& tensor);

/// synchronize(), for all of an op's tensors.
std::vector<at::Tensor> results_of(const Handle& handle);

/// Of a handle that is not empty.
Work& work_of(const Handle& handle);

}  // namespace halay::detail
