// The loops of an elastic state's commit. In Python, looking at a small tensor would take longer
// than copying it. halay/torch/elastic/_snapshot.py makes the lists.

#include <ATen/Parallel.h>
#include <ATen/ops/_foreach_copy.h>
#include <c10/core/InferenceMode.h>
#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>
#include <cstring>
#include <span>
#include <vector>

#include "python/binding/binding.h"
#include "torch_ops/ops/memory/spare_memory.h"

namespace halay::python {
namespace {

std::span<PyObject*> items_of(py::handle list_or_tuple) {
  PyObject* const items = list_or_tuple.ptr();
  return {PySequence_Fast_ITEMS(items), static_cast<std::size_t>(Py_SIZE(items))};
}

// It cannot be edited and holds nothing that can. Freeing it runs no Python.
bool is_scalar(PyObject* value) {
  if (PyTuple_CheckExact(value)) return std::ranges::all_of(items_of(value), is_scalar);
  return value == Py_None || PyBool_Check(value) || PyLong_CheckExact(value) ||
         PyFloat_Check(value) || PyUnicode_CheckExact(value);
}

bool refresh_item(PyObject* live, PyObject*& saved) {
  if (live == saved) return true;
  if (!is_scalar(live) || !is_scalar(saved)) return false;
  Py_SETREF(saved, Py_NewRef(live));
  return true;
}

// What is saved of a dict is a list of its keys and values, in turns.
bool refresh_container(PyObject* live, std::span<PyObject*> saved) {
  if (PyList_Check(live)) return std::ranges::equal(items_of(live), saved, refresh_item);
  if (!PyDict_Check(live) || 2 * PyDict_GET_SIZE(live) != std::ssize(saved)) return false;
  Py_ssize_t position = 0;
  PyObject* key = nullptr;
  PyObject* value = nullptr;
  for (std::size_t i = 0; PyDict_Next(live, &position, &key, &value) != 0; i += 2) {
    if (!refresh_item(key, saved[i]) || !refresh_item(value, saved[i + 1])) return false;
  }
  return true;
}

bool refresh_containers(const py::list& containers, const py::list& contents) {
  return std::ranges::equal(
      items_of(containers), items_of(contents), [](PyObject* live, PyObject* saved) {
        return PyList_Check(saved) && refresh_container(live, items_of(saved));
      });
}

// Tensors that one launch can copy.
struct CopyGroup {
  std::vector<at::Tensor> targets, sources;
};

void add_to_group(std::vector<CopyGroup>& groups, const at::Tensor& target,
                  const at::Tensor& source) {
  auto group = std::ranges::find_if(groups, [&](const CopyGroup& each) {
    return each.sources[0].device() == source.device() && each.sources[0].dtype() == source.dtype();
  });
  if (group == groups.end()) group = groups.emplace(group);
  group->targets.push_back(target);
  group->sources.push_back(source);
}

// False, with nothing copied, unless each target has its source's shape, dtype and device. The
// targets are dense. Copies on a GPU go into its current stream, and are not waited for.
bool copy_tensors(const py::list& targets, const py::list& sources) {
  struct Bytes {
    void* to;
    const void* from;
    std::size_t count;
  };
  // ATen shares a larger copy among its threads.
  const std::int64_t most_for_memcpy =
      at::get_num_threads() == 1 ? INT64_MAX : at::internal::GRAIN_SIZE;
  std::vector<Bytes> plain;
  std::vector<CopyGroup> groups;
  CopyGroup others;
  if (targets.size() != sources.size()) return false;
  plain.reserve(targets.size());
  for (std::size_t i = 0; i < targets.size(); ++i) {
    const at::Tensor& target = THPVariable_Unpack(items_of(targets)[i]);
    const at::Tensor& source = THPVariable_Unpack(items_of(sources)[i]);
    if (target.sizes() != source.sizes() || target.dtype() != source.dtype()) return false;
    if (target.device() != source.device()) return false;
    if (source.numel() == 0) continue;
    const bool is_alike =
        target.strides() == source.strides() && !source.is_conj() && !source.is_neg();
    if (is_alike && !source.is_cpu()) {
      add_to_group(groups, target, source);
    } else if (is_alike && source.numel() <= most_for_memcpy) {
      plain.push_back({target.mutable_data_ptr(), source.const_data_ptr(), source.nbytes()});
    } else {
      others.targets.push_back(target);
      others.sources.push_back(source);
    }
  }

  const py::gil_scoped_release release;
  const c10::InferenceMode untracked;
  for (const CopyGroup& group : groups) at::_foreach_copy_(group.targets, group.sources);
  for (const Bytes& bytes : plain) std::memcpy(bytes.to, bytes.from, bytes.count);
  for (std::size_t i = 0; i < others.targets.size(); ++i)
    others.targets[i].copy_(others.sources[i]);
  return true;
}

}  // namespace

void bind_snapshot(py::module_& module) {
  module.def("refresh_containers", refresh_containers);
  module.def("copy_tensors", copy_tensors);
  module.def("keep_spare_memory", detail::keep_spare_memory, WithoutGil());
  module.def("empty_for_state",
             [](const std::vector<std::int64_t>& sizes, const std::vector<std::int64_t>& strides,
                at::ScalarType type) { return detail::empty_for_state(sizes, strides, type); });
}

}  // namespace halay::python
