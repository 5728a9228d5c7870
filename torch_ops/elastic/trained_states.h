#pragma once

#include <halay/torch/elastic.h>

#include <map>
#include <string>

#include "torch_ops/elastic/walks/walker.h"

namespace halay::detail {

/// What a State shows to run(), for as long as it lives.
struct StateView {
  Walk walk;  ///< Only for the State's own calls: a later one may outlast the objects.
  std::vector<std::shared_ptr<elastic::Handler>> handlers{};
};

/// Gives a newcomer what the job has trained in earlier calls of run(), and may read or train
/// again. It keeps nothing alive.
///
/// A state's objects are known to live only during its own call. So the newcomer loads the record
/// of a call as it skips it, which has all but the tensors' values. Tensors count their owners, so
/// those that still live can get their values later.
class TrainedStates {
 public:
  using View = std::shared_ptr<const StateView>;

  /// As CallOrder::call() gives it.
  using Call = std::pair<std::int64_t, std::int64_t>;

  /// This process's.
  static TrainedStates& get();

  /// A collective, at the start of a new round.
  void share_records(bool is_newcomer);

  /// Gives the state the values that it had after that call, apart from those of its tensors.
  void note_skipped(const View& state, Call call);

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

  /// The training function has returned.
  void note_finished(const View& state, Call call);

 private:
  using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

  struct Trained {
    std::weak_ptr<const StateView> state;
    // In the order of the walk, which all ranks share. One that a later call has had is left empty.
    std::vector<WeakTensor> tensors;
    bool is_held = false;  // It has the job's values.
  };
  using ByCall = std::map<Call, Trained>;

  ByCall others_than(const View& state) const;
  void add(const View& state, Call call, bool is_held);
  void forget_record(Call call);

  ByCall states_;                        // By their last calls.
  std::map<Call, std::string> records_;  // Also of states that are gone, as far as there is room.
  std::size_t record_bytes_ = 0;
  std::optional<Call> first_call_;
  bool is_behind_ = false;
};

}  // namespace halay::detail
