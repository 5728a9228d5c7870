#pragma once

// halay.torch._C: what Python needs besides the custom ops. All that waits releases the GIL.

#include <torch/csrc/utils/pybind.h>

namespace halay::python {

using WithoutGil = py::call_guard<py::gil_scoped_release>;

/// Makes it Python's current exception, as pybind11 does for the functions that it has bound.
void raise_in_python(const std::exception_ptr& thrown);

void bind_blocking(py::module_& module);
void bind_call_sites(py::module_& module);
void bind_errors(py::module_& module);
void bind_handles(py::module_& module);
void bind_job(py::module_& module);
void bind_loader_signals(py::module_& module);
void bind_ops(py::module_& module);
void bind_optimizer(py::module_& module);
void bind_process_group(py::module_& module);
void bind_rounds(py::module_& module);
void bind_shuffle(py::module_& module);
void bind_snapshot(py::module_& module);

}  // namespace halay::python
