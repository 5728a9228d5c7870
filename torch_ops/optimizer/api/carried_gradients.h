#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <memory>
#include <vector>

#include "torch_ops/optimizer/watch/gradient_watcher.h"

namespace halay::detail {

/// Keeps the ranks' joint gradients beside a saved state, on all ranks, until its next save. These
/// are the gradients that are open at a save which is not put off: the one between two calls of
/// elastic::run, and a commit with gradients that a step may or may not use.
///
/// `parameters` are those of the state, in the same order on all ranks. Only for elastic jobs.
class CarriedGradients {
 public:
  struct Share {
    at::Tensor values;
    /// Each rank gets a mean back. A sum goes to rank 0 alone, since the ranks that will exchange
    /// it are not known before the function has made its optimizer or its process set.
    bool is_mean = true;
    int round = 0;  ///< The last in which the ranks' gradients held their parts of it.
  };
  using Gradients = std::map<std::weak_ptr<GradientWatcher>, Share, std::owner_less<>>;
  using Watchers = std::vector<std::weak_ptr<GradientWatcher>>;

  /// This process's.
  static CarriedGradients& get();

  /// Tells the parameters' watchers that they belong to a state.
  static Watchers watch(const std::vector<at::Tensor>& parameters);

  /// A collective. Gives those that the ranks agree to keep, with the open parts of all ranks.
  static Gradients gather(const std::vector<at::Tensor>& parameters,
                          Need (*need_of)(GradientWatcher& watcher));

  /// Those of other parameters stay, since they belong to another state.
  void replace(const Watchers& watchers, Gradients gradients);

  bool is_empty() const { return kept_.empty(); }

  /// Takes the place of elastic::finish().
  void finish_call(const std::vector<at::Tensor>& parameters);

  /// Forgets the gradients that the program has used or cleared since.
  void forget_closed();

  /// A collective, after each sync. In a new round, the gradients that rank 0 has kept come back.
  void put_back(const std::vector<at::Tensor>& parameters);

  /// The state has been saved after that sync.
  void note_resumed();

 private:
  Gradients kept_;
  // For a state that has yet to be saved. One without values takes the place of an outdated one.
  Gradients received_;
};

}  // namespace halay::detail
