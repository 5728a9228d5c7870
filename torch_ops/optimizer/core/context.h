#pragma once

#include <halay/torch/optimizer.h>

#include <algorithm>
#include <optional>
#include <unordered_map>

#include "torch_ops/ops/core/call.h"
#include "torch_ops/optimizer/core/local_optimizer.h"

namespace halay::detail {

class LowRankState;

/// The options of a distributed optimizer, which hold for any runtime.
struct OptimizerSettings {
  /// Throws InvalidArgument for options that make no sense.
  OptimizerSettings(const OptimizerOptions& given);  // NOLINT(google-explicit-constructor)

  /// Throws InvalidArgument for a bad number.
  void set_passes(std::optional<int> passes);

  OptimizerOptions options;  ///< Without the tensors of `groups`.
  /// Which of those each parameter is in. The addresses are never dereferenced.
  std::unordered_map<const void*, int> groups;
  /// For PowerSGD. Whoever makes an Averager sets it.
  std::shared_ptr<LowRankState> low_rank;
};

/// When an optimizer gets the number that tells its ops from those of others with its name.
enum class Numbering : std::uint8_t {
  AtOnce,       ///< Ranks make the same optimizers in the same order.
  AtFirstVote,  ///< They differ in their past, and agree only in which optimizers they step.
};

/// What the parts of one distributed optimizer need to know. Only
/// `options.backward_passes_per_step` changes, and `suffix` in take_number().
struct OptimizerContext : OptimizerSettings {
  /// `runtime` must outlive its use. Throws InvalidArgument if the process set has been removed.
  OptimizerContext(Runtime& runtime, const OptimizerSettings& settings,
                   const LocalOptimizer& optimizer, Numbering numbering);

  /// Gives `suffix` the value for the next vote. False if it has that already.
  bool take_number();

  /// Whether the runtime and the process set still take ops.
  bool is_live() const { return live_set.id() >= 0 && runtime.running(); }

  /// The name of an op that may come before the first vote. Thread-safe.
  std::string early_op_name(std::string_view stem) const {
    return std::string(stem) + first_suffix;
  }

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
  std::uint64_t job;         ///< Above 0, and different for each runtime of this process.
  ProcessSet live_set;       ///< set(), as that runtime has it.
  int set_id;                ///< A set forgets its id when it is removed.
  std::vector<int> members;  ///< Of the set, in rising order.
  int ranks;                 ///< How many those are.
  std::string suffix;
  std::string first_suffix;  ///< What `suffix` was at the start.
  Numbering numbering;
  std::optional<std::uint64_t> numbered_after;  ///< So many joins.
};

}  // namespace halay::detail
