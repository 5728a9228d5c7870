// The custom ops: their schemas, their kernels for real and Meta tensors, and calls of them.

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include <mutex>
#include <unordered_map>

#include "torch_ops/dispatch.h"

namespace halay {
namespace {

using detail::Call;
using dispatch::allreduce_call;
using Name = std::string_view;

// The handles of the async custom ops, which can only return plain values.
class HandleTable {
 public:
  std::int64_t add(Handle handle) {
    const std::scoped_lock lock(mutex_);
    handles_.emplace(++last_, std::move(handle));
    return last_;
  }

  Handle find(std::int64_t number, bool remove) {
    const std::scoped_lock lock(mutex_);
    const auto found = handles_.find(number);
    if (found == handles_.end()) {
      throw Error(ErrorCode::InvalidArgument,
                  "handle " + std::to_string(number) + " is unknown, or has been synchronized");
    }
    return remove ? std::move(handles_.extract(found).mapped()) : found->second;
  }

 private:
  std::mutex mutex_;
  std::unordered_map<std::int64_t, Handle> handles_;
  std::int64_t last_ = 0;
};

HandleTable& handles() {
  static auto* const table = new HandleTable;  // Never destroyed, as tensors may not be at exit.
  return *table;
}

enum class Form { New, InPlace, Async, AsyncInPlace };

template <Form F>
auto run(Call call, const at::Tensor& tensor) {
  if constexpr (F == Form::New) {
    return detail::run_blocking(std::move(call), tensor, /*in_place=*/false);
  } else if constexpr (F == Form::InPlace) {
    detail::run_blocking(std::move(call), tensor, /*in_place=*/true);
  } else {
    return handles().add(detail::launch_async(std::move(call), tensor, F == Form::AsyncInPlace));
  }
}

template <Form F>
auto allreduce_kernel(const at::Tensor& tensor, Name name, std::int64_t op, double prescale,
                      double postscale) {
  return run<F>(allreduce_call(name, op, prescale, postscale), tensor);
}

template <Form F>
auto broadcast_kernel(const at::Tensor& tensor, std::int64_t root, Name name) {
  return run<F>(Call::broadcast(root, name), tensor);
}

template <Form F>
auto allgather_kernel(const at::Tensor& tensor, Name name) {
  return run<F>(Call::allgather(name), tensor);
}

at::Tensor meta_result(const at::Tensor& tensor) {
  return at::empty_symint(tensor.sym_sizes(), tensor.options());
}

template <typename Function>
auto find_op(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Function>();
}

// A conjugated or negated view is resolved with the other layouts, in launch.cpp.
void skip_dispatch_key(torch::Library& m) {
  for (const char* op :
       {"allreduce", "allreduce_", "allreduce_async", "allreduce_async_", "broadcast", "broadcast_",
        "broadcast_async", "broadcast_async_", "allgather", "allgather_async"}) {
    m.impl(op, torch::CppFunction::makeFallthrough());
  }
}

}  // namespace

TORCH_LIBRARY(halay, m) {
  const auto schema = [](const char* op, bool in_place, const char* arguments, const char* result) {
    return std::string(op) + (in_place ? "(Tensor(a!) tensor, " : "(Tensor tensor, ") + arguments +
           ") -> " + result;
  };
  const char* reduce = "str name=\"\", int op=0, float prescale=1.0, float postscale=1.0";
  const char* rooted = "int root, str name=\"\"";
  const char* named = "str name=\"\"";
  m.def(schema("allreduce", false, reduce, "Tensor").c_str());
  m.def(schema("allreduce_", true, reduce, "()").c_str());
  m.def(schema("broadcast", false, rooted, "Tensor").c_str());
  m.def(schema("broadcast_", true, rooted, "()").c_str());
  m.def(schema("allgather", false, named, "Tensor").c_str());

  m.def(schema("allreduce_async", false, reduce, "int").c_str(), allreduce_kernel<Form::Async>);
  m.def(schema("allreduce_async_", true, reduce, "int").c_str(),
        allreduce_kernel<Form::AsyncInPlace>);
  m.def(schema("broadcast_async", false, rooted, "int").c_str(), broadcast_kernel<Form::Async>);
  m.def(schema("broadcast_async_", true, rooted, "int").c_str(),
        broadcast_kernel<Form::AsyncInPlace>);
  m.def(schema("allgather_async", false, named, "int").c_str(), allgather_kernel<Form::Async>);
  m.def("poll(int handle) -> bool",
        [](std::int64_t handle) { return poll(handles().find(handle, false)); });
  m.def("synchronize(int handle) -> Tensor",
        [](std::int64_t handle) { return synchronize(handles().find(handle, true)); });
  m.def("barrier(str name=\"\") -> ()", [](Name name) { barrier({.name = std::string(name)}); });
}

TORCH_LIBRARY_IMPL(halay, CompositeExplicitAutograd, m) {
  m.impl("allreduce", allreduce_kernel<Form::New>);
  m.impl("allreduce_", allreduce_kernel<Form::InPlace>);
  m.impl("broadcast", broadcast_kernel<Form::New>);
  m.impl("broadcast_", broadcast_kernel<Form::InPlace>);
  m.impl("allgather", allgather_kernel<Form::New>);
}

// Allgather has none, since its shape depends on the other ranks.
TORCH_LIBRARY_IMPL(halay, Meta, m) {
  m.impl("allreduce", [](const at::Tensor& tensor, Name, std::int64_t, double, double) {
    return meta_result(tensor);
  });
  m.impl("allreduce_", [](const at::Tensor&, Name, std::int64_t, double, double) {});
  m.impl("broadcast",
         [](const at::Tensor& tensor, std::int64_t, Name) { return meta_result(tensor); });
  m.impl("broadcast_", [](const at::Tensor&, std::int64_t, Name) {});
}

TORCH_LIBRARY_IMPL(halay, Conjugate, m) {
  skip_dispatch_key(m);
}

TORCH_LIBRARY_IMPL(halay, Negative, m) {
  skip_dispatch_key(m);
}

namespace dispatch {

Call allreduce_call(Name name, std::int64_t op, double prescale, double postscale) {
  if (op < 0 || op > static_cast<std::int64_t>(Product)) {
    throw Error(ErrorCode::InvalidArgument,
                "allreduce: " + std::to_string(op) + " is no reduction op");
  }
  return Call::allreduce({std::string(name), static_cast<ReduceOp>(op), prescale, postscale});
}

at::Tensor allreduce(const at::Tensor& tensor, Name name, std::int64_t op, double prescale,
                     double postscale) {
  static const auto handle = find_op<decltype(allreduce)>("halay::allreduce");
  return handle.call(tensor, name, op, prescale, postscale);
}

void allreduce_(const at::Tensor& tensor, Name name, std::int64_t op, double prescale,
                double postscale) {
  static const auto handle = find_op<decltype(allreduce_)>("halay::allreduce_");
  handle.call(tensor, name, op, prescale, postscale);
}

at::Tensor broadcast(const at::Tensor& tensor, std::int64_t root, Name name) {
  static const auto handle = find_op<decltype(broadcast)>("halay::broadcast");
  return handle.call(tensor, root, name);
}

void broadcast_(const at::Tensor& tensor, std::int64_t root, Name name) {
  static const auto handle = find_op<decltype(broadcast_)>("halay::broadcast_");
  handle.call(tensor, root, name);
}

at::Tensor allgather(const at::Tensor& tensor, Name name) {
  static const auto handle = find_op<decltype(allgather)>("halay::allgather");
  return handle.call(tensor, name);
}

}  // namespace dispatch
}  // namespace halay
