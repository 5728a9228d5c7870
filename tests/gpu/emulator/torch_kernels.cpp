// LibTorch's ops on the emulated device. Allocations, views, zero_(), products with a number, and
// copies within the device or to pinned memory wait for nothing. Any other op waits for the current
// stream alone, runs on the CPU, and queues its results on that stream, so it sees and leaves what
// a kernel there would.

#include <ATen/EmptyTensor.h>
#include <ATen/SparseTensorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/mul.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "tests/gpu/emulator/machine.h"
#include "tests/gpu/emulator/memory.h"
#include "tests/gpu/emulator/stream.h"
#include "tests/support/gpu.h"
#include "torch_ops/ops/core/launch.h"

namespace halay::emulator {
namespace {

using at::Tensor;

c10::Storage make_storage(std::size_t bytes, c10::DeviceType type) {
  return {c10::Storage::use_byte_size_t(), static_cast<std::int64_t>(bytes),
          c10::GetAllocator(type), /*resizable=*/true};
}

void take_layout(const Tensor& to, const Tensor& from) {
  to.unsafeGetTensorImpl()->set_sizes_and_strides(from.sizes(), from.strides(),
                                                  from.storage_offset());
}

// `like`, in another storage.
Tensor moved_to(const c10::Storage& storage, const Tensor& like) {
  const auto key = storage.device().is_cpu() ? c10::DispatchKey::CPU : c10::DispatchKey::CUDA;
  Tensor tensor =
      at::detail::make_tensor<c10::TensorImpl>(c10::Storage(storage), key, like.dtype());
  take_layout(tensor, like);
  tensor._set_conj(like.is_conj());
  tensor._set_neg(like.is_neg());
  return tensor;
}

at::SparseTensorImpl& sparse_of(const Tensor& tensor) {
  return static_cast<at::SparseTensorImpl&>(*tensor.unsafeGetTensorImpl());
}

// NOLINTBEGIN(misc-no-recursion): the parts of a sparse tensor are dense.

// Gives `to`, or a new tensor, the shape of `from` and its entries as `move` gives them.
Tensor sparse_like(const Tensor& from, const auto& move, Tensor to = {}) {
  const Tensor indices = move(sparse_of(from).indices()), values = move(sparse_of(from).values());
  if (!to.defined()) {
    const c10::DeviceGuard guard(values.device());
    to = at::detail::make_tensor<at::SparseTensorImpl>(
        c10::DispatchKeySet(values.is_cpu() ? c10::DispatchKey::SparseCPU
                                            : c10::DispatchKey::SparseCUDA),
        from.dtype());
  }
  sparse_of(to).raw_resize_(sparse_of(from).sparse_dim(), sparse_of(from).dense_dim(),
                            from.sizes());
  sparse_of(to).set_indices_and_values_unsafe(indices, values);
  sparse_of(to).set_coalesced(sparse_of(from).coalesced());
  return to;
}

// One call's tensors, and their twins on the CPU.
class Mirror {
 public:
  explicit Mirror(bool needs_values) : needs_values_(needs_values) {}

  c10::IValue to_host(const c10::IValue& value, bool written) {
    if (value.isDevice() && value.toDevice().is_cuda()) {
      enter(value.toDevice());
      return c10::Device(c10::kCPU);
    }
    return map(value, [&](const Tensor& tensor) { return to_host(tensor, written); });
  }

  // A number may stay on the CPU.
  bool mixes_devices() const {
    return !storages_.empty() &&
           std::ranges::any_of(on_cpu_, [](const Tensor& t) { return t.dim() > 0; });
  }

  void write_back() {
    for (const auto& [tensor, twin] : written_) {
      if (tensor.is_sparse()) {
        sparse_like(twin, [this](const Tensor& part) { return to_device(part); }, tensor);
        continue;
      }
      const c10::Storage& storage = tensor.storage();
      if (storage.nbytes() != twin.storage().nbytes()) {
        storage.set_data_ptr(storage.allocator()->allocate(twin.storage().nbytes()));
        storage.set_nbytes(twin.storage().nbytes());
      }
      send(storage, twin.storage());
      take_layout(tensor, twin);
    }
  }

  c10::IValue to_device(const c10::IValue& value) {
    return map(value, [&](const Tensor& result) { return to_device(result); });
  }

