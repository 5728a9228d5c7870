#include "torch_ops/ops/core/launch.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/empty.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <halay/traits.h>

#include <mutex>
#include <numeric>
#include <unordered_set>

#include "support/text.h"
#include "torch_ops/ops/core/autograd_node.h"
#include "torch_ops/ops/core/plain_run.h"
#include "torch_ops/ops/memory/fresh_memory.h"
#include "torch_ops/ops/memory/pool_allocator.h"

namespace halay {

using detail::Buffers;

struct Handle::State {
  // One tensor's result, and what is left to do for it in synchronize().
  struct Outcome {
    at::Tensor result{};  // Empty until synchronize(), if other ranks decide its rows.
    std::shared_ptr<Buffers> gathered{};  // Holds those rows.
    std::vector<std::int64_t> shape{};    // The input's, which gives the shape of a row.
    at::Tensor staged{};                  // Holds the result, if that cannot be written directly.
    at::Tensor differentiated{};  // The input, if it needs a gradient that this op cannot give.
    std::shared_ptr<Buffers> watched{};  // Set if the result is lost when the input moves.

    bool is_final() const { return !gathered && !staged.defined() && !watched; }
  };

  // For groups, and for the few other ops whose outcome is not final.
  struct Epilogue {
    std::vector<Outcome> outcomes;
    std::string label;
    std::mutex mutex;
    bool finished = false;
    bool input_moved = false;
    std::optional<c10::Stream> copied_on;  // The stream that copied a staged result on a GPU.
  };

  at::Device device;
  at::Tensor result{};         // Only without an epilogue.
  detail::Pin pin{};           // Only on the fast path of attach_one().
  std::optional<Work> work{};  // Set before there is a Handle.
  std::unique_ptr<Epilogue> epilogue{};

