// The steps of halay/rounds.h, of which halay/torch/elastic/_rounds.py makes hvd.elastic.run.

#include <halay/rounds.h>

#include <memory>
#include <string>
#include <tuple>
#include <vector>

#include "python/binding/binding.h"
#include "torch_ops/elastic/commit_gate.h"
#include "torch_ops/optimizer/api/carried_gradients.h"
#include "torch_ops/optimizer/api/held_commit.h"
#include "torch_ops/optimizer/watch/gradient_watcher.h"

namespace halay::python {
namespace {

// Shows the CommitGate an optimizer that is not distributed.
class PlainOptimizer {
 public:
  explicit PlainOptimizer(const std::string& name) : name_(std::make_shared<std::string>(name)) {}

  void watch(const std::vector<at::Tensor>& parameters, bool has_stepped) const {
    for (const at::Tensor& parameter : parameters) {
      const auto watcher = detail::GradientWatcher::of(parameter);
      if (watcher->belong_to(parameter)) watcher->watch_for_plain(parameter, name_, has_stepped);
    }
    if (has_stepped) detail::StepTracker::tick();
  }

 private:
  std::shared_ptr<const std::string> name_;
};

}  // namespace

void bind_rounds(py::module_& module) {
  module.def("is_elastic_job", &elastic::is_elastic_job, WithoutGil());
  module.def("current_round", &elastic::current_round, WithoutGil());
  module.def("enter", &elastic::enter, WithoutGil());
  module.def("skip_call", &elastic::skip_call, WithoutGil());
  module.def("vote", [] { elastic::vote(); }, WithoutGil());
  py::class_<detail::CommitGate>(module, "CommitGate")
      .def(py::init())
      .def(
          "vote",
          [](detail::CommitGate& gate, bool is_commit, py::handle list, py::handle state) {
            const auto [saves, changes] = gate.vote(is_commit, [&] {
              const py::gil_scoped_acquire with_gil;
              return list(state).cast<std::vector<at::Tensor>>();
            });
            return std::tuple(saves, changes.any, changes.only_removals);
          },
          WithoutGil())
      .def("note_commit", &detail::CommitGate::note_commit, WithoutGil());
  py::class_<PlainOptimizer>(module, "PlainOptimizer")
      .def(py::init<const std::string&>())
      .def("watch", &PlainOptimizer::watch, WithoutGil());
  using detail::CarriedGradients;
  using Tensors = std::vector<at::Tensor>;
  module.def(
      "drop_all_gradients",
      [](const Tensors& of_state) {
        for (const at::Tensor& each : of_state) detail::GradientWatcher::drop_gradient(each);
        detail::GradientWatcher::drop_all_gradients();
      },
      WithoutGil());
  module.def("begin_call", [] { CarriedGradients::get().forget_closed(); }, WithoutGil());
  module.def(
      "put_gradients_back",
      [](const Tensors& parameters) { CarriedGradients::get().put_back(parameters); },
      WithoutGil());
  module.def(
      "note_resumed",
      [] {
        elastic::note_resumed();
        CarriedGradients::get().note_resumed();
      },
      WithoutGil());
  module.def(
      "finish_call",
      [](const Tensors& parameters) { CarriedGradients::get().finish_call(parameters); },
      WithoutGil());
  module.def(
      "is_recoverable",
      [](int code) { return elastic::is_recoverable(Error(static_cast<ErrorCode>(code), "")); },
      WithoutGil());
  py::class_<detail::HeldCommit>(module, "HeldCommit")
      .def(py::init())
      .def("is_that_of_root", &detail::HeldCommit::is_that_of_root, WithoutGil())
      .def("note_resumed", &detail::HeldCommit::note_resumed, WithoutGil());
  module.def("abandon", &elastic::abandon, WithoutGil());
  module.def("rejoin", &elastic::rejoin, WithoutGil());
}

}  // namespace halay::python
