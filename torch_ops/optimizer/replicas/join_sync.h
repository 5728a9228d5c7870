#pragma once

#include "torch_ops/optimizer/core/context.h"
#include "torch_ops/optimizer/watch/parameter_list.h"

namespace halay::detail {

/// While it lives, the end of each join() gives the ranks that joined early the weights and the
/// optimizer state of one that did not.
class JoinSync {
 public:
  using List = std::function<std::span<const Parameter>()>;

  /// `context` and `optimizer` must outlive it. `list` gives the present parameters.
  JoinSync(const OptimizerContext& context, LocalOptimizer& optimizer, List list);
  JoinSync(const JoinSync&) = delete;
  JoinSync& operator=(const JoinSync&) = delete;
  ~JoinSync();

  void count_vote() { ++votes_; }

  /// All ranks call it, also those without an optimizer.
  static void after_join(Runtime& joined);

 private:
  struct Registry;

  std::string key() const;
  void copy_from(int root);

  const OptimizerContext& context_;
  LocalOptimizer& optimizer_;
  List list_;
  std::shared_ptr<Registry> registry_;
  std::atomic<std::uint64_t> votes_ = 0;  // Since the last join.
};

}  // namespace halay::detail
