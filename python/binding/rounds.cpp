// The steps of halay/rounds.h, of which halay/torch/elastic/_rounds.py makes hvd.elastic.run.

#include <halay/rounds.h>

#include "python/binding/binding.h"

namespace halay::python {

void bind_rounds(py::module_& module) {
  module.def("is_elastic_job", &elastic::is_elastic_job, WithoutGil());
  module.def("current_round", &elastic::current_round, WithoutGil());
  module.def("enter", &elastic::enter, WithoutGil());
  module.def(
      "vote",
      [] {
        const elastic::Changes changes = elastic::vote();
        return std::pair(changes.any, changes.only_removals);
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
