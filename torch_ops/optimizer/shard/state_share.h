#pragma once

// The shares of an optimizer's state, and how one rank alone puts them together.

#include "torch_ops/optimizer/core/exposed.h"
#include "torch_ops/optimizer/exchange/division.h"
#include "torch_ops/optimizer/shard/optimizer_state.h"

namespace halay::detail {

/// What this rank shows the others of its state: the tensors as the last update has left them.
///
/// No rank can update again without all others, so a rank that is between two steps reads the
/// state of one step everywhere. Loading or clearing a state leaves these tensors as they are. If
/// the user writes to them, only a rank that has written to its own may read them.
class StateWindow {
 public:
  using Shown = std::unordered_map<std::uint64_t, StateFields>;  ///< By the shares' numbers.

  /// All members make theirs at the same point.
  explicit StateWindow(const OptimizerContext& context);

  /// All members call it equally often, each before the op that ends its step.
  void show(Shown shown);

  /// The tensors are about to be written, so nobody may read them until the next show().
  void hide();

  /// Throws unless a share's present `fields` have the values of those that are shown.
  void require_shown(std::uint64_t number, const StateFields& fields) const;

  /// The fields of each member that has a part, on the CPU, and whether each is on a GPU there.
  using Fetched = std::vector<std::tuple<std::string, at::Tensor, bool>>;
  std::vector<Fetched> fetch(std::uint64_t number, const Division& division) const;

 private:
  struct Table;

  std::vector<int> ranks_;
  std::shared_ptr<Table> table_;
  Exposed exposed_;
};

/// This rank's share of one parameter's state. It is of use also after its optimizer's end.
class StateShare {
 public:
  StateShare(Division division, std::shared_ptr<const StateWindow> window, std::uint64_t number)
      : gradient_(std::make_shared<GradientShare>(std::move(division))),
        window_(std::move(window)),
        number_(number) {}

  const Division& division() const { return gradient_->division; }
  const std::shared_ptr<GradientShare>& gradient() const { return gradient_; }
  std::uint64_t number() const { return number_; }

  /// Whether any of these has more than this rank's part.
  bool needs_cut(const StateFields& fields) const;

  /// This rank's part of a whole state, for a parameter on `device`. A rank without a part has
  /// empty tensors, so that it can make the same edits as the others.
  StateFields cut(const StateFields& whole, at::Device device) const;

  /// The state of the plain optimizer, in new tensors. Those that belong on a GPU go to `device`.
  /// Only this rank calls it, with the fields that it has. Throws if the other ranks' shares cannot
  /// be read.
  StateFields whole(const StateFields& own, at::Device device) const;

 private:
  std::shared_ptr<GradientShare> gradient_;
  std::shared_ptr<const StateWindow> window_;
  std::uint64_t number_;
};

/// Replaces each share of these parameters' state by the whole. Only this rank calls it.
void make_whole(OptimizerState& state, std::span<const at::Tensor* const> parameters);

}  // namespace halay::detail
