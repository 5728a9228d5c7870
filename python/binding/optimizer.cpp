#include <halay/torch/optimizer.h>
#include <pybind11/functional.h>
#include <torch/optim/sgd.h>
#include <torch/ordered_dict.h>

#include "python/binding/binding.h"
#include "torch_ops/dispatch.h"

namespace halay::python {
namespace {

using dispatch::Tensors;
using Closure = std::function<std::optional<at::Tensor>()>;
using Update = std::function<void(Closure)>;

// A Python optimizer, as DistributedOptimizer needs it.
struct Borrowed final : torch::optim::Optimizer {
  explicit Borrowed(Tensors parameters)
      : Optimizer(std::vector<torch::optim::OptimizerParamGroup>(),
                  std::make_unique<torch::optim::SGDOptions>(0)) {
    param_groups_.emplace_back(std::move(parameters));
  }

  at::Tensor step(LossClosure closure) override {
    const Closure optional = [closure]() -> std::optional<at::Tensor> {
      at::Tensor loss = closure();
      return loss.defined() ? std::optional(std::move(loss)) : std::nullopt;
    };
    (*update)(closure ? optional : nullptr);
    return {};
  }

  Tensors& listed() { return param_groups_.front().params(); }

  const Update* update =
      nullptr;  // Only during a step, or the garbage collector could free neither.
};

// A hook may hold one of its locks while it waits for the GIL, so nothing here runs with the GIL.
class Averager {
 public:
  Averager(Tensors parameters, const NamedTensors& named, const OptimizerOptions& options)
      : borrowed_(std::move(parameters)), optimizer_(borrowed_, named, options) {}

  void synchronize(Tensors parameters, bool again) {
    borrowed_.listed() = std::move(parameters);
    again ? optimizer_.synchronize() : optimizer_.ensure_synchronized();
  }

  void step(Tensors parameters, const Update& update, const Closure& closure, bool skips) {
    borrowed_.listed() = std::move(parameters);
    borrowed_.update = &update;
    std::function<at::Tensor()> loss;
    if (closure) loss = [&closure] { return closure().value_or(at::Tensor()); };
    skips ? optimizer_.step_without_synchronize(loss) : optimizer_.step(loss);
  }

  // Python's optimizer does the clearing, in its own way.
  void forget() {
    Tensors parameters = std::exchange(borrowed_.listed(), {});
    optimizer_.zero_grad();
    borrowed_.listed() = std::move(parameters);
  }

  void set_passes(std::optional<int> passes) { optimizer_.set_backward_passes_per_step(passes); }

 private:
  Borrowed borrowed_;
  DistributedOptimizer optimizer_;
};

struct DeleteWithoutGil {
  void operator()(Averager* averager) const {
    const py::gil_scoped_release release;
    delete averager;
  }
};

Averager* make_averager(Tensors parameters,
                        const std::vector<std::pair<std::string, at::Tensor>>& names, int op,
                        bool half, double predivide, int num_groups, std::vector<Tensors> groups,
                        bool sparse_as_dense, int set) {
  const py::gil_scoped_release release;
  NamedTensors named;
  for (const auto& [name, parameter] : names) named.insert(name, parameter);
  return new Averager(std::move(parameters), named,
                      {.op = dispatch::to_reduce_op(op),
                       .compression = half ? Compression::Fp16 : Compression::None,
                       .gradient_predivide_factor = predivide,
                       .num_groups = num_groups,
                       .groups = std::move(groups),
                       .sparse_as_dense = sparse_as_dense,
                       .process_set = dispatch::to_process_set(set),
                       .edits_between_passes = true});
}

}  // namespace

void bind_optimizer(py::module_& module) {
  py::class_<Averager, std::unique_ptr<Averager, DeleteWithoutGil>>(module, "Averager",
                                                                    py::module_local())
      .def(py::init(&make_averager))
      .def("synchronize", &Averager::synchronize, WithoutGil())
      .def("step", &Averager::step, WithoutGil())
      .def("forget", &Averager::forget, WithoutGil())
      .def("set_passes", &Averager::set_passes, WithoutGil());
}

}  // namespace halay::python
