#include <pybind11/functional.h>
#include <torch/csrc/autograd/python_variable.h>

#include "python/binding/binding.h"
#include "python/binding/optimizer_state.h"
#include "python/binding/signal_deferral.h"
#include "torch_ops/ops/core/first_error.h"
#include "torch_ops/ops/custom/dispatch.h"
#include "torch_ops/optimizer/api/lasting_averager.h"
#include "torch_ops/optimizer/low_rank/low_rank_state.h"

namespace halay::python {
namespace {

using dispatch::Tensors;
using Closure = std::function<std::optional<at::Tensor>()>;
using Update = std::function<void(Closure)>;

// Asks a halay.torch._local.LocalOptimizer, which owns this object. The reference to it is weak, or
// the garbage collector could free neither. Each member takes the GIL.
class PythonOptimizer final : public detail::LocalOptimizer {
 public:
  explicit PythonOptimizer(py::handle local) : local_(local) {}

  void list_parameters(std::vector<const at::Tensor*>& parameters) const override {
    const py::gil_scoped_acquire gil;
    const py::object local = local_();
    if (local.is_none()) return;
    // Reading each parameter's Python object would take a hundredth of a deep model's step.
    if (!lists_the_same(local.attr("inner").attr("param_groups"))) {
      objects_.clear();
      tensors_.clear();
      for (const py::handle parameter : local.attr("list_parameters")()) {
        if (!THPVariable_Check(parameter.ptr())) throw py::type_error("a parameter is no tensor");
        objects_.push_back(parameter.ptr());
        tensors_.push_back(&THPVariable_Unpack(parameter.ptr()));
      }
    }
    parameters.insert(parameters.end(), tensors_.begin(), tensors_.end());
  }

  std::string class_name() const override {
    const py::gil_scoped_acquire gil;
    return py::type::of(local_().attr("inner")).attr("__name__").cast<std::string>();
  }

  std::string name_of(const at::Tensor& parameter) const override {
    const py::gil_scoped_acquire gil;
    return local_().attr("name_of")(parameter).cast<std::string>();
  }

  std::string learning_rates() const override {
    const py::gil_scoped_acquire gil;
    return local_().attr("learning_rates")().cast<std::string>();
  }

  void broadcast_state(Runtime& /*runtime*/, int root,
                       const BroadcastOptions& /*options*/) override {
    const py::gil_scoped_acquire gil;
    try {
      local_().attr("broadcast_state")(root);
    } catch (const py::error_already_set& error) {
      if (!error.matches(PyExc_ValueError)) throw;
      throw Error(ErrorCode::InvalidArgument, py::str(error.value()));
    }
  }

  detail::OptimizerState& shardable_state() override {
    const py::gil_scoped_acquire gil;
    if (!state_) state_ = state_of_python(local_);
    return *state_;
  }

  bool has_step_hooks() const override {
    const py::gil_scoped_acquire gil;
    return local_().attr("sharding").attr("has_step_hooks")().cast<bool>();
  }

  void defer_signals() override { signals_.begin(); }
  void run_deferred_signals() { signals_.end(); }

  std::optional<detail::ShardingFit> sharding_fit() const override {
    const py::gil_scoped_acquire gil;
    const py::object sharding = local_().attr("possible_sharding")();
    if (sharding.is_none()) return std::nullopt;
    return detail::ShardingFit{sharding.attr("is_elementwise").cast<bool>(),
                               sharding.attr("has_step_hooks")().cast<bool>()};
  }

  void forget_step() override {
    const py::gil_scoped_acquire gil;
    local_().attr("forget_step")();
  }

  std::shared_ptr<const void> keep_alive() const override {
    const py::gil_scoped_acquire gil;
    py::object local = local_();
    if (local.is_none()) return nullptr;
    return {local.release().ptr(), [](PyObject* held) {
              const py::gil_scoped_acquire gil_again;
              Py_DECREF(held);
            }};
  }

  std::pair<at::Tensor, detail::Decoder> encode(const at::Tensor& gradient) const {
    const py::gil_scoped_acquire gil;
    return local_().attr("encode")(gradient).cast<std::pair<at::Tensor, detail::Decoder>>();
  }

 private:
  bool lists_the_same(const py::object& groups) const {
    std::span<PyObject* const> known = objects_;
    for (const py::handle group : groups) {
      const py::list list = group["params"];
      const std::span listed(PySequence_Fast_ITEMS(list.ptr()), list.size());
      if (listed.size() > known.size() || !std::ranges::equal(listed, known.first(listed.size())))
        return false;
      known = known.subspan(listed.size());
    }
    return known.empty();
  }

