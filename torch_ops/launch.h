#pragma once

// From tensors to the runtime's requests, and back.

#include <halay/torch/collectives.h>

namespace halay::detail {

/// A request, before it has met its tensor.
struct Call : Request {
  Call(Collective collective, std::string_view op_name);
  static Call allreduce(const AllreduceOptions& options);
  static Call broadcast(std::int64_t root, std::string_view name);
  static Call allgather(std::string_view name);

  /// How messages refer to it.
  std::string label() const;
};

/// Nothing for a type that cannot be sent.
std::optional<DataType> data_type_of(at::ScalarType type);

/// Fills in the tensor's shape, dtype and device. Throws InvalidArgument if it cannot be sent.
void describe(const at::Tensor& tensor, Call& call);

/// Whether the tensor's memory holds its values in their logical order. Ranks may lay one tensor
/// out differently, so that is the only order in which it can travel.
bool is_plain(const at::Tensor& tensor);
at::Tensor plain_copy(const at::Tensor& tensor);

/// What the runtime holds while it works. Storages, since a tensor can be pointed elsewhere.
struct Buffers {
  c10::Storage input;
  c10::Storage output{};
};

/// Runs `call` on `input`, without recording anything for autograd.
at::Tensor run_blocking(Call call, const at::Tensor& input, bool in_place);

/// Starts it, with a result that throws on backward if `input` needs a gradient.
Handle launch_async(Call call, const at::Tensor& input, bool in_place);

/// Has `result` depend on `input` through a node that throws on backward. For an in-place op they
/// are the same tensor; a leaf is then left as it is, like any parameter that gets new values.
at::Tensor forbid_backward(const at::Tensor& input, const at::Tensor& result,
                           const std::string& label);

/// Whether autograd is recording what happens to `tensor`.
bool needs_gradient(const at::Tensor& tensor);

/// The calling thread's current cudaStream_t on `device`, or null for the CPU.
void* current_stream(at::Device device);

/// Keeps the stream that allocated `storage` from reusing it before the current one is done with
/// it.
void use_on_current_stream(const c10::Storage& storage);

}  // namespace halay::detail
