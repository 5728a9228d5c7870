#pragma once

#include "torch_ops/optimizer/core/agreement.h"
#include "torch_ops/optimizer/shard/state_share.h"
#include "torch_ops/optimizer/watch/parameter_list.h"

namespace halay::detail {

/// Which share this rank has of each parameter, and the optimizer's state in that form.
///
/// The user may load, clear or replace that state between two steps. So before each, the ranks
/// compare what they find, and cut whatever is whole.
class ShareTable {
 public:
  /// The arguments must outlive it.
  ShareTable(const OptimizerContext& context, OptimizerState& state)
      : context_(context), state_(state) {}

  /// All ranks that have not joined call it before an update, and all throw its errors. It gives a
  /// share to each parameter that any of them `wants` to update. While a rank is in join(), it
  /// makes the state whole instead, and returns false.
  bool prepare(std::span<const Parameter> parameters, const std::vector<bool>& wants);

  /// After prepare(): whether any rank wanted that parameter, and its share or null.
  bool is_updated(std::size_t position) const { return updated_[position]; }
  const std::shared_ptr<StateShare>& share(std::size_t position) const { return shares_[position]; }

  /// Whether a share has been replaced since the last call.
  bool take_change() { return std::exchange(has_changed_, false); }

  /// All ranks call these around the update, and before the op that ends the step.
  void begin() { window_->hide(); }
  void finish(std::span<const Parameter> parameters);

 private:
  using Entry = OptimizerState::Entry;

  std::vector<Entry> read(std::span<const Parameter> parameters) const;
  void follow(std::span<const Parameter> parameters);
  std::uint64_t form_of(const Entry& entry, std::size_t position, const at::Tensor& value) const;
  void refuse_options(const std::string& own) const;
  void compare_whole_states(std::span<const Parameter> parameters,
                            std::span<const Entry> entries) const;
  void mark_new_states(std::span<const Parameter> parameters, std::vector<Entry> entries,
                       const std::string& own);
  void divide(std::span<const Parameter> parameters, std::vector<std::size_t> positions);
  void set_share(std::size_t position, Division division);
  void show(std::span<const Parameter> parameters);

  const OptimizerContext& context_;
  OptimizerState& state_;
  std::shared_ptr<StateWindow> window_;
  std::uint64_t last_number_ = 0;
  bool has_changed_ = false;
  bool may_gain_state_ = false;

  // By position.
  std::vector<std::shared_ptr<const GradientWatcher>> watchers_;
  std::vector<std::shared_ptr<StateShare>> shares_;
  std::vector<bool> updated_;
};

}  // namespace halay::detail
