// Each rank steps with its own gradients, and the changes of the weights are combined by Adasum.

#include <ATen/ops/view_as_real.h>

#include "torch_ops/ops/core/launch.h"
#include "torch_ops/optimizer/exchange/exchange.h"

namespace halay::detail {
namespace {

class AdasumExchange final : public Exchange {
 public:
  explicit AdasumExchange(const OptimizerContext& context) : context_(context) {}

  std::string_view kind() const override { return "adasum"; }
  void reduce(const VoteResult& /*voted*/, Vote& /*vote*/) override {}
  bool combines_steps() const override { return true; }

  // If anything throws, the weights get their old values back.
  at::Tensor combine(std::span<const Parameter> parameters,
                     const std::function<at::Tensor()>& step) override {
    std::vector<at::Tensor> weights, before;
    for (const Parameter& parameter : parameters) {
      if (!parameter.status.has(GradientStatus::kTrainable) &&
          !parameter.status.has(GradientStatus::kPresent))
        continue;
      const at::Tensor value = parameter.value().detach();
      if (value.is_meta()) continue;
      weights.push_back(value.is_complex() ? at::view_as_real(value) : value);
      before.push_back(weights.back().clone());
    }
    try {
      at::Tensor loss = step();
      // The weights hold their own changes for a moment, which saves another copy of the model.
      for (std::size_t i = 0; i < weights.size(); ++i) weights[i].sub_(before[i]);
      Call call(Collective::Allreduce, context_.reduction("optimizer.changes"));
      synchronize(run_blocking(context_.runtime, std::move(call), weights, /*in_place=*/true));
      for (std::size_t i = 0; i < weights.size(); ++i) weights[i].add_(before[i]);
      return loss;
    } catch (...) {
      for (std::size_t i = 0; i < weights.size(); ++i) weights[i].copy_(before[i]);
      throw;
    }
  }

 private:
  const OptimizerContext& context_;
};

}  // namespace

std::unique_ptr<Exchange> make_adasum_exchange(const OptimizerContext& context) {
  return std::make_unique<AdasumExchange>(context);
}

}  // namespace halay::detail
