#pragma once

#include "python/binding/binding.h"
#include "torch_ops/optimizer/shard/optimizer_state.h"

namespace halay::python {

/// The state behind a halay.torch._local.LocalOptimizer that has a `sharding`. The reference must
/// outlive the result, whose members take the GIL.
std::unique_ptr<detail::OptimizerState> state_of_python(const py::weakref& local);

void bind_state_share(py::module_& module);

}  // namespace halay::python
