#pragma once

#include <halay/torch/optimizer.h>

#include "torch_ops/call.h"

namespace halay::detail {

/// How an optimizer's gradients are reduced.
struct Recipe {
  /// Throws InvalidArgument for options that make no sense.
  explicit Recipe(const OptimizerOptions& options);

  AllreduceOptions named(std::string name) const {
    AllreduceOptions options = reduction;
    options.name = std::move(name);
    return options;
  }

  void set_passes(std::optional<int> count);

  /// Equal for recipes that give the same results.
  std::uint64_t checksum() const;

  AllreduceOptions reduction;
  int set;  ///< The id of its process set, which that forgets when it is removed.
  int ranks;
  bool sparse_as_dense;
  bool edits_between_passes;
  std::optional<int> passes;
};

}  // namespace halay::detail