 private:
  Tensor to_device(const Tensor& result) {
    for (const auto& [tensor, twin] : written_) {
      if (twin.is_same(result)) return tensor;
    }
    if (std::ranges::any_of(on_cpu_, [&](const Tensor& t) { return t.is_same(result); }))
      return result;
    if (result.is_sparse())
      return sparse_like(result, [this](const Tensor& part) { return to_device(part); });
    for (const auto& [storage, twin] : storages_) {
      if (twin.is_alias_of(result.storage())) return moved_to(storage, result);
    }
    const c10::Storage storage = make_storage(result.storage().nbytes(), c10::kCUDA);
    send(storage, result.storage());
    return moved_to(storage, result);
  }

  template <typename Change>
  static c10::IValue map(const c10::IValue& value, Change change) {
    if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
    if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
    c10::impl::GenericList list(value.toList().elementType());
    for (const c10::IValue& each : value.toListRef()) {
      list.push_back(each.isTensor() && each.toTensor().defined() ? change(each.toTensor()) : each);
    }
    return list;
  }

  void enter(c10::Device device) {
    guard_.reset_device(device);
    stream_ = detail::current_stream(guard_.current_device().value());
  }

  Tensor to_host(const Tensor& tensor, bool written) {
    if (!tensor.is_cuda()) return on_cpu_.emplace_back(tensor);
    enter(tensor.device());
    if (tensor.is_sparse()) {
      Tensor twin = sparse_like(tensor, [&](const Tensor& part) { return to_host(part, written); });
      if (written) written_.emplace_back(tensor, twin);
      return twin;
    }
    const c10::Storage& storage = tensor.storage();
    auto known =
        std::ranges::find_if(storages_, [&](auto& s) { return s.first.is_alias_of(storage); });
    if (known == storages_.end()) {
      known = storages_.emplace(known, storage, make_storage(storage.nbytes(), c10::kCPU));
      if (needs_values_) {
        test::download(known->second.mutable_data(), static_cast<const std::byte*>(storage.data()),
                       storage.nbytes(), stream_);
      }
    }
    Tensor twin = moved_to(known->second, tensor);
    if (written) written_.emplace_back(tensor, twin);
    return twin;
  }

  void send(const c10::Storage& to, const c10::Storage& from) {
    test::upload(static_cast<std::byte*>(to.mutable_data()), from.data(), from.nbytes(), stream_);
  }

  bool needs_values_;
  c10::OptionalDeviceGuard guard_;
  void* stream_ = nullptr;
  std::vector<std::pair<c10::Storage, c10::Storage>> storages_;
  std::vector<std::pair<Tensor, Tensor>> written_;
  std::vector<Tensor> on_cpu_;
};

// NOLINTEND(misc-no-recursion)

struct IgnoreWarnings final : c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
};

template <c10::DispatchKey Key = c10::DispatchKey::CPU>
void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const auto is_written = [](const c10::Argument& a) {
    // Batch norm's schemas do not tell.
    return (a.alias_info() && a.alias_info()->isWrite()) || a.name().starts_with("running_");
  };
  const bool is_view = !schema.returns().empty() && schema.returns()[0].alias_info() &&
                       !is_written(schema.returns()[0]);
  Mirror mirror(!is_view);
  auto argument = stack->end() - std::ssize(schema.arguments());
  for (const c10::Argument& declared : schema.arguments()) {
    *argument = mirror.to_host(*argument, is_written(declared));
    ++argument;
  }
  const bool may_mix = schema.name() == "aten::copy_" || schema.name() == "aten::index" ||
                       schema.name() == "aten::_index_put_impl_";
  TORCH_CHECK(may_mix || !mirror.mixes_devices(), schema.name(),
              ": Expected all tensors to be on the same device, but found cuda and cpu");
  // mse_loss resizes its own result, and a warning of that in each call would bury a failure.
  IgnoreWarnings ignore;
  std::optional<c10::WarningUtils::WarningHandlerGuard> quiet;
  if (schema.name() == "aten::mse_loss") quiet.emplace(&ignore);
  op.redispatchBoxed(c10::DispatchKeySet(Key), stack);
  mirror.write_back();
  for (auto result = stack->end() - std::ssize(schema.returns()); result != stack->end();
       ++result) {
    *result = mirror.to_device(*result);
  }
}

