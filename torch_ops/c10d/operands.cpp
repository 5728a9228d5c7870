#include "torch_ops/c10d/operands.h"

#include <ATen/MemoryOverlap.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <halay/traits.h>

#include "support/text.h"
#include "support/thread.h"
#include "torch_ops/c10d/callback_pool.h"
#include "torch_ops/ops/core/launch.h"
#include "torch_ops/ops/memory/fresh_memory.h"

namespace halay::dist {
namespace {

// The runtime has no 8-bit floats. It adds them as float32, and otherwise moves their bytes.
bool is_small_float(at::ScalarType type) {
  return at::isFloatingType(type) && at::elementSize(type) == 1;
}

// A thread that has yet to select a GPU would make a context on GPU 0.
void free_on_their_device(Pins* pins) {
  if (!pins->empty() && pins->front().device.is_cuda())
    c10::impl::VirtualGuardImpl(at::kCUDA).setDevice(pins->front().device);
  delete pins;
}

}  // namespace

// Freeing a tensor can call Python, as one made from a NumPy array does. The engine's thread must
// not wait for that, and nobody may do it once the interpreter is ending.
std::shared_ptr<Pins> make_pins() {
  return {new Pins, [](Pins* pins) {
            if (are_callbacks_stopped() || (is_background_thread && !is_callback_thread())) {
              post_callback([pins] { free_on_their_device(pins); });
            } else {
              delete pins;
            }
          }};
}

void Operands::set_reduction(const c10d::ReduceOp& op) {
  ReduceOp& own = call.signature.op;
  switch (op.op_) {
    case c10d::ReduceOp::SUM: own = Sum; return;
    case c10d::ReduceOp::AVG: own = Average; return;
    case c10d::ReduceOp::PRODUCT: own = Product; return;
    case c10d::ReduceOp::MIN: own = Min; return;
    case c10d::ReduceOp::MAX: own = Max; return;
    case c10d::ReduceOp::BAND: own = ReduceOp::BitAnd; return;
    case c10d::ReduceOp::BOR: own = ReduceOp::BitOr; return;
    case c10d::ReduceOp::BXOR: own = ReduceOp::BitXor; return;
    case c10d::ReduceOp::PREMUL_SUM: break;
    default: refuse("the reduce op is unknown");
  }
  // Each rank may have another factor, so it cannot be the runtime's prescale.
  const auto* factor = static_cast<const c10d::NCCLPreMulSumSupplement*>(op.supplement_.get());
  if (factor == nullptr) refuse("PREMUL_SUM has no factor");
  own = Sum;
  factor_ = factor->tensor_factor.defined() ? factor->tensor_factor.detach().reshape({})
                                            : at::scalar_tensor(factor->double_factor, at::kDouble);
}

void Operands::describe(const at::Tensor& tensor) {
  if (!tensor.defined()) refuse("the tensor is undefined");
  Signature& signature = call.signature;
  const Traits& traits = traits_of(signature.collective);
  const bool is_first = !std::exchange(is_described_, true);
  if (is_first) device = tensor.device();
  type_ = tensor.scalar_type();
  wire_type_ = traits.reduces && is_small_float(type_) ? at::kFloat : type_;
  check(tensor);
  const auto dtype = detail::data_type_of(is_small_float(wire_type_) ? at::kByte : wire_type_);
  if (!dtype) refuse(concat("tensors of type ", type_, " cannot be sent"));
  if (factor_.defined() && at::isIntegralType(type_, /*includeBool=*/true))
    refuse(concat("PREMUL_SUM is not defined for ", name_of(*dtype)));
  if (is_small_float(type_)) {
    signature.stands_for +=
        concat(is_first ? "" : concat(" (tensor ", signature.group.size() + 1, ") "),
               c10::getDtypeNames(type_).first);
  }
  // Scripts mix tensor(0.) and tensor([0.]), which no result can tell apart.
  std::vector<std::int64_t> shape =
      tensor.dim() == 0 ? std::vector<std::int64_t>{1} : tensor.sizes().vec();
  if (!is_first) {
    signature.group.push_back({*dtype, std::move(shape)});
    return;
  }
  signature.dtype = *dtype;
  signature.shape = std::move(shape);
  if (traits.paired) return;  // These pass through the host's memory.
  detail::set_device(device, call);
  call.stream = detail::current_stream(device);
  // Only then does an op on a GPU see the results of those before it, as it does under NCCL.
  signature.unfused = device.is_cuda();
}

void Operands::check(const at::Tensor& tensor) const {
  if (!tensor.defined()) refuse("the tensor is undefined");
  if (tensor.layout() != at::kStrided || tensor.is_nested())
    refuse("the tensor is sparse or nested; only all_reduce takes a sparse COO tensor");
  if (!tensor.is_cpu() && !tensor.is_cuda())
    refuse("the tensor is on " + tensor.device().str() + ", and must be on cpu or cuda");
  if (tensor.device() != device)
    refuse(
        concat("its tensors must be on one device, and are on ", device, " and ", tensor.device()));
  if (tensor.scalar_type() != type_)
    refuse(concat("its inputs and outputs must have one dtype, and have ", type_, " and ",
                  tensor.scalar_type()));
  if (!detail::has_memory(tensor) && !tensor._is_zerotensor())
    refuse("the tensor has no memory of its own, or its storage has been freed");
  detail::refuse_forward_mode(tensor, call);
}

bool Operands::is_direct(const at::Tensor& tensor) const {
  return detail::is_plain(tensor) && wire_type_ == type_ &&
         (device.is_cpu() || call.signature.device == DeviceKind::Cuda);
}

at::Tensor Operands::empty_like(const at::Tensor& tensor) const {
  return detail::fresh_tensor(
      tensor.sizes(),
      at::dtype(wire_type_).device(call.signature.device == DeviceKind::Cuda ? device : at::kCPU));
}

at::Tensor Operands::copy_of(const at::Tensor& tensor) const {
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  at::Tensor copy = empty_like(tensor).copy_(tensor);
  return factor_.defined() ? copy.mul_(factor_) : copy;
}

std::byte* Operands::hold(const at::Tensor& tensor) {
  pins->emplace_front().pin.hold(tensor.storage());
  pins->front().device = tensor.device();
  return static_cast<std::byte*>(tensor.mutable_data_ptr());
}

std::byte* Operands::write(const at::Tensor& tensor) {
  check(tensor);
  if (!is_direct(tensor)) {
    if (at::has_internal_overlap(tensor) == at::MemOverlap::Yes) {
      refuse(
          "several elements of the output share one place in memory, as after expand(); clone() "
          "it");
    }
    staged.push_back({empty_like(tensor), tensor});
    return hold(staged.back().staged);
  }
  std::byte* memory = hold(tensor);
  pins->front().is_written = true;
  written_.push_back(extent_of(tensor, true));
  return memory;
}

const std::byte* Operands::read(const at::Tensor& tensor, const void* in_place) {
  check(tensor);
  const auto is_overwritten = [&] {
    const Extent extent = extent_of(tensor, false);
    return tensor.const_data_ptr() != in_place &&
           std::ranges::any_of(written_, [&](const Extent& each) { return each.overlaps(extent); });
  };
  return hold(is_direct(tensor) && !factor_.defined() && !is_overwritten() ? tensor
                                                                           : copy_of(tensor));
}

GroupBuffers Operands::update(const at::Tensor& tensor) {
  const std::size_t earlier = written_.size();
  std::byte* output = write(tensor);
  for (std::size_t i = 0; i < earlier && written_.size() > earlier; ++i) {
    if (written_[i].overlaps(written_.back())) refuse("two of its tensors share memory");
  }
  return {is_direct(tensor) && !factor_.defined() ? output : hold(copy_of(tensor)), output};
}

std::byte* Operands::scratch(const at::Tensor& like) {
  return hold(empty_like(like));
}

}  // namespace halay::dist
