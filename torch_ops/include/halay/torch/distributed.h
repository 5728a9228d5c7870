#pragma once

#include <halay/torch/optimizer.h>
#include <torch/nn/module.h>
#include <torch/optim/optimizer.h>

namespace halay {
namespace detail {

template <typename Parameters>
NamedTensors names_in(const Parameters& parameters) {
  if constexpr (ModulePointer<Parameters>) {
    return parameters->named_parameters();
  } else if constexpr (std::derived_from<Parameters, torch::nn::Module>) {
    return parameters.named_parameters();
  } else if constexpr (std::same_as<Parameters, NamedTensors>) {
    return parameters;
  } else {
    return NamedTensors();
  }
}

/// What an optimizer's constructor takes.
template <typename Parameters>
auto to_optimize(const Parameters& parameters) {
  if constexpr (ModulePointer<Parameters>) {
    return parameters->parameters();
  } else if constexpr (std::derived_from<Parameters, torch::nn::Module>) {
    return parameters.parameters();
  } else if constexpr (std::same_as<Parameters, NamedTensors>) {
    return parameters.values();
  } else {
    return parameters;
  }
}

}  // namespace detail

/// An optimizer of the class `Base` that steps with the average of all ranks' gradients:
///
///     halay::Distributed<torch::optim::Adam> optimizer(model, 1e-3);
///
/// It is that optimizer, so schedulers, param_groups() and torch::save() take it as it is. The
/// members and rules are those of DistributedOptimizer. It cannot be moved.
template <typename Base>
class Distributed : public Base {
  static_assert(std::derived_from<Base, torch::optim::Optimizer>);

 public:
  using Closure = DistributedOptimizer::Closure;

  /// `parameters` is a module, its holder or its named_parameters(), whose names then show in
  /// errors and in the timeline. It may also be a list of tensors or of parameter groups.
  /// `defaults` are Base's own options, or a learning rate.
  template <typename Parameters = std::vector<at::Tensor>, typename Defaults>
    requires(!std::same_as<Defaults, OptimizerOptions> && !std::same_as<Parameters, Base>)
  Distributed(const Parameters& parameters, const Defaults& defaults,
              const OptimizerOptions& options = {})
      : Base(detail::to_optimize(parameters), defaults),
        distributed_(distribute(detail::names_in(parameters), options)) {}

  template <typename Parameters = std::vector<at::Tensor>>
    requires(!std::derived_from<Parameters, Base>)
  explicit Distributed(const Parameters& parameters, const OptimizerOptions& options = {})
      : Base(detail::to_optimize(parameters)),
        distributed_(distribute(detail::names_in(parameters), options)) {}

  /// Takes over an optimizer that was made in any other way. `names` is like `parameters` above.
  template <typename Names>
    requires(!std::same_as<Names, OptimizerOptions>)
  Distributed(Base&& optimizer, const Names& names, const OptimizerOptions& options = {})
      : Base(std::move(optimizer)), distributed_(distribute(detail::names_in(names), options)) {}
  explicit Distributed(Base&& optimizer, const OptimizerOptions& options = {})
      : Base(std::move(optimizer)), distributed_(distribute(NamedTensors(), options)) {}

  Distributed(const Distributed&) = delete;
  Distributed& operator=(const Distributed&) = delete;
  ~Distributed() override = default;

  at::Tensor step(Closure closure = nullptr) override { return distributed_.step(closure); }

  at::Tensor step_without_synchronize(const Closure& closure = nullptr) {
    return distributed_.step_without_synchronize(closure);
  }

  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): Base's alone is right too.
  void zero_grad(bool set_to_none = true) {
    distributed_.forget_gradients();
    Base::zero_grad(set_to_none);
  }

  void synchronize() { distributed_.synchronize(); }
  void ensure_synchronized() { distributed_.ensure_synchronized(); }

  void set_backward_passes_per_step(std::optional<int> passes) {
    distributed_.set_backward_passes_per_step(passes);
  }

  void save(torch::serialize::OutputArchive& archive) const override {
    Base::save(archive);
    distributed_.save_compression(archive);
  }

  void load(torch::serialize::InputArchive& archive) override {
    Base::load(archive);
    distributed_.load_compression(archive);
  }

 private:
  DistributedOptimizer distribute(const NamedTensors& names, const OptimizerOptions& options) {
    return {this, names, options, [this](const Closure& closure) { return Base::step(closure); }};
  }

  DistributedOptimizer distributed_;
};

}  // namespace halay
