#pragma once

// From tensors to the runtime's requests, and back.

#include <halay/torch/collectives.h>

namespace halay::detail {

/// An op, before it has met its tensor.
struct Call {
  std::string name;
  Signature signature;

  static Call allreduce(const AllreduceOptions& options);
  static Call broadcast(std::int64_t root, std::string name);
  static Call allgather(std::string name);

  /// How messages refer to it.
  std::string label() const;
};

/// Fills in the tensor's part of the signature. Throws InvalidArgument if it cannot be sent.
void describe(const at::Tensor& tensor, Call& call);

/// See Request::speculative.
enum class Mode { Blocking, Async, Speculative };

/// Starts `call` on `input`, without recording anything for autograd. The result goes to `output`,
/// which may be `input`, or to a new tensor if that is undefined.
Handle launch(Call call, const at::Tensor& input, const at::Tensor& output, Mode mode);

/// The same, with a result that throws on backward if `input` needs a gradient.
Handle launch_async(Call call, const at::Tensor& input, bool in_place);

/// Has `result` depend on `input` through a node that throws on backward. For an in-place op they
/// are the same tensor; a leaf is then left as it is, like any parameter that gets new values.
at::Tensor forbid_backward(const at::Tensor& input, const at::Tensor& result,
                           const std::string& label);

/// Whether autograd is recording what happens to `tensor`.
bool needs_gradient(const at::Tensor& tensor);

/// The calling thread's current cudaStream_t on `device`, or null for the CPU.
void* current_stream(at::Device device);

}  // namespace halay::detail
