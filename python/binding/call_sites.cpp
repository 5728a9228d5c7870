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

// Calls `visit` with each frame of this thread and its file, from the innermost, while it gives
// true.
template <typename Visit>
void walk_stack(Visit visit) {
  if (PyGILState_GetThisThreadState() == nullptr) return;
  const py::gil_scoped_acquire gil;
  auto held = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  while (held) {
    auto* frame = reinterpret_cast<PyFrameObject*>(held.ptr());
    if (!visit(frame, file_of(frame))) return;
    held = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetBack(frame)));
  }
}

// The innermost line of the user's own files, or else the innermost outside torch.
std::string find_place() {
  std::string place;
  walk_stack([&](PyFrameObject* frame, std::string_view file) {
    if (file.starts_with(folders().torch)) return true;
    const bool is_library = file.starts_with('<') ||
                            std::ranges::any_of(folders().libraries, [&](const std::string& each) {
                              return file.starts_with(each);
                            });
    if (!is_library || place.empty()) {
      place = file.substr(file.rfind('/') + 1);
      place += ':' + std::to_string(PyFrame_GetLineNumber(frame));
    }
    return is_library;
  });
  return place;
}

bool takes_a_bucket(PyFrameObject* frame) {
  const auto code =
      py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
  const auto arguments = code.attr("co_argcount").cast<py::ssize_t>();
  return code.attr("co_varnames")[py::slice(0, arguments, 1)].contains("bucket");
}

// DDP insists that a hook's argument is named "bucket". It calls hooks from backward(), or for a
// rank that has joined from its own module. The callbacks of torch's default hooks only convert.
bool is_in_chaining_hook() {
  bool takes_bucket = false, may_chain = false,
       is_from_ddp = torch::autograd::get_current_graph_task_id() >= 0;
  walk_stack([&](PyFrameObject* frame, std::string_view file) {
    const std::string_view in_torch =
        file.starts_with(folders().torch) ? file.substr(folders().torch.size()) : "";
    if (in_torch.starts_with("autograd/")) return false;
    if (in_torch == "nn/parallel/distributed.py") {
      is_from_ddp = true;
      return false;
    }
    takes_bucket |= takes_a_bucket(frame);
    may_chain |= !in_torch.ends_with("/default_hooks.py");
    return true;
  });
  return is_from_ddp && takes_bucket && may_chain;
}

constexpr dist::CallSiteFinder kFinder{find_place, is_in_chaining_hook};

}  // namespace

void bind_call_sites(py::module_& module) {
  module.def("find_call_sites", [](std::string torch, std::vector<std::string> libraries) {
    folders() = {std::move(torch), std::move(libraries)};
    dist::set_call_site_finder(&kFinder);
  });
}

}  // namespace halay::python