  py::weakref local_;
  std::unique_ptr<detail::OptimizerState> state_;
  SignalDeferral signals_;
  // From the last call of its list_parameters(), whose result it keeps alive. Guarded by the GIL.
  mutable std::vector<PyObject*> objects_;
  mutable std::vector<const at::Tensor*> tensors_;
};

// A hook may hold one of its locks while it waits for the GIL, so it never runs with the GIL.
class Averager {
 public:
  Averager(py::handle local, const OptimizerOptions& options, bool encodes) : local_(local) {
    const py::gil_scoped_release release;
    detail::Codec codec;
    if (encodes) codec = [this](const at::Tensor& gradient) { return local_.encode(gradient); };
    averager_.emplace(local_, options, std::move(codec));
  }
  Averager(const Averager&) = delete;
  Averager& operator=(const Averager&) = delete;
  ~Averager() {  // NOLINT(bugprone-exception-escape)
    const py::gil_scoped_release release;
    averager_.reset();
  }

  void synchronize(bool again) { averager_->synchronize(again); }
  std::shared_ptr<detail::LowRankState> low_rank() const { return averager_->low_rank(); }
  std::uint64_t last_arrival() { return averager_->last_arrival(); }
  void forget() { averager_->forget(); }
  void set_passes(std::optional<int> passes) { averager_->set_passes(passes); }

  void step(const Update& update, const Closure& closure, bool skips) {
    detail::Averager::Closure own_loss;
    if (closure) own_loss = [&closure] { return closure().value_or(at::Tensor()); };
    const auto run = [&update](const detail::Averager::Closure& joint_loss) {
      const Closure optional = [joint_loss]() -> std::optional<at::Tensor> {
        at::Tensor loss = joint_loss();
        return loss.defined() ? std::optional(std::move(loss)) : std::nullopt;
      };
      update(joint_loss ? optional : nullptr);
      return at::Tensor();
    };
    detail::FirstError error;
    error.attempt([&] {
      if (skips) {
        averager_->step_without_synchronize(run, own_loss);
      } else {
        averager_->step(run, own_loss);
      }
    });
    local_.run_deferred_signals();
    error.rethrow();
  }

 private:
  PythonOptimizer local_;
  std::optional<detail::LastingAverager> averager_;
};

std::unique_ptr<Averager> make_averager(py::handle local, int op, bool half, bool encodes,
                                        std::optional<std::pair<int, int>> power_sgd,
                                        double predivide, int num_groups,
                                        std::vector<Tensors> groups, bool sparse_as_dense, int set,
                                        bool check_replicas, std::string name, bool sharded) {
  Compression compression = half ? Compression::Fp16 : Compression::None;
  if (power_sgd) {
    compression = Compression::power_sgd(power_sgd->first, {.warm_up_steps = power_sgd->second});
  }
  const OptimizerOptions options{.name = std::move(name),
                                 .op = dispatch::to_reduce_op(op),
                                 .compression = compression,
                                 .gradient_predivide_factor = predivide,
                                 .num_groups = num_groups,
                                 .groups = std::move(groups),
                                 .sparse_as_dense = sparse_as_dense,
                                 .process_set = runtime().process_set(set),
                                 .check_replicas = check_replicas,
                                 .edits_between_passes = true,
                                 .sharded = sharded};
  return std::make_unique<Averager>(local, options, encodes);
}

void bind_low_rank_state(py::module_& module) {
  using State = detail::LowRankState;
  const auto broadcast = [](State& state, int root, int set) {
    state.broadcast(runtime(), root, {.process_set = runtime().process_set(set)});
  };
  const auto set_loss_scale = [](State& state, const std::optional<at::Tensor>& scale,
                                 bool is_used) {
    state.set_loss_scale(scale.value_or(at::Tensor()), is_used);
  };
  const auto save = [](const State& state, const Tensors& parameters) {
    return state.save(parameters);
  };
  py::class_<State, std::shared_ptr<State>>(module, "LowRankState", py::module_local())
      .def("save", save, WithoutGil())
      .def("load", &State::load, WithoutGil())
      .def("broadcast", broadcast, WithoutGil())
      .def("set_loss_scale", set_loss_scale, WithoutGil())
      .def("reveal_loss_scale", &State::reveal_loss_scale, WithoutGil())
      .def("was_scaled", &State::was_scaled, WithoutGil())
      .def_static("refuse_elastic", &detail::refuse_elastic_low_rank);
}

}  // namespace

void bind_optimizer(py::module_& module) {
  bind_low_rank_state(module);
  bind_state_share(module);
  py::class_<Averager>(module, "Averager", py::module_local())
      .def(py::init(&make_averager))
      .def("synchronize", &Averager::synchronize, WithoutGil())
      .def("step", &Averager::step, WithoutGil())
      .def("low_rank", &Averager::low_rank)
      .def_static("arrivals", [] { return detail::GradientWatcher::arrivals().load(); })
      .def("last_arrival", &Averager::last_arrival, WithoutGil())
      .def("forget", &Averager::forget, WithoutGil())
      .def("set_passes", &Averager::set_passes, WithoutGil());
}

}  // namespace halay::python
