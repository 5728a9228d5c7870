#include "python/binding/binding.h"

#include <halay/runtime.h>

#include "python/binding/script_inspector.h"
#include "support/language.h"
#include "torch_ops/ops/custom/dispatch.h"

namespace halay::python {

void bind_job(py::module_& module) {
  module.def(
      "init",
      [](std::vector<int> ranks, std::optional<int> communicator) {
        init_among({std::move(ranks), communicator});
      },
      WithoutGil());
  module.def("place", [] {
    const Place& place = runtime().place();
    return std::array{place.rank,       place.size,       place.local_rank,
                      place.local_size, place.cross_rank, place.cross_size};
  });
  module.def("shutdown", &halay::shutdown, WithoutGil());
  module.def("is_initialized", &is_initialized);
  module.def("is_homogeneous", &is_homogeneous);
  module.def("transport", [] { return runtime().transport(); });
  module.def("cuda_built", &cuda_built);
  module.def("nccl_version", &nccl_version);
  module.def("start_timeline", [](const std::string& path) { start_timeline(path); }, WithoutGil());
  module.def("stop_timeline", &stop_timeline, WithoutGil());
  module.def("mark_step", &mark_step);
  py::class_<Span>(module, "Span", py::module_local())
      .def(py::init<std::string_view>())
      .def("end", &Span::end);
  module.def("device", &halay::device, WithoutGil());
  module.def(
      "add_process_set",
      [](std::vector<int> ranks) { return add_process_set(std::move(ranks)).id(); }, WithoutGil());
  module.def(
      "remove_process_set", [](int id) { return remove_process_set(dispatch::to_process_set(id)); },
      WithoutGil());
  module.def("has_process_set", [](int id) {
    try {
      return runtime().process_set(id).id() == id;
    } catch (const Error&) {
      return false;
    }
  });
  module.def("barrier", [](int id) { barrier({"", dispatch::to_process_set(id)}); }, WithoutGil());
  module.def("join", [](int device) { return join({device}); }, WithoutGil());
}

}  // namespace halay::python

// NOLINTNEXTLINE(bugprone-reserved-identifier,misc-use-anonymous-namespace,misc-use-internal-linkage)
PYBIND11_MODULE(_C, module) {
  halay::set_program_language(halay::Language::Python);
  halay::python::bind_errors(module);
  halay::python::bind_handles(module);
  halay::python::bind_job(module);
  halay::python::bind_ops(module);
  halay::python::bind_blocking(module);
  halay::python::bind_optimizer(module);
  halay::python::bind_rounds(module);
  halay::python::bind_loader_signals(module);
  halay::python::bind_shuffle(module);
  halay::python::bind_snapshot(module);
  halay::python::bind_call_sites(module);
  halay::python::bind_process_group(module);
  halay::python::bind_script_inspector(module);
}
