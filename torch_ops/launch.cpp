#include "torch_ops/launch.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/empty.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <climits>
#include <mutex>
#include <numeric>

#include "runtime/common/text.h"

namespace halay {
namespace {

// What the runtime holds while it works. Storages, since a tensor can be pointed elsewhere.
struct Buffers {
  c10::Storage input;
  c10::Storage output;
};

}  // namespace

struct Handle::State {
  Work work;
  at::Device device;
  std::shared_ptr<Buffers> buffers;
  at::Tensor result;  // For an allgather, an empty tensor until it has finished.
  at::Tensor staged;  // Holds the result, if that cannot be written directly.
  std::vector<std::int64_t> gathered_shape;  // Of an allgather's input; otherwise empty.

  at::Tensor differentiated{};  // The input, if it needs a gradient that this op cannot give.
  std::string label{};

  std::mutex mutex{};
  bool finished = false;

  void finish();
};

void Handle::State::finish() {
  const std::scoped_lock lock(mutex);
  if (std::exchange(finished, true)) return;
  if (!gathered_shape.empty()) {
    std::vector<std::int64_t>& shape = gathered_shape;
    shape.front() =
        static_cast<std::int64_t>(std::reduce(work.tally().begin(), work.tally().end()));
    result.unsafeGetTensorImpl()->set_storage_keep_dtype(buffers->output);
    result.unsafeGetTensorImpl()->set_sizes_contiguous(shape);
  } else if (staged.defined()) {
    const at::AutoDispatchBelowADInplaceOrView no_autograd;
    result.copy_(std::exchange(staged, {}));
  }
  buffers.reset();
  if (differentiated.defined()) {
    const at::AutoGradMode as_at_launch(true);
    result = detail::forbid_backward(std::exchange(differentiated, {}), result, label);
  }
}

bool poll(const Handle& handle) {
  if (!handle.state_) throw Error(ErrorCode::InvalidArgument, "poll: the handle is empty");
  return handle.state_->work.poll();
}

at::Tensor synchronize(const Handle& handle) {
  if (!handle.state_) throw Error(ErrorCode::InvalidArgument, "synchronize: the handle is empty");
  Handle::State& state = *handle.state_;
  state.work.wait(detail::current_stream(state.device));
  state.finish();
  return state.result;
}

namespace detail {
namespace {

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

[[noreturn]] void refuse(const Call& call, const std::string& reason) {
  throw Error(ErrorCode::InvalidArgument, call.label() + ": " + reason);
}

// Whether the tensor's memory holds its values in their logical order. Ranks may lay one tensor out
// differently, so that is the only order in which it can travel.
bool is_plain(const at::Tensor& tensor) {
  return tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg() &&
         !tensor._is_zerotensor();
}

at::Tensor plain_like(const at::Tensor& tensor) {
  return at::empty(tensor.sizes(), tensor.options());
}

at::Tensor plain_copy(const at::Tensor& tensor) {
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  return plain_like(tensor).copy_(tensor);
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

std::shared_ptr<Handle::State> start(Call call, const at::Tensor& input, const at::Tensor& output,
                                     Mode mode) {
  Runtime& runtime = halay::runtime();
  describe(input, call);
  const bool in_place = output.is_same(input);
  if (in_place && at::has_internal_overlap(input) == at::MemOverlap::Yes) {
    refuse(call,
           "several elements of the tensor share one place in memory, as after expand(), so "
           "it cannot be written in place. Use the form without \"_\", or clone() it.");
  }

  const bool gathers = call.signature.collective == Collective::Allgather;
  const at::Tensor source = is_plain(input) ? input : plain_copy(input);
  const auto buffers = std::make_shared<Buffers>(Buffers{source.storage(), {}});
  Request request{.name = std::move(call.name),
                  .signature = std::move(call.signature),
                  .speculative = mode == Mode::Speculative,
                  .device_index = input.device().index(),
                  .stream = current_stream(input.device()),
                  .owner = buffers};
  at::Tensor result = output, staged;
  if (gathers) {
    result = at::empty({0}, input.options());
    request.allocate = allocator_for(input.device(), buffers);
  } else {
    if (!result.defined()) result = source.is_same(input) ? plain_like(input) : source;
    if (!is_plain(result)) staged = in_place ? source : plain_like(result);
    const at::Tensor& written = staged.defined() ? staged : result;
    buffers->output = written.storage();
    request.output = written.mutable_data_ptr();
  }
  request.input = source.const_data_ptr();  // Last, since a write can move a lazily cloned tensor.

  if (in_place && !input.is_inference()) input.unsafeGetTensorImpl()->bump_version();
  Work work =
      mode == Mode::Blocking ? runtime.run(std::move(request)) : runtime.submit(std::move(request));
  return std::make_shared<Handle::State>(
      std::move(work), input.device(), buffers, std::move(result), std::move(staged),
      gathers ? input.sizes().vec() : std::vector<std::int64_t>());
}

}  // namespace

Call Call::allreduce(const AllreduceOptions& options) {
  return {options.name,
          {.collective = Collective::Allreduce,
           .op = options.op,
           .prescale = options.prescale,
           .postscale = options.postscale}};
}

Call Call::broadcast(std::int64_t root, std::string name) {
  const auto narrow = static_cast<int>(std::clamp<std::int64_t>(root, INT_MIN, INT_MAX));
  return {std::move(name), {.collective = Collective::Broadcast, .root = narrow}};
}

Call Call::allgather(std::string name) {
  return {std::move(name), {.collective = Collective::Allgather}};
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
  call.signature.shape = tensor.sizes().vec();
  call.signature.device = tensor.is_cuda() ? DeviceKind::Cuda : DeviceKind::Cpu;
}

bool needs_gradient(const at::Tensor& tensor) {
  return tensor.defined() && tensor.requires_grad() && at::GradMode::is_enabled();
}

Handle launch(Call call, const at::Tensor& input, const at::Tensor& output, Mode mode) {
  return Handle(start(std::move(call), input, output, mode));
}

Handle launch_async(Call call, const at::Tensor& input, bool in_place) {
  const bool differentiated = needs_gradient(input);
  std::string label = differentiated ? call.label() : std::string();
  auto state = start(std::move(call), input, in_place ? input : at::Tensor(), Mode::Async);
  if (differentiated) {
    state->differentiated = input;
    state->label = std::move(label);
  }
  return Handle(std::move(state));
}

}  // namespace detail
}  // namespace halay
