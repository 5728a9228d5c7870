#pragma once

// Options and tensors, in the runtime's terms.

#include <halay/torch/collectives.h>

namespace halay::detail {

/// A request, before it has met its tensor.
struct Call : Request {
  Call(Collective collective, std::string_view op_name);
  Call(Collective collective, const AllreduceOptions& options);
  Call(Collective collective, std::int64_t root, const BroadcastOptions& options);
  Call(Collective collective, int peer, const MessageOptions& options);
  explicit Call(const AllgatherOptions& options);
  explicit Call(const AlltoallOptions& options);

  /// The type in which values of `type` travel.
  at::ScalarType wire_type(at::ScalarType type) const;

  /// How messages refer to it.
  std::string label() const;

  Compression compression = Compression::None;
};

/// `set`, in a form whose queries answer for `runtime`. Those of a default ProcessSet would ask the
/// process-wide runtime.
ProcessSet resolve_set(const Runtime& runtime, const ProcessSet& set);

/// Nothing for a type that cannot be sent.
std::optional<DataType> data_type_of(at::ScalarType type);

/// The type in which values of `type` travel.
at::ScalarType compressed_type(at::ScalarType type, Compression compression);

/// Whether it is dense, and its values lie in a storage of its own. Those of a wrapper subclass,
/// such as a quantized weight, and of torch.func's tensors do not.
bool has_memory(const at::Tensor& tensor);

/// Throws InvalidArgument if the tensor has a derivative that the op would drop.
void refuse_forward_mode(const at::Tensor& tensor, const Call& call);

/// Throws InvalidArgument if an op cannot write its result into the tensor.
void check_writable(const at::Tensor& tensor, const Call& call);

void set_device(at::Device device, Call& call);

/// Fills in the tensor's shape, dtype and device. Throws InvalidArgument if it cannot be sent.
void describe(const at::Tensor& tensor, Call& call);

/// The same for a group. One without tensors becomes a barrier, which still shows a mismatch.
void describe(at::TensorList tensors, Call& call);

[[noreturn]] void refuse(const Call& call, const std::string& reason);

}  // namespace halay::detail
