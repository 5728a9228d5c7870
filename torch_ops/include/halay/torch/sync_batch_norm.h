#pragma once

#include <halay/process_set.h>
#include <torch/nn/modules/batchnorm.h>

namespace halay {

struct SyncBatchNormOptions {
  /// Layers share their ops' names, and pair in call order. Those that run at the same time on
  /// different threads need different names.
  std::string name{};
  /// A rank outside the set uses its own batch.
  ProcessSet process_set{};
};

/// Batch norm over the joint batch of all ranks, for inputs of two or more dimensions. Batches may
/// be uneven, or empty. It has the parameters and buffers of torch::nn::BatchNorm2d.
///
/// In training, or without running statistics, forward and backward are each a blocking collective
/// that all members must reach. The gradients of the weight and the bias stay this rank's own, for
/// the optimizer to average. It has no second derivative.
class SyncBatchNormImpl : public torch::nn::BatchNormImplBase<1, SyncBatchNormImpl> {
 public:
  explicit SyncBatchNormImpl(const torch::nn::BatchNormOptions& options,
                             SyncBatchNormOptions sync = {});

  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): as in all of LibTorch's modules.
  at::Tensor forward(const at::Tensor& input);
  void pretty_print(std::ostream& stream) const override;

 protected:
  void _check_input_dim(const at::Tensor& input) override;

 private:
  SyncBatchNormOptions sync_;
};

class SyncBatchNorm : public torch::nn::ModuleHolder<SyncBatchNormImpl> {
 public:
  using ModuleHolder::ModuleHolder;
  using Impl = SyncBatchNormImpl;

  /// So that the second argument can be written in braces.
  SyncBatchNorm(const torch::nn::BatchNormOptions& options, const SyncBatchNormOptions& sync)
      : ModuleHolder(std::make_shared<SyncBatchNormImpl>(options, sync)) {}
};

}  // namespace halay
