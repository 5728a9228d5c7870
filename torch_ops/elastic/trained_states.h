#pragma once

#include <halay/torch/elastic.h>

#include <map>

#include "torch_ops/elastic/walks/walker.h"

namespace halay::detail {

/// What a State shows to later calls of run(), for as long as it lives.
struct StateView {
  Walk walk;
  std::function<void()> save;
  std::vector<std::shared_ptr<elastic::Handler>> handlers{};
  std::vector<std::weak_ptr<torch::nn::Module>> modules{};  ///< Those that a holder owns.
};

/// Gives a newcomer what the job has trained in earlier calls of run(), and may read or train
/// again. It keeps nothing alive.
///
/// A State's objects must outlive it, so a living one is sent whole. Of any other, only what counts
/// its owners is safe to touch: its parameters, its buffers and the modules of holders. The same
/// goes for one that has outlived such a module after all.
class TrainedStates {
 public:
  using View = std::shared_ptr<const StateView>;

  /// As CallOrder::call() gives it.
  using Call = std::pair<std::int64_t, std::int64_t>;

  /// This process's.
  static TrainedStates& get();

  void note_skipped(const View& state, Call call) { add(state, call, /*is_held=*/false); }

  /// A collective, before the sync. If rank 0 has joined after the state's last call and has never
  /// got it, it gets it from a rank that has. It throws InvalidUsage if the state has handlers.
  void agree_on_present(const View& state);

  /// Whether this rank is known to lack the present state, though it is no newcomer.
  bool is_behind() const { return is_behind_; }

  /// A collective, in a new round. Gives the tensors of the earlier states that all ranks have.
  /// Throws on a rank that lacks a state and cannot get it, and on no other.
  std::vector<at::Tensor> sync_earlier(const View& present);

  /// All that was sent has arrived.
  void note_resumed(const View& state, Call call);

 private:
  using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

  struct Trained {
    std::weak_ptr<const StateView> state;
    std::vector<std::weak_ptr<torch::nn::Module>> modules;
    std::vector<WeakTensor> tensors;  // The parameters and buffers that no later call has had.
    bool is_held = false;             // It has the job's values.

    View intact_state() const;
    std::vector<at::Tensor> living_tensors() const;
    void walk(Walker& walker) const;
  };
  using ByCall = std::map<Call, Trained>;

  ByCall others_than(const View& state) const;
  void add(const View& state, Call call, bool is_held);

  ByCall states_;  // By their last calls.
  std::optional<Call> first_call_;
  bool is_behind_ = false;
};

}  // namespace halay::detail
