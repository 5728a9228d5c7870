// The short way for the usual blocking call. Each function here either runs its op, or gives None
// before anything has happened, and leaves the call to the general code in mpi_ops.py. That code
// thus raises every error about an argument's type, and serves autograd and the dispatcher's modes.
//
// They use Python's own interface, since pybind11 would add a fifth to a small op's time.

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/record_function.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <halay/traits.h>
#include <torch/csrc/autograd/python_variable.h>

#include <array>
#include <climits>

#include "python/binding/handles.h"
#include "torch_ops/ops/core/autograd_node.h"
#include "torch_ops/ops/core/plain_run.h"

namespace halay::python {
namespace {

// No mode, transform, tracer or profiler of this thread would see a custom op.
bool is_dispatcher_unobserved() {
  return c10::default_included_set.isSupersetOf(
             c10::impl::tls_local_dispatch_key_set().included_) &&
         !at::impl::torch_function_mode_enabled() &&
         !at::getStepCallbacksUnlessEmpty(at::RecordScope::FUNCTION);
}

bool read_int(PyObject* object, int& value) {
  if (!PyLong_CheckExact(object)) return false;
  int overflow = 0;
  const long number = PyLong_AsLongAndOverflow(object, &overflow);
  value = static_cast<int>(number);
  return overflow == 0 && number >= INT_MIN && number <= INT_MAX;
}

bool read_float(PyObject* object, double& value) {
  if (!PyFloat_CheckExact(object)) return false;
  value = PyFloat_AS_DOUBLE(object);
  return true;
}

// Gives the name that _named() in mpi_ops.py would.
bool read_name(PyObject* object, detail::Call& call) {
  if (object == Py_None) return true;
  if (!PyUnicode_CheckExact(object)) return false;
  Py_ssize_t length = 0;
  const char* text = PyUnicode_AsUTF8AndSize(object, &length);
  if (text == nullptr) {
    PyErr_Clear();
    return false;
  }
  if (length > 0 && call.signature.collective != Collective::Allreduce) {
    const std::string_view prefix = traits_of(call.signature.collective).name;
    call.name.reserve(prefix.size() + 1 + length);
    call.name.append(prefix).push_back('.');
  }
  call.name.append(text, length);
  return true;
}

bool read_op(PyObject* object, Signature& signature) {
  const bool is_allreduce = signature.collective == Collective::Allreduce;
  if (object == Py_None) return is_allreduce;
  int number = 0;
  if (!read_int(object, number) || number < 0 || number > static_cast<int>(Product)) return false;
  signature.op = static_cast<ReduceOp>(number);
  return is_allreduce || signature.op != Adasum;
}

// The arguments are the tensor, the name and the set's id. A root follows, or else an op and its
// two factors.
bool read_options(std::span<PyObject* const> arguments, detail::Call& call) {
  Signature& signature = call.signature;
  const Traits& traits = traits_of(signature.collective);
  if (arguments.size() != 3U + (traits.rooted ? 1 : 0) + (traits.reduces ? 3 : 0)) return false;
  if (!read_name(arguments[1], call) || !read_int(arguments[2], signature.process_set))
    return false;
  if (traits.rooted) return read_int(arguments[3], signature.root);
  if (!traits.reduces) return true;
  return read_op(arguments[3], signature) && read_float(arguments[4], signature.prescale) &&
         read_float(arguments[5], signature.postscale);
}

PyObject* run_or_decline(detail::Call& call, std::span<PyObject* const> arguments, bool in_place) {
  if (!read_options(arguments, call) || !THPVariable_CheckExact(arguments[0])) Py_RETURN_NONE;
  const at::Tensor& input = THPVariable_Unpack(arguments[0]);
  if (!detail::suits_plain_run(input) || !is_dispatcher_unobserved()) Py_RETURN_NONE;
  if (!in_place && detail::needs_gradient(input)) Py_RETURN_NONE;
  if (traits_of(call.signature.collective).by_rows && input.dim() == 0) Py_RETURN_NONE;

  free_finished_orphans();
  at::Tensor output;
  {
    const py::gil_scoped_release release;
    const auto target = in_place ? detail::Target::InPlaceUntracked : detail::Target::NewTensor;
    output = detail::run_plain(runtime(), call, input, target).output;
  }
  return in_place ? Py_NewRef(arguments[0]) : THPVariable_Wrap(std::move(output));
}

template <Collective kCollective, bool kInPlace>
PyObject* try_blocking(PyObject* /*module*/, PyObject* const* arguments, Py_ssize_t count) {
  detail::Call call(kCollective, "");
  try {
    return run_or_decline(call, {arguments, static_cast<std::size_t>(count)}, kInPlace);
  } catch (const std::exception&) {
    if (call.owner.use_count() > 1) keep_until_unused(call.owner);
    call.owner.reset();
    raise_in_python(std::current_exception());
    return nullptr;
  }
}

template <Collective kCollective, bool kInPlace = false>
PyMethodDef method_of(const char* name) {
  // By way of this type, since Python stores all kinds of function as one.
  const auto function = reinterpret_cast<void (*)()>(try_blocking<kCollective, kInPlace>);
  return {name, reinterpret_cast<PyCFunction>(function), METH_FASTCALL, nullptr};
}

}  // namespace

void bind_blocking(py::module_& module) {
  using enum Collective;
  static std::array methods{
      method_of<Allreduce>("try_allreduce"),         method_of<Allreduce, true>("try_allreduce_"),
      method_of<Broadcast>("try_broadcast"),         method_of<Broadcast, true>("try_broadcast_"),
      method_of<Allgather>("try_allgather"),         method_of<Alltoall>("try_alltoall"),
      method_of<Reducescatter>("try_reducescatter"), PyMethodDef{}};
  if (PyModule_AddFunctions(module.ptr(), methods.data()) != 0) throw py::error_already_set();
}

}  // namespace halay::python
