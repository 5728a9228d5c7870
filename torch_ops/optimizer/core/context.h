#pragma once

#include <halay/torch/optimizer.h>

#include "torch_ops/ops/core/call.h"

namespace halay::detail {

/// What the parts of one distributed optimizer need to know. Only
/// `options.backward_passes_per_step` changes.
struct OptimizerContext {
  /// Throws InvalidArgument for options that make no sense.
  explicit OptimizerContext(const OptimizerOptions& given);

  /// Throws InvalidArgument for a bad number.
  void set_passes(std::optional<int> passes);

  /// The name of one of this optimizer's ops.
  std::string op_name(std::string_view stem) const { return std::string(stem) + suffix; }

  /// How gradients are reduced.
  AllreduceOptions reduction(std::string_view stem) const;

  /// The type in which a gradient of `type` travels.
  at::ScalarType wire_type(at::ScalarType type) const;

  const ProcessSet& set() const { return options.process_set; }

  /// Equal for optimizers that give the same results.
  std::uint64_t checksum() const;

  Runtime& runtime;
  OptimizerOptions options;  ///< Without the tensors of `groups`.
  /// Which of those each parameter is in. The addresses are never dereferenced.
  std::unordered_map<const void*, int> groups;
  int set_id;  ///< A set forgets its id when it is removed.
  int ranks;
  std::string suffix;
};

}  // namespace halay::detail
