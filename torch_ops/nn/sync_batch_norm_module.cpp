// The public module. It may be made before init(), so each pass uses the process-wide runtime of
// that moment.

#include <halay/torch/sync_batch_norm.h>

#include <sstream>

#include "support/text.h"
#include "torch_ops/nn/sync_batch_norm.h"

namespace halay {

SyncBatchNormImpl::SyncBatchNormImpl(const torch::nn::BatchNormOptions& options,
                                     SyncBatchNormOptions sync)
    : BatchNormImplBase(options), sync_(std::move(sync)) {
  if (sync_.name.empty()) sync_.name = "sync_batch_norm";
}

void SyncBatchNormImpl::_check_input_dim(const at::Tensor& input) {
  if (input.dim() >= 2 && input.size(1) == options.num_features()) return;
  throw Error(ErrorCode::InvalidArgument,
              concat("SyncBatchNorm needs an input of shape [N, ", options.num_features(),
                     ", ...], and got ", format_shape(input.sizes())));
}

at::Tensor SyncBatchNormImpl::forward(const at::Tensor& input) {
  const bool tracks = options.track_running_stats();
  const ProcessSet& set = sync_.process_set;
  if ((!is_training() && tracks) || !set.included() || set.size() == 1) {
    return BatchNormImplBase::forward(input);
  }
  _check_input_dim(input);
  return detail::sync_batch_norm(input,
                                 {weight, bias, running_mean, running_var, num_batches_tracked,
                                  options.momentum(), options.eps()},
                                 {halay::runtime, {sync_.name, set}});
}

void SyncBatchNormImpl::pretty_print(std::ostream& stream) const {
  std::ostringstream plain;
  BatchNormImplBase::pretty_print(plain);
  stream << "halay::SyncBatchNorm" << plain.view().substr(plain.view().find('('));
}

}  // namespace halay
