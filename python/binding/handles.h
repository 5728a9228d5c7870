#pragma once

// The ops that Python has started and not yet synchronized. Everything here needs the GIL.

#include <halay/torch/collectives.h>

#include "python/binding/binding.h"

namespace halay::python {

// Hidden, as pybind11's own types are.
struct [[gnu::visibility("hidden")]] Pending {
  enum class Result : std::uint8_t { Inputs, One, Tuple, WithSplits, Sparse, Sender };

  Handle op;
  /// Held here, so that the runtime's thread never frees them, for which it would need the GIL.
  py::object inputs;
  Result result;
  py::object splits_device{};
  std::function<at::Tensor(const Handle&)> collect{};
  const PyObject* handle = nullptr;  ///< Never dereferenced.
};

/// An int, as in Horovod, but of a subclass whose end frees the op's tensors.
py::object add_handle(Pending op);

/// Holds the memory of an interrupted blocking op, so that the runtime's thread does not free it.
void keep_until_unused(std::shared_ptr<void> owner);

/// Frees the tensors and names of finished ops whose handles were dropped while they were in
/// flight.
void free_finished_orphans();

}  // namespace halay::python