// Like a kernel, it keeps only addresses, and no memory alive.
std::function<Tensor()> when_it_runs(const Tensor& tensor, bool written) {
  if (!tensor.is_cuda()) return [tensor] { return tensor; };
  const void* address = written ? tensor.storage().mutable_data() : tensor.storage().data();
  return [address, bytes = tensor.storage().nbytes(),
          layout = moved_to(make_storage(0, c10::kCPU), tensor)] {
    const std::shared_ptr<std::byte> memory = reach(address, bytes, "a kernel of LibTorch");
    return moved_to(
        at::from_blob(
            memory.get(), {static_cast<std::int64_t>(bytes)}, [memory](void*) {}, at::kByte)
            .storage(),
        layout);
  };
}

void queue_kernel(const Tensor& to, const Tensor& from,
                  const std::function<void(Tensor, Tensor)>& kernel) {
  if (to.numel() == 0) return;
  attempt("a copy of LibTorch");
  const auto target = when_it_runs(to, true), source = when_it_runs(from, false);
  const at::Device device = to.is_cuda() ? to.device() : from.device();
  Stream::of(static_cast<cudaStream_t>(detail::current_stream(device)))
      .queue("a kernel of LibTorch", [=] { kernel(target(), source()); });
}

void copy(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const Tensor to = stack->end()[-3].toTensor(), from = stack->end()[-2].toTensor();
  const bool goes_on =
      to.is_cuda() || (stack->back().toBool() && is_pinned(to.const_data_ptr(), to.nbytes()));
  if (!from.is_cuda() || !goes_on) {
    run_on_host(op, stack);
    return;
  }
  stack->resize(stack->size() - 2);
  queue_kernel(to, from, [](const Tensor& target, const Tensor& source) { target.copy_(source); });
}

void multiply(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const Tensor from = stack->end()[-3].toTensor(), factor = stack->end()[-2].toTensor();
  const Tensor to = stack->back().toTensor();
  if (!factor.is_cpu() || factor.dim() != 0 || !from.is_cuda() || to.sizes() != from.sizes()) {
    run_on_host(op, stack);
    return;
  }
  stack->erase(stack->end() - 3, stack->end() - 1);
  queue_kernel(to, from, [factor](Tensor target, const Tensor& source) {
    at::mul_out(target, source, factor);
  });
}

Tensor& zero(Tensor& tensor) {
  queue_kernel(tensor, tensor, [](const Tensor& target, const Tensor&) { target.zero_(); });
  return tensor;
}

Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides,
                     std::optional<at::ScalarType> dtype, std::optional<at::Layout> /*layout*/,
                     std::optional<at::Device> device, std::optional<bool> /*pinned*/) {
  const c10::DeviceGuard guard(*device);
  return at::detail::empty_strided_generic(sizes, strides, c10::GetAllocator(c10::kCUDA),
                                           c10::DispatchKeySet(c10::DispatchKey::CUDA),
                                           c10::dtype_or_default(dtype));
}

Tensor empty(at::IntArrayRef sizes, std::optional<at::ScalarType> dtype,
             std::optional<at::Layout> /*layout*/, std::optional<at::Device> device,
             std::optional<bool> /*pinned*/, std::optional<at::MemoryFormat> format) {
  const c10::DeviceGuard guard(*device);
  return at::detail::empty_generic(sizes, c10::GetAllocator(c10::kCUDA),
                                   c10::DispatchKeySet(c10::DispatchKey::CUDA),
                                   c10::dtype_or_default(dtype), format);
}

Tensor& set_storage(Tensor& tensor, c10::Storage storage, std::int64_t offset,
                    at::IntArrayRef sizes, at::IntArrayRef strides) {
  tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return tensor;
}

}  // namespace

TORCH_LIBRARY_IMPL(_, CUDA, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<run_on_host<>>());
}

TORCH_LIBRARY_IMPL(_, SparseCUDA, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<run_on_host<c10::DispatchKey::SparseCPU>>());
}

// These have a kernel for all devices, which is not meant for sparse tensors.
TORCH_LIBRARY_IMPL(aten, SparseCUDA, m) {
  for (const char* name : {"sparse_dim", "dense_dim", "is_coalesced", "clone", "copy_",
                           "empty_like", "add.Tensor", "add_.Tensor", "div_.Tensor"}) {
    m.impl(name,
           torch::CppFunction::makeFromBoxedFunction<run_on_host<c10::DispatchKey::SparseCPU>>());
  }
}

TORCH_LIBRARY_IMPL(aten, CUDA, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("set_.source_Storage_storage_offset", set_storage);
  m.impl("copy_", torch::CppFunction::makeFromBoxedFunction<copy>());
  m.impl("mul.out", torch::CppFunction::makeFromBoxedFunction<multiply>());
  m.impl("zero_", zero);
}

}  // namespace halay::emulator
