#include "python/binding/handles.h"

#include <deque>
#include <set>
#include <unordered_map>

#include "torch_ops/ops/custom/dispatch.h"

namespace halay::python {
namespace {

// These are never destroyed, since ops may outlive the interpreter.
PyObject* handle_type = nullptr;

std::unordered_map<std::int64_t, Pending>& pending() {
  static auto* const all = new std::unordered_map<std::int64_t, Pending>;
  return *all;
}

// The numbers of the latest handles that were dropped. NumPy, for one, copies a number unseen.
constexpr std::size_t kMaxRemembered = 1 << 14;
std::set<std::int64_t>& dropped() {
  static auto* const all = new std::set<std::int64_t>;
  return *all;
}

// Ops whose handles were dropped, and which may still be in flight.
std::deque<Pending>& orphans() {
  static auto* const all = new std::deque<Pending>;
  return *all;
}

std::vector<std::shared_ptr<void>>& interrupted() {
  static auto* const all = new std::vector<std::shared_ptr<void>>;
  return *all;
}

std::int64_t last_number = 0;

void remember_dropped(std::int64_t number) {
  dropped().insert(number);
  if (dropped().size() > kMaxRemembered) dropped().erase(dropped().begin());
}

void drop_handle(PyObject* handle) {
  const py::error_scope keeps_any_error;
  const auto found = pending().find(PyLong_AsLongLong(handle));
  if (found == pending().end() || found->second.handle != handle) return;
  auto node = pending().extract(found);
  remember_dropped(node.key());
  if (!detail::work_of(node.mapped().op).is_complete())
    orphans().push_back(std::move(node.mapped()));
}

// The copy may outlive the handle, so the op then stays until it is synchronized.
PyObject* copy_as_int(PyObject* handle) {
  const std::int64_t number = PyLong_AsLongLong(handle);
  if (const auto found = pending().find(number); found != pending().end())
    found->second.handle = nullptr;
  return PyLong_FromLongLong(number);
}

py::object result_of(const Pending& op) {
  switch (op.result) {
    case Pending::Result::Inputs: return op.inputs;
    case Pending::Result::One: return py::cast(synchronize(op.op));
    case Pending::Result::Tuple: return py::tuple(py::cast(detail::results_of(op.op)));
    case Pending::Result::Sparse: return py::cast(op.collect(op.op));
    case Pending::Result::Sender: return py::cast(detail::work_of(op.op).tally().front());
    case Pending::Result::WithSplits: break;
  }
  const dispatch::Tensors outputs = dispatch::outputs_of({Collective::Alltoall}, op.op);
  return py::make_tuple(outputs[0], outputs[1].to(op.splits_device.cast<at::Device>(), at::kInt));
}

py::object finish(std::int64_t number) {
  auto node = pending().extract(number);
  if (node.empty()) {
    if (!dropped().contains(number)) return py::none();
    throw py::value_error(
        "halay: handle " + std::to_string(number) +
        " was dropped, which freed its op. Keep the object that the call returned.");
  }
  try {
    const py::gil_scoped_release release;
    synchronize(node.mapped().op);
  } catch (const Error&) {
    throw;
  } catch (...) {
    pending().insert(std::move(node));  // Interrupted, so it can be waited for again.
    throw;
  }
  free_finished_orphans();
  return result_of(node.mapped());
}

bool is_ready(std::int64_t number) {
  const auto found = pending().find(number);
  if (found == pending().end()) {
    throw py::value_error("halay: handle " + std::to_string(number) +
                          " is unknown, or has been synchronized");
  }
  const Handle op = found->second.op;
  const py::gil_scoped_release release;
  return poll(op);
}

// Nothing else would free the ops of a failed round whose handles were copied as plain numbers.
void free_abandoned_ops() {
  for (auto each = pending().begin(); each != pending().end();) {
    if (each->second.handle != nullptr) {
      ++each;
      continue;
    }
    remember_dropped(each->first);
    orphans().push_back(std::move(each->second));
    each = pending().erase(each);
  }
  for (std::size_t before = 0; before != orphans().size() + interrupted().size();) {
    before = orphans().size() + interrupted().size();
    free_finished_orphans();
  }
}

}  // namespace

void keep_until_unused(std::shared_ptr<void> owner) {
  interrupted().push_back(std::move(owner));
}

// Those that are still in flight go to the back, and a long list is searched a part at a time.
void free_finished_orphans() {
  constexpr std::size_t kMaxChecks = 64;
  for (auto looks = std::min(orphans().size(), kMaxChecks); looks > 0 && !orphans().empty();
       --looks) {
    Pending op = std::move(orphans().front());
    orphans().pop_front();
    if (!detail::work_of(op.op).is_complete()) orphans().push_back(std::move(op));
  }
  if (interrupted().empty()) return;
  // Taken out first, since freeing memory can run Python, which may come here again.
  for (const std::shared_ptr<void>& owner : std::exchange(interrupted(), {})) {
    if (owner.use_count() > 1) keep_until_unused(owner);
  }
}

py::object add_handle(Pending op) {
  const std::int64_t number = ++last_number;
  auto handle =
      py::reinterpret_steal<py::object>(PyObject_CallOneArg(handle_type, py::int_(number).ptr()));
  if (!handle) throw py::error_already_set();
  op.handle = handle.ptr();
  pending().emplace(number, std::move(op));
  return handle;
}

void bind_handles(py::module_& module) {
  std::array<PyType_Slot, 3> slots{{{Py_tp_finalize, reinterpret_cast<void*>(drop_handle)},
                                    {Py_nb_int, reinterpret_cast<void*>(copy_as_int)},
                                    {}}};
  PyType_Spec spec{"halay.torch._C.Handle", 0, 0, Py_TPFLAGS_DEFAULT, slots.data()};
  handle_type = PyType_FromSpecWithBases(&spec, reinterpret_cast<PyObject*>(&PyLong_Type));
  if (handle_type == nullptr) throw py::error_already_set();
  module.attr("Handle") = py::handle(handle_type);
  module.def("poll", is_ready);
  module.def("synchronize", finish);
  module.def("free_abandoned_ops", free_abandoned_ops);
}

}  // namespace halay::python
