// Halay's errors and Python's signals, as Python's exceptions, and the interpreter's end.

#include <halay/hooks.h>
#include <torch/csrc/Exceptions.h>
#include <unistd.h>

#include <thread>

#include "python/binding/binding.h"
#include "torch_ops/ops/core/error_translator.h"

namespace halay::python {
namespace {

// Never released, like the module.
PyObject *internal_error = nullptr, *usage_error = nullptr, *recent_errors = nullptr;
unsigned long main_thread = 0;

PyObject* exception_type(ErrorCode code) {
  switch (code) {
    case ErrorCode::InvalidArgument:
    case ErrorCode::InvalidSetting: return PyExc_ValueError;
    case ErrorCode::InvalidUsage: return usage_error;
    default: return internal_error;
  }
}

// hvd.elastic.run needs the code, also where torch has kept only the text for an error of its own.
void set_python_error(const Error& error) {
  PyErr_Clear();
  // Unlike PyErr_SetString, this takes text that is not valid UTF-8.
  const auto text = py::reinterpret_steal<py::object>(PyUnicode_FromFormat("%s", error.what()));
  if (!text) return;
  const py::handle type = exception_type(error.code());
  const py::object exception = type(text);
  const int code = static_cast<int>(error.code());
  exception.attr("_halay_code") = code;
  py::handle(recent_errors).attr("append")(py::make_tuple(text, code));
  PyErr_SetObject(type.ptr(), exception.ptr());
}

// Throws any other exception on.
void translate_own(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(std::move(thrown));
  } catch (const Error& error) {
    set_python_error(error);
  } catch (python_error& error) {
    error.restore();
  } catch (const c10::Error&) {
    torch::translate_exception_to_python(std::current_exception());
  }
}

// Throws Python's current exception in the one form that the dispatcher and autograd pass on
// unchanged. Needs the GIL.
[[noreturn]] void throw_python_error() {
  python_error error;
  error.persist();
  throw std::move(error);  // NOLINT(misc-throw-by-value-catch-by-reference)
}

void run_signal_handlers() {
  if (PyThread_get_thread_ident() != main_thread) return;
  const py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw_python_error();
}

// A daemon thread that takes the GIL from a dying interpreter is ended in a way that aborts C++.
void park_other_threads() {
  set_interruption_check(nullptr);
  set_after_wait([] {
    while (PyThread_get_thread_ident() != main_thread) pause();
  });
  if (py::module_::import("threading").attr("active_count")().cast<int>() == 1) return;
  const py::gil_scoped_release for_those_on_their_way_out;
  std::this_thread::sleep_for(std::chrono::milliseconds(50));
}

}  // namespace

void raise_in_python(const std::exception_ptr& thrown) {
  try {
    translate_own(thrown);
  } catch (const std::exception&) {
    torch::translate_exception_to_python(thrown);
  }
}

void bind_errors(py::module_& module) {
  py::object defined = py::module_::import("halay.common.exceptions").attr("HorovodInternalError");
  internal_error = defined.release().ptr();
  // It has both bases, since Horovod raises a ValueError in some of these cases and a
  // HorovodInternalError in the rest.
  usage_error = PyErr_NewExceptionWithDoc(
      "halay.torch.UsageError", "A call came at the wrong time. Nothing has changed.",
      py::make_tuple(py::handle(internal_error), py::handle(PyExc_ValueError)).ptr(), nullptr);
  module.attr("HorovodInternalError") = py::handle(internal_error);
  module.attr("UsageError") = py::handle(usage_error);
  constexpr int kRecentErrors = 64;
  recent_errors =
      py::module_::import("collections").attr("deque")(py::tuple(), kRecentErrors).release().ptr();
  module.attr("recent_errors") = py::handle(recent_errors);

  py::register_local_exception_translator(translate_own);
  detail::set_error_translator([](const Error& error) {
    const py::gil_scoped_acquire gil;
    set_python_error(error);
    throw_python_error();
  });
  main_thread =
      py::module_::import("threading").attr("main_thread")().attr("ident").cast<unsigned long>();
  set_interruption_check(run_signal_handlers);
  py::module_::import("atexit").attr("register")(py::cpp_function(park_other_threads));
}

}  // namespace halay::python
