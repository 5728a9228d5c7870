// The steps of halay/rounds.h, of which halay/torch/elastic/_rounds.py makes hvd.elastic.run.

#include <halay/rounds.h>

#include <tuple>

#include "python/binding/binding.h"
#include "torch_ops/elastic/commit_gate.h"

namespace halay::python {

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
          [](detail::CommitGate& gate, bool is_commit) {
            const auto [saves, changes] = gate.vote(is_commit);
            return std::tuple(saves, changes.any, changes.only_removals);
          },
          WithoutGil());
  module.def("note_resumed", &elastic::note_resumed, WithoutGil());
  module.def("note_commit", &elastic::note_commit, WithoutGil());
  module.def("finish", &elastic::finish, WithoutGil());
  module.def(
      "is_recoverable",
      [](int code) { return elastic::is_recoverable(Error(static_cast<ErrorCode>(code), "")); },
      WithoutGil());
  module.def("abandon", &elastic::abandon, WithoutGil());
  module.def("rejoin", &elastic::rejoin, WithoutGil());
}

}  // namespace halay::python
