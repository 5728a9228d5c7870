#pragma once

#include <halay/torch/optimizer.h>

#include <algorithm>

#include "torch_ops/ops/core/call.h"

namespace halay::detail {

/// What the parts of one distributed optimizer need to know. Only
/// `options.backward_passes_per_step` changes.
struct OptimizerContext {
  /// `runtime` must outlive it. Throws InvalidArgument for options that make no sense.
  OptimizerContext(Runtime& runtime, const OptimizerOptions& given);

  /// Throws InvalidArgument for a bad number.
  void set_passes(std::optional<int> passes);

  /// The name of one of this optimizer's ops.
  std::string op_name(std::string_view stem) const { return std::string(stem) + suffix; }

  /// How gradients are reduced.
  AllreduceOptions reduction(std::string_view stem) const;

  /// The type in which a gradient of `type` travels.
  at::ScalarType wire_type(at::ScalarType type) const;

  /// For the options of ops. Ask it only for its id: the other queries of a default set would go to
  /// the process-wide runtime.
  const ProcessSet& set() const { return options.process_set; }

  /// This rank in the job.
  int rank() const { return runtime.place().rank; }
  bool is_member() const { return std::ranges::binary_search(members, rank()); }

  /// Equal for optimizers that give the same results.
  std::uint64_t checksum() const;

  Runtime& runtime;
  OptimizerOptions options;  ///< Without the tensors of `groups`.
  /// Which of those each parameter is in. The addresses are never dereferenced.
  std::unordered_map<const void*, int> groups;
  int set_id;                ///< A set forgets its id when it is removed.
  std::vector<int> members;  ///< Of the set, in rising order.
  int ranks;                 ///< How many those are.
  std::string suffix;
};

}  // namespace halay::detail
