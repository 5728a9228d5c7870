#pragma once

#include "python/binding/binding.h"

namespace halay::python {

void bind_script_inspector(py::module_& module);

}  // namespace halay::python
