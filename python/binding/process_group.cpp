// What halay.distributed needs.

#include <halay/hooks.h>
#include <halay/store.h>
#include <halay/torch/process_group.h>
#include <pybind11/chrono.h>

#include "python/binding/binding.h"
#include "torch_ops/c10d/call_site.h"
#include "torch_ops/c10d/callback_pool.h"
#include "torch_ops/ops/core/objects.h"
#include "torch_ops/optimizer/core/exposed.h"

namespace halay::python {
namespace {

Settings settings_without_timeline() {
  Settings settings = Settings::from_environment();
  settings.timeline.clear();
  return settings;
}

struct GroupOptions : c10d::Backend::Options {
  explicit GroupOptions(const Options& options) : Options(options) {}
};

c10::intrusive_ptr<GroupOptions> copy_options(const c10d::Backend::Options& options) {
  return c10::make_intrusive<GroupOptions>(options);
}

// A thread that takes the GIL from a dying interpreter is ended in a way that aborts C++.
void stop_calling_python() {
  detail::stop_freeing_sources();
  dist::stop_callbacks(std::chrono::seconds(5));
  dist::set_call_site_finder(nullptr);
}

}  // namespace

void bind_process_group(py::module_& module) {
  using Timeout = ProcessGroupHalay::Timeout;
  const py::object base = py::module_::import("torch._C._distributed_c10d").attr("Backend");
  // torch's split_group deep-copies a back end's options, which their base class does not allow.
  py::class_<GroupOptions, c10::intrusive_ptr<GroupOptions>>(module, "GroupOptions",
                                                             base.attr("Options"))
      .def("__copy__", [](const GroupOptions& options) { return copy_options(options); })
      .def("__deepcopy__", [](const GroupOptions& options, const py::dict& /*memo*/) {
        return copy_options(options);
      });
  py::class_<ProcessGroupHalay, ProcessGroupHalay::Pointer>(module, "ProcessGroupHalay", base)
      .def(py::init([](const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                       Timeout timeout, bool is_traced) {
        std::optional<Settings> settings;
        if (!is_traced) settings = settings_without_timeline();
        const py::gil_scoped_release release;
        return ProcessGroupHalay::create(store, rank, size, timeout, settings);
      }))
      .def_static(
          "reconfigurable",
          [](const c10::intrusive_ptr<c10d::Store>& store, int rank, int size, Timeout timeout) {
            return ProcessGroupHalay::create_reconfigurable(store, rank, size, timeout);
          })
      .def("new_group", &ProcessGroupHalay::new_group, WithoutGil())
      .def_property_readonly(
          "options",
          [](ProcessGroupHalay& group) { return copy_options(*group.getBackendOptions()); })
      .def("_set_default_timeout", &ProcessGroupHalay::setTimeout)
      // torch calls it on the ranks outside a new group, which Halay does not need.
      .def("perform_nocolor_split", [](const ProcessGroupHalay&, const py::object& /*device*/) {});

  py::class_<KeyValueStore, std::shared_ptr<KeyValueStore>>(module, "KeyValueStore")
      .def("set", &KeyValueStore::set)
      .def("find", [](KeyValueStore& store, const std::string& key) -> std::optional<py::bytes> {
        if (const std::optional<std::string> value = store.find(key)) return py::bytes(*value);
        return std::nullopt;
      });
  module.def("open_launcher_store", open_launcher_store);
  module.def("allgather_in_job", [](const std::string& text) {
    const Settings settings = settings_without_timeline();
    const py::gil_scoped_release release;
    Runtime runtime(settings);
    return synchronize(detail::allgather_text(runtime, text, {.name = "halay.store"}));
  });
  module.def(
      "end_process",
      [](int status) {
        stop_calling_python();
        end_process(status);
      },
      WithoutGil());
  // Other exit handlers may still wait for futures. atexit drops their arguments once all have run,
  // and also when a forked child clears them unrun.
  static bool is_exiting = false;
  const py::capsule after_all_handlers(+[] {
    if (!is_exiting) return;
    const py::gil_scoped_release release;
    stop_calling_python();
  });
  py::module_::import("atexit").attr("register")(
      py::cpp_function([](const py::object&) { is_exiting = true; }), after_all_handlers);
}

}  // namespace halay::python
