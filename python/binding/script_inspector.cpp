// What the timeline learns from a Python script.

#include "python/binding/script_inspector.h"

#include "torch_ops/c10d/call_site.h"
#include "torch_ops/tracing/script_inspector.h"

namespace halay::python {
namespace {

PyObject* loader_describer = nullptr;  // Never released. It is set once, and read under the GIL.

std::string find_place_in_script() {
  return dist::find_call_site();
}

void describe_current_loader(timeline::Args& args) {
  if (PyGILState_GetThisThreadState() == nullptr) return;
  const py::gil_scoped_acquire gil;
  if (const std::string place = find_place_in_script(); !place.empty()) args.add("place", place);
  try {
    const py::dict facts = py::handle(loader_describer)();
    for (const auto& [key, value] : facts) {
      if (py::isinstance<py::str>(value)) {
        args.add(key.cast<std::string>(), value.cast<std::string>());
      } else {
        args.add(key.cast<std::string>(), value.cast<std::int64_t>());
      }
    }
  } catch (const py::error_already_set& error) {
    // LibTorch drops what its callbacks throw, and Ctrl-C must not get lost.
    if (error.matches(PyExc_KeyboardInterrupt)) PyErr_SetInterrupt();
  }
}

constexpr detail::ScriptInspector kPythonInspector{find_place_in_script, describe_current_loader};

}  // namespace

void bind_script_inspector(py::module_& module) {
  module.def("describe_loaders_with", [](py::function describer) {
    loader_describer = describer.release().ptr();
    detail::script_inspector() = &kPythonInspector;
  });
}

}  // namespace halay::python
