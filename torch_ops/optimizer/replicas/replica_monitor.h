#pragma once

#include "torch_ops/optimizer/core/agreement.h"
#include "torch_ops/optimizer/core/context.h"
#include "torch_ops/optimizer/replicas/drift.h"
#include "torch_ops/optimizer/replicas/weight_sample.h"
#include "torch_ops/optimizer/replicas/weight_writes.h"

namespace halay::detail {

/// Keeps checking that the ranks have the same weights, up to rounding.
///
/// The first vote compares checksums of all parameters. Each later one carries the hash of a small
/// sample. Only where hashes differ are values compared: first the sample's, then the parameter's.
class ReplicaMonitor {
 public:
  /// The arguments must outlive it.
  ReplicaMonitor(const OptimizerContext& context, const LocalOptimizer& optimizer)
      : context_(context), optimizer_(optimizer) {}

  /// A sharded update mixes the ranks' weights and gradients, which hides any difference. So if
  /// there is a doubt, the weights are compared first. All ranks call it, and all throw.
  void before_sharded_update(std::span<const Parameter> parameters, bool has_whole_gradients);

  /// The update is the best time for a sample, since a GPU has a step to deliver it.
  void after_update(std::span<const Parameter> parameters);

  /// If the weights `may_be_moved` on purpose, as by SAM, the first difference is looked at again
  /// at the next vote, as it stands after the step.
  void add_to(Vote& vote, std::span<const Parameter> parameters, bool may_be_moved);

  /// Takes its words from the vote. All ranks then call judge(), which throws Mismatch on all.
  void take_from(Vote& vote, bool restructured);
  void judge(std::span<const Parameter> parameters);

  /// The part of the vote that asks for a comparison before a sharded update. A vote that comes
  /// between the last one and the update has it alone.
  void add_writes_to(Vote& vote, std::span<const Parameter> parameters);
  void take_writes_from(Vote& vote);

 private:
  enum class Check : std::uint8_t { None, Sample, All };

  void note_voters(const Vote& vote);
  void take_sample(std::span<const Parameter> parameters);
  std::optional<Drift> compare_all(std::span<const Parameter> parameters);
  std::optional<Drift> compare_sample(std::span<const Parameter> parameters);
  void compare_gradients(std::span<const Parameter> parameters) const;
  std::optional<Drift> compare_weights(std::span<const Parameter> parameters, std::size_t position,
                                       const at::Tensor& values);
  std::optional<Drift> compare(const Parameter& parameter, const at::Tensor& values,
                               double& magnitude, std::span<const double> magnitudes) const;
  std::string likely_cause() const;

  const OptimizerContext& context_;
  const LocalOptimizer& optimizer_;
  WeightSample sample_;
  WeightSample gradients_{WeightSample::Of::Gradients};  // These two are for a sharded update.
  WeightWrites writes_;
  std::vector<double> magnitudes_;        // The largest that each parameter has been seen to have.
  std::vector<std::uint64_t> checksums_;  // After the last step, if all are to be compared.
  bool wants_all_ = true;
  bool has_agreed_ = false;

  // These are the same on all ranks that vote.
  Check due_ = Check::None;
  bool may_be_moved_ = false;
  bool has_seen_drift_ = false;
  bool has_gradients_ = false;
  bool were_written_ = false;  // On any rank, since the last sharded update.
  std::vector<int> voters_;
  std::uint64_t round_ = 0;
  int cooldown_ = 0;  // Votes until differing samples are compared again.
  std::uint64_t joins_ = 0;
};

}  // namespace halay::detail
