#pragma once

#include "torch_ops/ops/core/first_error.h"
#include "torch_ops/optimizer/exchange/layout.h"

namespace halay::detail {

/// Reduces the gradients that no bucket carries, after the vote. Dense ones are reduced where they
/// lie, as the parts of a few ops. All ranks add the same parameters in the same order. Autograd
/// must be off.
class LateReduction {
 public:
  /// The arguments must outlive it. Errors go to `error`, and leave the other ops running.
  LateReduction(const OptimizerContext& context, const Layout& layout,
                std::span<const Parameter> parameters, FirstError& error);

  /// Reads the gradient if it needs a copy, and may start an op. Call its watcher's
  /// begin_exchange() first.
  void add(std::size_t position);

  /// Starts the remaining ops. Gradients that were not added may be written afterwards.
  void send();

  /// Returns when no op uses a gradient any more. Writes the results, unless there was an error.
  void finish();

 private:
  struct PendingOp {
    Call call;
    std::size_t bytes = 0;
  };

  bool shares_memory(const at::Tensor& gradient);
  void add_dense(std::size_t position);
  void add_part(const Parameter& parameter, const at::Tensor& values);
  void add_sparse(const Parameter& parameter);
  void submit(PendingOp& op);

  const OptimizerContext& context_;
  const Layout& layout_;
  std::span<const Parameter> parameters_;
  FirstError& error_;

  /// Where the gradients that are due begin and end, in the order of their addresses.
  std::optional<std::vector<std::pair<const std::byte*, const std::byte*>>> ranges_;
  std::vector<PendingOp> pending_;             // One for each dtype and device.
  std::vector<std::pair<Work, void*>> works_;  // With the stream that is to wait.
  std::vector<std::pair<const Parameter*, at::Tensor>> copies_;
  std::vector<Handle> mismatched_;
  std::vector<std::pair<const Parameter*, HandleOf<at::Tensor>>> sparse_;
};

}  // namespace halay::detail