  void finish(Epilogue& rest);
  void finish(Outcome& outcome, std::size_t index);
};

void Handle::State::finish(Epilogue& rest) {
  const std::scoped_lock lock(rest.mutex);
  if (std::exchange(rest.finished, true)) {
    if (rest.copied_on) detail::wait_for_stream(*rest.copied_on);
    return;
  }
  for (std::size_t i = 0; i < rest.outcomes.size(); ++i) finish(rest.outcomes[i], i);
}

void Handle::State::finish(Outcome& outcome, std::size_t index) {
  if (outcome.watched && !std::exchange(outcome.watched, {})->input.end())
    epilogue->input_moved = true;
  if (outcome.gathered) {
    const std::size_t ranks = work->tally().size() / epilogue->outcomes.size();
    const auto rows = work->tally().subspan(index * ranks, ranks);
    outcome.shape.front() = static_cast<std::int64_t>(std::reduce(rows.begin(), rows.end()));
    at::TensorImpl& tensor = *outcome.result.unsafeGetTensorImpl();
    tensor.set_storage_keep_dtype(std::exchange(outcome.gathered, {})->output);
    tensor.set_sizes_contiguous(outcome.shape);
  } else if (outcome.staged.defined()) {
    const at::AutoDispatchBelowADInplaceOrView no_autograd;
    const at::Tensor staged = std::exchange(outcome.staged, {});
    outcome.result.copy_(staged);
    detail::use_on_current_stream(staged.storage());
    if (!device.is_cpu()) epilogue->copied_on = detail::current_torch_stream(device);
  }
  if (outcome.differentiated.defined()) {
    const at::AutoGradMode as_at_launch(true);
    outcome.result = detail::forbid_backward(std::exchange(outcome.differentiated, {}),
                                             outcome.result, epilogue->label);
  }
}

bool poll(const Handle& handle) {
  if (!handle.state()) throw Error(ErrorCode::InvalidArgument, "poll: the handle is empty");
  return handle.state()->work->poll();
}

at::Tensor synchronize(const Handle& handle) {
  if (!handle.state()) throw Error(ErrorCode::InvalidArgument, "synchronize: the handle is empty");
  Handle::State& state = *handle.state();
  state.work->wait(detail::current_stream(state.device));
  if (state.epilogue) state.finish(*state.epilogue);
  if (!state.pin.end() || (state.epilogue && state.epilogue->input_moved))
    detail::refuse_moved(*state.work);
  if (!state.epilogue) return state.result;
  return state.epilogue->outcomes.empty() ? at::Tensor() : state.epilogue->outcomes.front().result;
}

namespace detail {
namespace {

using Epilogue = Handle::State::Epilogue;
using Outcome = Handle::State::Outcome;

// An allgather learns its size on the engine's thread, where no ATen op may run. So only the
// allocator is called, under the stream that the caller had.
std::function<void*(std::size_t)> allocator_for(at::Device device,
                                                const std::shared_ptr<Buffers>& buffers) {
  std::optional<c10::Stream> stream;
  if (!device.is_cpu()) stream = current_torch_stream(device);
  return [device, stream, buffers](std::size_t bytes) {
    if (stream) c10::impl::VirtualGuardImpl(device.type()).setDevice(device);
    const c10::OptionalStreamGuard guard(stream);
    buffers->output = fresh_storage(bytes, device.type());
    return buffers->output.mutable_data();
  };
}

// Points `to`, which is the call or one of its group, at memory that `held` keeps.
Outcome attach(const Runtime& runtime, const at::Tensor& input, bool in_place, const Call& call,
               auto& to, const std::shared_ptr<Buffers>& held) {
  if (in_place) check_writable(input, call);
  const at::ScalarType wire = call.wire_type(input.scalar_type());
  const bool converted = wire != input.scalar_type();
  const bool copied = converted || !is_plain(input);
  const at::Tensor source = copied ? plain_copy(input, wire) : input;
  held->input.hold(source.storage());

  Outcome outcome;
  if (traits_of(call.signature.collective).uneven) {
    outcome = {at::empty({0}, input.options()), held, input.sizes().vec()};
    to.allocate = allocator_for(input.device(), held);
  } else {
    const at::DimVector sizes = result_sizes(runtime, input, call);
    const bool overwrites =
        in_place || (copied && call.signature.collective != Collective::Reducescatter);
    const at::Tensor target = overwrites ? source : fresh_tensor(sizes, source.options());
    held->output = target.storage();
    to.output = target.mutable_data_ptr();
    if (in_place) {
      outcome.result = input;
    } else {
      outcome.result = converted ? fresh_tensor(sizes, input.options()) : target;
    }
    if (!outcome.result.is_same(target)) outcome.staged = target;
  }
  if (!held->input.keeps_memory() || (in_place && !copied)) outcome.watched = held;
  to.input = source.const_data_ptr();
  return outcome;
}

Epilogue& epilogue_of(Handle::State& state) {
  if (state.epilogue) return *state.epilogue;
  state.epilogue = std::make_unique<Epilogue>();
  if (state.result.defined()) state.epilogue->outcomes.push_back({state.result});
  return *state.epilogue;
}

void attach_one(const Runtime& runtime, const at::Tensor& input, bool in_place, Call& call,
                const std::shared_ptr<Handle::State>& state) {
  // A fast path for the usual op of a long list: the state itself owns the memory, since allocating
  // Buffers would take a tenth of the op's time. It is only for CPUs. On a GPU the runtime holds
  // the owner until the device is done, which would keep a dropped handle's name in use.
  if (in_place && input.is_cpu() && is_plain(input) && call.compression == Compression::None) {
    state->result = input;
    state->pin.hold(input.storage());
    call.input = call.output = input.mutable_data_ptr();
    call.owner = state;
    return;
  }
  auto held = std::make_shared<Buffers>();
  Outcome outcome = attach(runtime, input, in_place, call, call, held);
  call.owner = std::move(held);
  if (outcome.is_final()) {
    state->result = std::move(outcome.result);
  } else {
    epilogue_of(*state).outcomes.push_back(std::move(outcome));
  }
}

void attach_group(const Runtime& runtime, at::TensorList inputs, bool in_place, Call& call,
                  Handle::State& state) {
  const auto held = std::make_shared<std::vector<Buffers>>(inputs.size());
  std::vector<Outcome>& outcomes = epilogue_of(state).outcomes;
  call.group.resize(call.signature.group.size());
  std::unordered_set<const void*> written;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const std::shared_ptr<Buffers> own(held, &(*held)[i]);
    if (i == 0) {
      outcomes.push_back(attach(runtime, inputs[i], in_place, call, call, own));
    } else {
      outcomes.push_back(attach(runtime, inputs[i], in_place, call, call.group[i - 1], own));
    }
    if (in_place && inputs[i].numel() > 0 && !written.insert(inputs[i].const_data_ptr()).second) {
      refuse(call, "tensor " + std::to_string(i) + " shares its memory with another of the group");
    }
  }
  call.owner = held;
}

Handle start(Runtime& runtime, Call& call, at::TensorList inputs, bool in_place, bool blocking) {
  describe(inputs, call);
  auto state = std::allocate_shared<Handle::State>(PoolAllocator<Handle::State>(),
                                                   inputs.empty() ? at::kCPU : inputs[0].device());
  call.stream = current_stream(state->device);
  if (inputs.size() == 1) {
    attach_one(runtime, inputs[0], in_place, call, state);
  } else {
    attach_group(runtime, inputs, in_place, call, *state);
  }
  for (const at::Tensor& input : inputs) {
    if (in_place && !input.is_inference()) input.unsafeGetTensorImpl()->bump_version();
  }
  state->work.emplace(blocking ? runtime.run(call) : runtime.submit(call));
  call.owner.reset();
  return Handle(std::move(state));
}

}  // namespace

bool is_plain(const at::Tensor& tensor) {
  return tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg() &&
         !tensor._is_zerotensor();
}

at::Tensor plain_copy(const at::Tensor& tensor, std::optional<at::ScalarType> type) {
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  return fresh_tensor(tensor.sizes(), tensor.options().dtype(type.value_or(tensor.scalar_type())))
      .copy_(tensor);
}

at::DimVector result_sizes(const Runtime& runtime, const at::Tensor& input, const Call& call) {
  at::DimVector sizes(input.sizes());
  if (call.signature.collective != Collective::Reducescatter) return sizes;
  if (call.signature.process_set == 0 && !sizes.empty()) {
    sizes[0] = scattered_rows(sizes[0], runtime.place().rank, runtime.place().size);
    return sizes;
  }
  runtime.check(call);
  const ProcessSet set = runtime.process_set(call.signature.process_set);
  sizes[0] = scattered_rows(sizes[0], set.rank(), set.size());
  return sizes;
}

void refuse_moved(const Work& work) {
  throw Error(ErrorCode::InvalidUsage,
              concat("the tensor of ", quote(work.name()),
                     " got other memory while the op was in flight, as by resize_() or "
                     "share_memory_(), so it has no result. Call synchronize() first."));
}

at::Tensor run_op(Runtime& runtime, Call&& call, const at::Tensor& input, bool in_place) {
  if (call.compression != Compression::None || !suits_plain_run(input))
    return synchronize(run_blocking(runtime, std::move(call), input, in_place));
  if (!in_place) return run_plain(runtime, call, input, Target::NewTensor).output;
  run_plain(runtime, call, input, Target::InPlace);
  return input;
}

Handle run_blocking(Runtime& runtime, Call call, at::TensorList inputs, bool in_place) {
  return start(runtime, call, inputs, in_place, /*blocking=*/true);
}

Handle launch_async(Runtime& runtime, Call call, at::TensorList inputs, bool in_place) {
  Handle handle = start(runtime, call, inputs, in_place, /*blocking=*/false);
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (!needs_gradient(inputs[i])) continue;
    Epilogue& epilogue = epilogue_of(*handle.state());
    epilogue.outcomes[i].differentiated = inputs[i];
    if (epilogue.label.empty()) epilogue.label = call.label();
  }
  return handle;
}

