#include "python/binding/optimizer_state.h"

#include <torch/csrc/autograd/python_variable.h>

#include "torch_ops/optimizer/shard/state_share.h"

namespace halay::python {
namespace {

class PythonState final : public detail::OptimizerState {
 public:
  explicit PythonState(const py::weakref& local)
      : local_(local), is_elementwise_(sharding().attr("is_elementwise").cast<bool>()) {}

  bool is_elementwise() const override { return is_elementwise_; }

  std::string options() const override {
    const py::gil_scoped_acquire gil;
    return sharding().attr("options")().cast<std::string>();
  }

  // A look-up would hash each tensor in Python, so it walks the state instead.
  std::vector<Entry> read(std::span<const at::Tensor* const> parameters) const override {
    std::unordered_map<const void*, std::size_t> positions(2 * parameters.size());
    for (std::size_t i = 0; i < parameters.size(); ++i)
      positions.emplace(parameters[i]->unsafeGetTensorImpl(), i);
    std::vector<Entry> entries(parameters.size());

    const py::gil_scoped_acquire gil;
    const py::object mark_type = sharding().attr("Mark");
    const py::frozenset names = sharding().attr("FIELDS");
    const py::str share_name("share");
    for (const auto [key, fields] : py::dict(local_().attr("inner").attr("state"))) {
      if (!THPVariable_Check(key.ptr())) continue;
      const auto found = positions.find(THPVariable_Unpack(key.ptr()).unsafeGetTensorImpl());
      if (found == positions.end()) continue;
      Entry& entry = entries[found->second];
      for (const auto [name, value] : fields.cast<py::dict>()) {
        if (py::type::handle_of(name).is(mark_type)) {
          entry.share = name.attr(share_name).cast<std::shared_ptr<detail::StateShare>>();
        } else if (THPVariable_Check(value.ptr()) && names.contains(name)) {
          entry.fields.emplace_back(name.cast<std::string>(), THPVariable_Unpack(value.ptr()));
        }
      }
    }
    return entries;
  }

  void write(const at::Tensor& parameter, Entry entry) override {
    const py::gil_scoped_acquire gil;
    sharding().attr("write")(parameter, entry.fields, entry.share);
  }

  at::Tensor step_on(std::span<const StandIn> stand_ins,
                     const std::function<at::Tensor()>& step) override {
    {
      const py::gil_scoped_acquire gil;
      py::list pairs;
      for (const StandIn& each : stand_ins)
        pairs.append(py::make_tuple(each.parameter, each.share));
      sharding().attr("stand_ins") = pairs;
    }
    return step();
  }

 private:
  py::object sharding() const { return local_().attr("sharding"); }

  const py::weakref& local_;
  bool is_elementwise_;
};

}  // namespace

std::unique_ptr<detail::OptimizerState> state_of_python(const py::weakref& local) {
  return std::make_unique<PythonState>(local);
}

void bind_state_share(py::module_& module) {
  using detail::StateShare;
  py::class_<StateShare, std::shared_ptr<StateShare>>(module, "StateShare", py::module_local())
      .def("whole", &StateShare::whole, WithoutGil());
}

}  // namespace halay::python
