#include "torch_ops/launch.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/empty.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <climits>
#include <mutex>
#include <numeric>

#include "runtime/common/text.h"
#include "torch_ops/recycler.h"

namespace halay {

using detail::Buffers;

struct Handle::State {
  // What few ops leave for synchronize() to do.
  struct Epilogue {
    std::shared_ptr<Buffers> gathered;         // Of an allgather,
    std::vector<std::int64_t> gathered_shape;  // whose input had this shape.
    at::Tensor staged;          // Holds the result, if that cannot be written directly.
    at::Tensor differentiated;  // The input, if it needs a gradient that this op cannot give.
    std::string label;
    std::mutex mutex;
    bool finished = false;
    std::optional<c10::Stream> copied_on;  // Where `staged` went to a result on a GPU.
  };

  at::Device device;
  at::Tensor result{};         // For an allgather, an empty tensor until it has finished.
  c10::Storage storage{};      // Only where the runtime holds this in the place of Buffers.
  std::optional<Work> work{};  // Set before there is a Handle.
  std::unique_ptr<Epilogue> epilogue{};

  void finish(Epilogue& rest);
};

void Handle::State::finish(Epilogue& rest) {
  const std::scoped_lock lock(rest.mutex);
  if (std::exchange(rest.finished, true)) {
    if (!rest.copied_on) return;
    const c10::impl::VirtualGuardImpl gpu(device.type());
    // An event's destructor selects the device before, and gives it a context.
    gpu.setDevice(device);
    c10::Event copied(device.type());
    copied.record(*rest.copied_on);
    copied.block(gpu.getStream(device));
    return;
  }
  if (rest.gathered) {
    rest.gathered_shape.front() =
        static_cast<std::int64_t>(std::reduce(work->tally().begin(), work->tally().end()));
    result.unsafeGetTensorImpl()->set_storage_keep_dtype(std::exchange(rest.gathered, {})->output);
    result.unsafeGetTensorImpl()->set_sizes_contiguous(rest.gathered_shape);
  } else if (rest.staged.defined()) {
    const at::AutoDispatchBelowADInplaceOrView no_autograd;
    const at::Tensor staged = std::exchange(rest.staged, {});
    result.copy_(staged);
    detail::use_on_current_stream(staged.storage());
    if (!device.is_cpu())
      rest.copied_on = c10::impl::VirtualGuardImpl(device.type()).getStream(device);
  }
  if (rest.differentiated.defined()) {
    const at::AutoGradMode as_at_launch(true);
    result = detail::forbid_backward(std::exchange(rest.differentiated, {}), result, rest.label);
  }
}

bool poll(const Handle& handle) {
  if (!handle.state_) throw Error(ErrorCode::InvalidArgument, "poll: the handle is empty");
  return handle.state_->work->poll();
}

at::Tensor synchronize(const Handle& handle) {
  if (!handle.state_) throw Error(ErrorCode::InvalidArgument, "synchronize: the handle is empty");
  Handle::State& state = *handle.state_;
  state.work->wait(detail::current_stream(state.device));
  if (state.epilogue) state.finish(*state.epilogue);
  return state.result;
}

namespace detail {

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

namespace {

[[noreturn]] void refuse(const Call& call, const std::string& reason) {
  throw Error(ErrorCode::InvalidArgument, call.label() + ": " + reason);
}

at::Tensor plain_like(const at::Tensor& tensor) {
  return at::empty(tensor.sizes(), tensor.options());
}

// An allgather learns its size on the engine's thread, where no ATen op may run. So only the
// allocator is called, under the stream that the caller had.
std::function<void*(std::size_t)> allocator_for(at::Device device,
                                                const std::shared_ptr<Buffers>& buffers) {
  std::optional<c10::Stream> stream;
  if (!device.is_cpu()) stream = c10::impl::VirtualGuardImpl(device.type()).getStream(device);
  return [device, stream, buffers](std::size_t bytes) {
    if (stream) c10::impl::VirtualGuardImpl(device.type()).setDevice(device);
    const c10::OptionalStreamGuard guard(stream);
    buffers->output =
        c10::Storage(c10::Storage::use_byte_size_t(), static_cast<std::int64_t>(bytes),
                     c10::GetAllocator(device.type()), /*resizable=*/true);
    return buffers->output.mutable_data();
  };
}

using Epilogue = Handle::State::Epilogue;

// Gives the call its buffers, and the state its result.
void attach(const at::Tensor& input, bool in_place, Call& call,
            const std::shared_ptr<Handle::State>& state) {
  const bool plain = is_plain(input);
  // The usual op of a long list, for which a second allocation would be a tenth of the time. Not on
  // a GPU, where the runtime would keep a dropped handle's name in use until the device is done.
  if (plain && in_place && input.is_cpu()) {
    state->result = input;
    state->storage = input.storage();
    call.input = call.output = input.mutable_data_ptr();
    call.owner = state;
    return;
  }
  if (in_place && at::has_internal_overlap(input) == at::MemOverlap::Yes) {
    refuse(call,
           "several elements of the tensor share one place in memory, as after expand(), so "
           "it cannot be written in place. Use the form without \"_\", or clone() it.");
  }

  const at::Tensor source = plain ? input : plain_copy(input);
  auto buffers = std::make_shared<Buffers>(source.storage());
  if (call.signature.collective == Collective::Allgather) {
    state->result = at::empty({0}, input.options());
    call.allocate = allocator_for(input.device(), buffers);
    state->epilogue = std::make_unique<Epilogue>(buffers, input.sizes().vec());
  } else if (plain && !in_place) {
    state->result = plain_like(input);
    buffers->output = state->result.storage();
    call.output = state->result.mutable_data_ptr();
  } else {
    state->result = in_place ? input : source;
    call.output = source.mutable_data_ptr();
    if (in_place && !plain) (state->epilogue = std::make_unique<Epilogue>())->staged = source;
  }
  call.input = source.const_data_ptr();  // Last, since a write can move a lazily cloned tensor.
  call.owner = std::move(buffers);
}

std::shared_ptr<Handle::State> start(Call& call, const at::Tensor& input, bool in_place,
                                     bool blocking) {
  Runtime& runtime = halay::runtime();
  describe(input, call);
  auto state = std::allocate_shared<Handle::State>(Recycler<Handle::State>(), input.device());
  call.stream = current_stream(state->device);
  attach(input, in_place, call, state);
  if (in_place && !input.is_inference()) input.unsafeGetTensorImpl()->bump_version();
  state->work.emplace(blocking ? runtime.run(call) : runtime.submit(call));
  call.owner.reset();
  return state;
}

}  // namespace

Call::Call(Collective collective, std::string_view op_name) {
  name = op_name;
  signature.collective = collective;
}

Call Call::allreduce(const AllreduceOptions& options) {
  Call call(Collective::Allreduce, options.name);
  call.signature.op = options.op;
  call.signature.prescale = options.prescale;
  call.signature.postscale = options.postscale;
  return call;
}

Call Call::broadcast(std::int64_t root, std::string_view name) {
  Call call(Collective::Broadcast, name);
  call.signature.root = static_cast<int>(std::clamp<std::int64_t>(root, INT_MIN, INT_MAX));
  return call;
}

Call Call::allgather(std::string_view name) {
  return {Collective::Allgather, name};
}

std::string Call::label() const {
  return format_op(signature.collective, name);
}

void describe(const at::Tensor& tensor, Call& call) {
  if (!tensor.defined()) refuse(call, "the tensor is undefined");
  if (tensor.layout() != at::kStrided || tensor.is_nested()) {
    refuse(call, "the tensor is sparse or nested, and only dense ones can be sent; use to_dense()");
  }
  if (!tensor.is_cpu() && !tensor.is_cuda()) {
    refuse(call, "the tensor is on " + tensor.device().str() + ", and must be on cpu or cuda");
  }
  const std::optional<DataType> dtype = data_type_of(tensor.scalar_type());
  if (!dtype) refuse(call, concat("tensors of type ", tensor.scalar_type(), " cannot be sent"));
  call.signature.dtype = *dtype;
  call.signature.shape.assign(tensor.sizes().begin(), tensor.sizes().end());
  call.signature.device = tensor.is_cuda() ? DeviceKind::Cuda : DeviceKind::Cpu;
  call.device_index = tensor.is_cuda() ? static_cast<unsigned char>(tensor.device().index()) : 0;
}

bool is_plain(const at::Tensor& tensor) {
  return tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg() &&
         !tensor._is_zerotensor();
}

at::Tensor plain_copy(const at::Tensor& tensor) {
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  return plain_like(tensor).copy_(tensor);
}

bool needs_gradient(const at::Tensor& tensor) {
  return tensor.defined() && tensor.requires_grad() && at::GradMode::is_enabled();
}

at::Tensor run_blocking(Call call, const at::Tensor& input, bool in_place) {
  return synchronize(Handle(start(call, input, in_place, /*blocking=*/true)));
}

Handle launch_async(Call call, const at::Tensor& input, bool in_place) {
  if (!needs_gradient(input)) return Handle(start(call, input, in_place, /*blocking=*/false));
  std::string label = call.label();
  auto state = start(call, input, in_place, /*blocking=*/false);
  if (!state->epilogue) state->epilogue = std::make_unique<Epilogue>();
  state->epilogue->differentiated = input;
  state->epilogue->label = std::move(label);
  return Handle(std::move(state));
}

}  // namespace detail
}  // namespace halay
