#include "torch_ops/ops/core/call.h"

#include <ATen/EmptyTensor.h>
#include <ATen/MemoryOverlap.h>

#include <climits>

#include "support/attributes.h"
#include "support/text.h"

namespace halay::detail {
namespace {

std::string why_no_memory(const at::Tensor& tensor) {
  if (tensor.key_set().has(c10::DispatchKey::Python)) {
    return "the tensor is of a subclass that keeps its values in other tensors; pass those";
  }
  if (tensor.key_set().has_any(c10::functorch_transforms_ks |
                               c10::DispatchKeySet(c10::DispatchKey::Functionalize))) {
    return "it cannot run inside a transform of torch.func (functorch)";
  }
  return "the tensor's storage has been freed, or is too small for its shape";
}

DataType check_tensor(const at::Tensor& tensor, const Call& call) {
  if (!tensor.defined()) refuse(call, "the tensor is undefined");
  if (tensor.layout() != at::kStrided || tensor.is_nested()) {
    refuse(call, "the tensor is sparse or nested; use sparse_allreduce() or to_dense()");
  }
  if (!tensor.is_cpu() && !tensor.is_cuda()) {
    refuse(call, "the tensor is on " + tensor.device().str() + ", and must be on cpu or cuda");
  }
  refuse_forward_mode(tensor, call);
  if (!has_memory(tensor) && !tensor._is_zerotensor()) refuse(call, why_no_memory(tensor));
  const std::optional<DataType> dtype = data_type_of(call.wire_type(tensor.scalar_type()));
  if (!dtype) refuse(call, concat("tensors of type ", tensor.scalar_type(), " cannot be sent"));
  return *dtype;
}

}  // namespace

Call::Call(Collective collective, std::string_view op_name) {
  name = op_name;
  signature.collective = collective;
}

Call::Call(Collective collective, const AllreduceOptions& options)
    : Call(collective, options.name) {
  signature.op = options.op;
  signature.prescale = options.prescale;
  signature.postscale = options.postscale;
  signature.process_set = options.process_set.id();
  compression = options.compression;
}

Call::Call(Collective collective, std::int64_t root, const BroadcastOptions& options)
    : Call(collective, options.name) {
  signature.root = static_cast<int>(std::clamp<std::int64_t>(root, INT_MIN, INT_MAX));
  signature.process_set = options.process_set.id();
}

Call::Call(Collective collective, int peer, const MessageOptions& options) : Call(collective, "") {
  signature.root = peer;
  tag = options.tag;
}

Call::Call(const AllgatherOptions& options) : Call(Collective::Allgather, options.name) {
  signature.process_set = options.process_set.id();
}

Call::Call(const AlltoallOptions& options) : Call(Collective::Alltoall, options.name) {
  signature.process_set = options.process_set.id();
  splits = options.splits;
}

at::ScalarType Call::wire_type(at::ScalarType type) const {
  if (compression.kind == Compression::LowRank) {
    refuse(*this, "Compression::power_sgd keeps a state, so only a distributed optimizer takes it");
  }
  if (compression.kind > Compression::Bf16) refuse(*this, "the compression is unknown");
  return compressed_type(type, compression);
}

std::string Call::label() const {
  return format_op(signature.collective,
                   signature.origin.place.empty() ? name : signature.origin.place,
                   std::max(signature.process_set, 0));
}

ProcessSet resolve_set(const Runtime& runtime, const ProcessSet& set) {
  return set.id() == 0 ? runtime.process_set(0) : set;
}

std::optional<DataType> data_type_of(at::ScalarType type) {
  switch (type) {
    case at::kHalf: return DataType::Float16;
    case at::kBFloat16: return DataType::BFloat16;
    case at::kFloat: return DataType::Float32;
    case at::kDouble: return DataType::Float64;
    case at::kChar: return DataType::Int8;
    case at::kShort: return DataType::Int16;
    case at::kInt: return DataType::Int32;
    case at::kLong: return DataType::Int64;
    case at::kByte: return DataType::UInt8;
    case at::kUInt16: return DataType::UInt16;
    case at::kUInt32: return DataType::UInt32;
    case at::kUInt64: return DataType::UInt64;
    case at::kBool: return DataType::Bool;
    case at::kComplexHalf: return DataType::Complex32;
    case at::kComplexFloat: return DataType::Complex64;
    case at::kComplexDouble: return DataType::Complex128;
    default: return std::nullopt;
  }
}

at::ScalarType compressed_type(at::ScalarType type, Compression compression) {
  if (compression == Compression::None || (type != at::kFloat && type != at::kDouble)) return type;
  return compression == Compression::Fp16 ? at::kHalf : at::kBFloat16;
}

bool has_memory(const at::Tensor& tensor) {
  if (!tensor.has_storage() || tensor.layout() != at::kStrided || tensor.is_nested()) return false;
  c10::StorageImpl& storage =
      *tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
  if (!storage._mutable_data_ptr_no_checks()) {
    return !tensor.key_set().has(c10::DispatchKey::Python) && tensor.sym_numel() == 0;
  }
  if (tensor.numel() == 0) return true;
  const std::size_t needed =
      tensor.is_contiguous()
          ? (tensor.storage_offset() + tensor.numel()) * tensor.itemsize()
          : at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(),
                                             tensor.storage_offset());
  return needed <= storage.nbytes();
}

void refuse_forward_mode(const at::Tensor& tensor, const Call& call) {
  if (!tensor.defined() || !tensor._fw_grad(/*level=*/0).defined()) return;
  refuse(call,
         "it has no forward-mode derivative. Run it on the primal and on the tangent, or detach() "
         "the tensor.");
}

void check_writable(const at::Tensor& tensor, const Call& call) {
  if (at::has_internal_overlap(tensor) != at::MemOverlap::Yes) return;
  refuse(call,
         "several elements of the tensor share one place in memory, as after expand(), so it "
         "cannot be written in place. Use the form without \"_\", or clone() it.");
}

void set_device(at::Device device, Call& call) {
  call.signature.device = device.is_cuda() ? DeviceKind::Cuda : DeviceKind::Cpu;
  call.device_index = device.is_cuda() ? static_cast<unsigned char>(device.index()) : 0;
}

void describe(const at::Tensor& tensor, Call& call) {
  call.signature.dtype = check_tensor(tensor, call);
  call.signature.shape.assign(tensor.sizes().begin(), tensor.sizes().end());
  set_device(tensor.device(), call);
}

HALAY_FLATTEN void describe(at::TensorList tensors, Call& call) {
  if (tensors.empty()) {
    call.signature.collective = Collective::Barrier;
    return;
  }
  describe(tensors.front(), call);
  for (const at::Tensor& tensor : tensors.slice(1)) {
    call.signature.group.push_back({check_tensor(tensor, call), tensor.sizes().vec()});
    if (tensor.device() == tensors.front().device()) continue;
    refuse(call, concat("a group must be on one device, and this one is on ",
                        tensors.front().device(), " and ", tensor.device()));
  }
}

[[gnu::noinline]] void refuse(const Call& call, const std::string& reason) {
  throw Error(ErrorCode::InvalidArgument, call.label() + ": " + reason);
}

}  // namespace halay::detail
