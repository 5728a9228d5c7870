#pragma once

// From tensors to the runtime's requests, and back.

#include "torch_ops/call.h"

namespace halay::detail {

/// Whether the tensor's memory holds its values in their logical order. Ranks may lay one tensor
/// out differently, so that is the only order in which it can travel.
bool is_plain(const at::Tensor& tensor);
at::Tensor plain_copy(const at::Tensor& tensor, std::optional<at::ScalarType> type = {});

/// What the runtime holds while it works. Storages, since a tensor can be pointed elsewhere.
struct Buffers {
  c10::Storage input;
  c10::Storage output{};
};

/// Runs `call` on `inputs` until it is complete, without recording anything for autograd.
Handle run_blocking(Call call, at::TensorList inputs, bool in_place);

/// Starts it, with results that throw on backward where an input needs a gradient.
Handle launch_async(Call call, at::TensorList inputs, bool in_place);

/// synchronize(), for all of an op's tensors.
std::vector<at::Tensor> results_of(const Handle& handle);

/// The Work of an op that has been synchronized.
const Work& work_of(const Handle& handle);

/// Has `result` depend on `input` through a node that throws on backward. For an in-place op they
/// are the same tensor; a leaf is then left as it is, like any parameter that gets new values.
at::Tensor forbid_backward(const at::Tensor& input, const at::Tensor& result,
                           const std::string& label);

/// Whether autograd is recording what happens to `tensor`.
bool needs_gradient(const at::Tensor& tensor);
bool needs_gradient(at::TensorList tensors);

/// The calling thread's current cudaStream_t on `device`, or null for the CPU.
void* current_stream(at::Device device);

/// Keeps the stream that allocated `storage` from reusing it before the current one is done with
/// it.
void use_on_current_stream(const c10::Storage& storage);

}  // namespace halay::detail
