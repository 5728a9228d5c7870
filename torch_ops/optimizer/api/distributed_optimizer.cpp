// The public optimizer, which runs on the process-wide runtime.

#include <halay/torch/optimizer.h>
#include <torch/optim/optimizer.h>
#include <torch/ordered_dict.h>

#include "torch_ops/optimizer/api/adasum_mark.h"
#include "torch_ops/optimizer/api/lasting_averager.h"
#include "torch_ops/optimizer/low_rank/libtorch_checkpoint.h"
#include "torch_ops/optimizer/shard/libtorch_state.h"
#include "torch_ops/optimizer/step/libtorch_optimizer.h"

namespace halay {

struct DistributedOptimizer::Impl {
  Impl(torch::optim::Optimizer& optimizer, const NamedTensors& named,
       const OptimizerOptions& options, Update update)
      : local(optimizer, named),
        averager(local, options),
        update(std::move(update)),
        uses_adasum(detail::adasum_mark_of(optimizer)) {
    if (!options.sharded) detail::make_whole(optimizer);
    *uses_adasum = options.op == Adasum;
    detail::set_low_rank_state(optimizer, averager.low_rank());
  }

  detail::LibTorchOptimizer local;
  detail::LastingAverager averager;
  Update update;
  detail::AdasumMark uses_adasum;
};

DistributedOptimizer::DistributedOptimizer(torch::optim::Optimizer* optimizer,
                                           const NamedTensors& named_parameters,
                                           const OptimizerOptions& options, Update update) {
  if (!update) update = [optimizer](const Closure& closure) { return optimizer->step(closure); };
  impl_ = std::make_unique<Impl>(*optimizer, named_parameters, options, std::move(update));
}

DistributedOptimizer::DistributedOptimizer(torch::optim::Optimizer& optimizer,
                                           const OptimizerOptions& options)
    : DistributedOptimizer(optimizer, NamedTensors(), options) {}

DistributedOptimizer::DistributedOptimizer(DistributedOptimizer&&) noexcept = default;
DistributedOptimizer& DistributedOptimizer::operator=(DistributedOptimizer&&) noexcept = default;
DistributedOptimizer::~DistributedOptimizer() = default;

void DistributedOptimizer::forget_gradients() {
  impl_->averager.forget();
}

void DistributedOptimizer::zero_grad(bool set_to_none) {
  forget_gradients();
  optimizer().zero_grad(set_to_none);
}

void DistributedOptimizer::set_backward_passes_per_step(std::optional<int> passes) {
  impl_->averager.set_passes(passes);
}

void DistributedOptimizer::synchronize() {
  impl_->averager.synchronize(/*again=*/true);
}

void DistributedOptimizer::ensure_synchronized() {
  impl_->averager.synchronize(/*again=*/false);
}

torch::optim::Optimizer& DistributedOptimizer::optimizer() const {
  return impl_->local.get();
}

void DistributedOptimizer::save_compression(torch::serialize::OutputArchive& archive) const {
  if (const auto& state = impl_->averager.low_rank())
    detail::save_low_rank(*state, optimizer(), archive);
}

void DistributedOptimizer::load_compression(torch::serialize::InputArchive& archive) {
  if (const auto& state = impl_->averager.low_rank()) detail::load_low_rank(*state, archive);
}

void DistributedOptimizer::save(torch::serialize::OutputArchive& archive) const {
  optimizer().save(archive);
  save_compression(archive);
}

void DistributedOptimizer::load(torch::serialize::InputArchive& archive) {
  optimizer().load(archive);
  load_compression(archive);
}

at::Tensor DistributedOptimizer::step(const Closure& closure) {
  return impl_->averager.step(impl_->update, closure);
}

at::Tensor DistributedOptimizer::step_without_synchronize(const Closure& closure) {
  return impl_->averager.step_without_synchronize(impl_->update, closure);
}

}  // namespace halay
