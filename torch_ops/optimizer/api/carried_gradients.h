#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <memory>
#include <vector>

#include "torch_ops/optimizer/watch/gradient_watcher.h"

namespace halay::detail {

/// Keeps an accumulation that goes on from one call of elastic::run into the next. The save between
/// the two cannot be put off, so until the next commit, all ranks hold the ranks' joint gradients.
///
/// `parameters` are those of the state, in the same order on all ranks. Only for elastic jobs.
class CarriedGradients {
 public:
  struct Share {
    at::Tensor values;
    /// Each rank gets a mean back. A sum goes to rank 0 alone, since the ranks that will exchange
    /// it are not known before the function has made its optimizer or its process set.
    bool is_mean = true;
  };

  /// This process's.
  static CarriedGradients& get();

  /// Takes the place of elastic::finish().
  void finish_call(const std::vector<at::Tensor>& parameters);

  /// Forgets the gradients that the program has used or cleared since.
  void begin_call();

  /// A collective, after each sync. In a new round, the gradients that rank 0 has kept come back.
  void put_back(const std::vector<at::Tensor>& parameters);

  /// The state has been saved after that sync.
  void note_resumed();

  void note_commit() { kept_.clear(); }

 private:
  using Gradients = std::map<std::weak_ptr<GradientWatcher>, Share, std::owner_less<>>;

  Gradients kept_;
  Gradients received_;  // They belong to a state that has yet to be saved.
  int round_ = 0;       // The last in which the parameters had their parts of `kept_`.
};

}  // namespace halay::detail
