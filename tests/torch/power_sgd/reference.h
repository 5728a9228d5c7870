#pragma once

#include <torch/torch.h>

namespace halay::test {

/// Algorithms 1 and 2 of arXiv 1905.13727 for one matrix, with all ranks in one process.
class PowerSgdReference {
 public:
  PowerSgdReference(std::int64_t rows, std::int64_t columns, int rank, int ranks)
      : errors_(ranks, torch::zeros({rows, columns}, torch::kDouble)),
        // Any start would do, so it takes Halay's.
        right_(torch::randn({columns, rank}, at::make_generator<at::CPUGeneratorImpl>(columns),
                            torch::kDouble)) {}

  /// The sum of the ranks' gradients, as it arrives. That of a rank which has joined is undefined.
  torch::Tensor step(const std::vector<torch::Tensor>& gradients) {
    torch::Tensor sum = torch::zeros_like(errors_[0]);
    for (std::size_t r = 0; r < errors_.size(); ++r) {
      if (!gradients[r].defined()) continue;
      errors_[r] = errors_[r] + gradients[r].reshape(sum.sizes());
      sum += errors_[r];
    }
    const torch::Tensor left = std::get<0>(torch::linalg_qr(sum.mm(right_)));
    right_ = sum.t().mm(left);
    for (std::size_t r = 0; r < errors_.size(); ++r) {
      if (gradients[r].defined()) errors_[r] = errors_[r] - left.mm(left.t().mm(errors_[r]));
    }
    return left.mm(right_.t());
  }

 private:
  std::vector<torch::Tensor> errors_;
  torch::Tensor right_;
};

}  // namespace halay::test