Handle launch_paired(Runtime& runtime, Call call, const at::Tensor& tensor) {
  describe(tensor, call);
  set_device(at::kCPU, call);
  const bool sends = call.signature.collective == Collective::Send;
  if (!sends) check_writable(tensor, call);
  const bool is_staged = !tensor.is_cpu() || !is_plain(tensor);
  const at::Tensor buffer =
      is_staged ? fresh_tensor(tensor.sizes(), at::dtype(tensor.scalar_type()).device(at::kCPU))
                : tensor;
  const auto held = std::make_shared<Buffers>();
  held->input.hold(buffer.storage());
  Outcome outcome{.result = tensor};
  if (!is_staged && (!sends || !held->input.keeps_memory())) outcome.watched = held;
  if (sends) {
    const at::AutoDispatchBelowADInplaceOrView no_autograd;
    if (is_staged) buffer.copy_(tensor);
    call.input = buffer.const_data_ptr();
  } else {
    if (is_staged) outcome.staged = buffer;
    if (!tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
    call.output = buffer.mutable_data_ptr();
  }
  call.owner = held;
  call.speculative = true;
  auto state = std::make_shared<Handle::State>(tensor.device());
  epilogue_of(*state).outcomes.push_back(std::move(outcome));
  state->work.emplace(runtime.submit(call));
  return Handle(std::move(state));
}

std::vector<at::Tensor> results_of(const Handle& handle) {
  at::Tensor first = synchronize(handle);
  if (!handle.state()->epilogue) return {std::move(first)};
  std::vector<at::Tensor> results;
  for (const Outcome& outcome : handle.state()->epilogue->outcomes)
    results.push_back(outcome.result);
  return results;
}

Work& work_of(const Handle& handle) {
  return *handle.state()->work;
}

}  // namespace detail
}  // namespace halay
