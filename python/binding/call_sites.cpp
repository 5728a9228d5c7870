// Which line of the user's script has called torch.distributed.

#include <torch/csrc/autograd/graph_task.h>

#include "python/binding/binding.h"
#include "torch_ops/c10d/call_site.h"

namespace halay::python {
namespace {

struct Folders {
  std::string torch;
  std::vector<std::string> libraries;
};

// Never destroyed. It is set once, and read under the GIL.
Folders& folders() {
  static auto* const instance = new Folders;
  return *instance;
}

// Valid for as long as the frame is.
std::string_view file_of(PyFrameObject* frame) {
  PyCodeObject* code = PyFrame_GetCode(frame);
  Py_ssize_t size = 0;
  const char* text = PyUnicode_AsUTF8AndSize(code->co_filename, &size);
  Py_DECREF(code);
  if (text != nullptr) return {text, static_cast<std::size_t>(size)};
  PyErr_Clear();  // The name is not valid UTF-8.
  return "?";
}

// The innermost line of the user's own files, or else the innermost outside torch.
dist::CallSite find_in_stack() {
  if (PyGILState_GetThisThreadState() == nullptr) return {};
  const py::gil_scoped_acquire gil;
  dist::CallSite site;
  auto held = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  for (bool is_innermost = true; held; is_innermost = false) {
    auto* frame = reinterpret_cast<PyFrameObject*>(held.ptr());
    const std::string_view file = file_of(frame);
    const bool is_torch = file.starts_with(folders().torch);
    // DDP's own reducer is called straight from backward().
    if (is_innermost && torch::autograd::get_current_graph_task_id() >= 0) {
      site.is_in_hook = !is_torch || !file.substr(folders().torch.size()).starts_with("autograd/");
    }
    // A rank that has joined runs the hooks outside backward.
    site.is_in_hook |= is_torch && file.find("/ddp_comm_hooks/") != std::string_view::npos;
    const bool is_library = is_torch || file.starts_with('<') ||
                            std::ranges::any_of(folders().libraries, [&](const std::string& each) {
                              return file.starts_with(each);
                            });
    if (!is_library || (!is_torch && site.place.empty())) {
      site.place = file.substr(file.rfind('/') + 1);
      site.place += ':' + std::to_string(PyFrame_GetLineNumber(frame));
    }
    if (!is_library) break;
    held = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetBack(frame)));
  }
  return site;
}

}  // namespace

void bind_call_sites(py::module_& module) {
  module.def("find_call_sites", [](std::string torch, std::vector<std::string> libraries) {
    folders() = {std::move(torch), std::move(libraries)};
    dist::set_call_site_finder(find_in_stack);
  });
}

}  // namespace halay::python
