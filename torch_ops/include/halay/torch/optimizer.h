#pragma once

#include <halay/torch/replicas.h>

#include <functional>
#include <optional>

namespace torch::serialize {
class InputArchive;
class OutputArchive;
}  // namespace torch::serialize

namespace halay {

/// All ranks need the same, except for `check_replicas`, which any rank can turn off, and for
/// `backward_passes_per_step`, the groups and `overlap_bytes`, which only decide when gradients
/// leave.
struct OptimizerOptions {
  /// Tells this optimizer's ops from those of others, also in halay-report. Without it, ranks must
  /// construct their optimizers in the same order.
  std::string name{};
  /// Average or Sum of the gradients. With Adasum, each rank steps with its own gradients, and the
  /// changes of the weights are combined.
  ReduceOp op = Average;
  Compression compression = Compression::None;
  /// Gradients leave during this pass. By default, during the one that was the last step's last.
  /// Any number of passes is right either way, and nothing divides by it.
  std::optional<int> backward_passes_per_step{};
  /// For an Average: divides each rank's gradient by this, and multiplies the result.
  double gradient_predivide_factor = 1;
  /// Gradients that wait for each other in backward, and leave together: that many runs of the
  /// trainable parameters, or else these lists.
  int num_groups = 0;
  std::vector<std::vector<at::Tensor>> groups{};
  /// Sparse gradients travel as dense ones, and are made sparse again.
  bool sparse_as_dense = false;
  /// A rank outside the set steps by itself.
  ProcessSet process_set{};
  /// Steps throw Mismatch if the ranks' weights have parted by more than rounding explains, and
  /// join() brings the ranks that joined early up to date.
  bool check_replicas = true;
  /// The most bytes of gradients that leave during backward, for which they are copied into
  /// buckets. The others are averaged in place, in synchronize(). By default all leave early
  /// between hosts and on GPUs. On the CPUs of one host 48 MiB do, for all optimizers together, and
  /// none while backward keeps every core busy.
  std::optional<std::size_t> overlap_bytes{};
  /// Until the pass of `backward_passes_per_step`, a rank may edit its own gradients, as in
  /// Horovod.
  bool edits_between_passes = false;
  /// Each rank updates only its share of the weights, and keeps only that share's state. For SGD,
  /// Adam, AdamW, RMSprop and Adagrad. Checkpoints are whole, and any rank can save one alone.
  bool sharded = false;
};

/// Makes an optimizer step with the average of all ranks' gradients. Gradients start on their
/// way during backward, wherever that hides their cost. The optimizer is borrowed and must outlive
/// this object. Schedulers go on using it directly, and torch::save() takes this object.
/// halay::Distributed is both in one.
///
/// Until synchronize() or step(), `grad()` holds this rank's own gradient, and may be read. Further
/// backward passes accumulate. Any other edit, such as clipping, belongs after synchronize().
class DistributedOptimizer {
 public:
  using Closure = std::function<at::Tensor()>;

  /// The names show in errors and in the timeline. A parameter without one goes by its position.
  /// Throws InvalidArgument for options that make no sense.
  template <typename = void>  // So that GCC 12 takes `{.overlap_bytes = 0}` for the other one.
  DistributedOptimizer(torch::optim::Optimizer& optimizer, const NamedTensors& named_parameters,
                       const OptimizerOptions& options = {})
      : DistributedOptimizer(&optimizer, named_parameters, options, nullptr) {}
  explicit DistributedOptimizer(torch::optim::Optimizer& optimizer,
                                const OptimizerOptions& options = {});
  DistributedOptimizer(DistributedOptimizer&&) noexcept;
  DistributedOptimizer& operator=(DistributedOptimizer&&) noexcept;
  ~DistributedOptimizer();

  /// Clears the gradients, also those that are on their way. Involves no other rank.
  void zero_grad(bool set_to_none = true);

  /// Replaces each gradient by the average, counting zero for a rank that has none. A parameter
  /// for which no rank has one keeps none. All ranks must call it. All throw InvalidUsage if any
  /// has edited a gradient since backward; the optimizer stays usable.
  void synchronize();

  /// The same, unless that has been done since the last backward pass. All ranks must call it.
  void ensure_synchronized();

  /// ensure_synchronized(), and then the optimizer's step. With a closure,
  /// the gradients and the loss are averaged after each call of it. All ranks must call it.
  at::Tensor step(const Closure& closure = nullptr);

  /// The optimizer's step with the gradients as they are. Involves no other rank, unless it is
  /// `sharded`: then all ranks must call it, after synchronize().
  at::Tensor step_without_synchronize(const Closure& closure = nullptr);

  /// Changes that option. Involves no other rank.
  void set_backward_passes_per_step(std::optional<int> passes);

  /// The optimizer's own checkpoint, and in it the state of Compression::power_sgd. They are what
  /// torch::save() and torch::load() call. Any rank may save alone.
  void save(torch::serialize::OutputArchive& archive) const;
  void load(torch::serialize::InputArchive& archive);

  /// The one that it borrows.
  torch::optim::Optimizer& optimizer() const;

 private:
  template <typename Base>
  friend class Distributed;

  // Takes the place of the optimizer's step(), if it is not empty.
  using Update = std::function<at::Tensor(const Closure&)>;

  DistributedOptimizer(torch::optim::Optimizer* optimizer, const NamedTensors& named_parameters,
                       const OptimizerOptions& options, Update update);
  void forget_gradients();
  void save_compression(torch::serialize::OutputArchive& archive) const;
  void load_compression(torch::serialize::InputArchive& archive);

  struct Impl;
  std::unique_ptr<Impl> impl_;
};

inline torch::serialize::OutputArchive& operator<<(torch::serialize::OutputArchive& archive,
                                                   const DistributedOptimizer& optimizer) {
  optimizer.save(archive);
  return archive;
}

inline torch::serialize::InputArchive& operator>>(torch::serialize::InputArchive& archive,
                                                  DistributedOptimizer& optimizer) {
  optimizer.load(archive);
  return archive;
}

inline void broadcast_optimizer_state(DistributedOptimizer& optimizer, int root = 0,
                                      const BroadcastOptions& options = {}) {
  broadcast_optimizer_state(optimizer.optimizer(), root, options);
}

}  // namespace halay
