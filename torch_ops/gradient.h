#pragma once

#include <mutex>
#include <optional>

#include "torch_ops/launch.h"
#include "torch_ops/overlap.h"
#include "torch_ops/recipe.h"
#include "torch_ops/snapshot.h"

namespace halay::detail {

/// The averaging of one parameter's gradient, from backward to the next synchronize().
///
/// A hook sends a snapshot early, on the guess that this pass is the step's last. Nothing depends
/// on the guess: ranks compare their facts in synchronize(), and then fill in or repeat what is
/// needed. So they may differ in which parameters they use, and in how often they run backward.
/// An early average needs a second buffer, and one that waits for synchronize() is made in place.
/// Hooks run on autograd's threads, and the other members on the optimizer's.
class Gradient {
 public:
  /// What one rank knows about the gradient. Ranks combine these with OR.
  enum Fact : std::uint8_t {
    kPresent = 1,  ///< The parameter has a gradient,
    kFresh = 2,    ///< which is not known to be averaged yet.
    kSent = 4,     ///< An allreduce is in flight,
    kStale = 8,    ///< but the gradient has changed since it started.
    kEdited = 16,  ///< Something other than backward changed it.
    kTrainable = 32,
    kDense = 64,  ///< It is present, and not sparse.
  };
  /// The facts from this bit on are a sparse gradient's number of sparse dimensions.
  static constexpr int kSparseShift = 8;

  /// Optimizers that share a parameter share this too, under the first one's name and Overlap.
  /// One with another recipe takes the parameter over, and watch() then throws for the others.
  static std::shared_ptr<Gradient> of(const at::Tensor& parameter, std::string name,
                                      const std::shared_ptr<const Recipe>& recipe,
                                      std::shared_ptr<Overlap> overlap);

  Gradient(at::Tensor parameter, std::string name, std::shared_ptr<const Recipe> recipe,
           std::shared_ptr<Overlap> overlap);
  Gradient(const Gradient&) = delete;
  Gradient& operator=(const Gradient&) = delete;
  ~Gradient();

  const at::Tensor& parameter() const { return parameter_; }
  const std::string& name() const { return call_.name; }

  /// Hooks into backward, unless that is done or the parameter is frozen.
  void watch();

  /// In the next step, it waits for the others of a group, of which `missing` have yet to appear.
  void leave_with(std::shared_ptr<std::atomic<int>> missing);

  /// It leaves during that pass, or by default during the one that was the last step's last.
  void expect_passes(std::optional<int> passes);

  /// The ranks that take part in this step, and presumably in the next.
  void note_voters(int count);

  /// From now on, what the user writes is this rank's own gradient, and no edit of the result.
  void note_step();

  /// The gradient is about to be cleared on purpose.
  void forget();

  std::uint64_t facts();

  /// What send() would take its shape and dtype from.
  const at::Tensor& like() const { return is_dense() ? parameter_.grad() : parameter_; }
  at::ScalarType wire_type() const { return call_.wire_type(like().scalar_type()); }

  /// Starts an allreduce of the gradient as it is now, or of zeros, unless one is in flight.
  /// If it is `final`, its result may overwrite the gradient.
  void send(bool final);

  /// Instead of a final send(), if no rank has a dense gradient. `facts` are those of all.
  void send_sparse(std::uint64_t facts);

  /// Instead of a final send(): the buffer for the caller to average, in place, before finish().
  /// Its values lie as like()'s do, so all ranks need the same strides.
  Part as_part();

  /// Waits for the allreduce, if one is in flight, and throws its error.
  void wait();

  /// Ends the step. With `adopt`, the last allreduce's result becomes the gradient, which is
  /// sparse if the `facts` of all ranks say so.
  void finish(bool adopt, std::uint64_t facts);

 private:
  struct Hooks;
  /// Whether the gradient is a result that all ranks hold alike.
  enum class Reduced : std::uint8_t { No, UntilStep, UnlessWritten };

  bool is_dense() const {
    return parameter_.grad().defined() && parameter_.grad().layout() == at::kStrided;
  }
  bool is_compressed() const { return wire_type() != like().scalar_type(); }
  bool is_adopted() const;
  double copies() const;  // How often a result would count if it were reduced again.
  void drop_if_joined();
  void share_out(bool in_backward);
  at::Tensor filled(at::Tensor buffer) const;
  void send_copy();
  void before_accumulation();
  void after_accumulation();
  void send_early(const at::Tensor& gradient);
  bool may_overwrite() const;
  const at::Tensor& overwritten();
  void submit(const at::Tensor& like, Buffers buffers, const void* input, void* output);
  void submit_in_place(const at::Tensor& tensor);
  void take_over(c10::Storage average, Snapshot before);
  void assign(const at::Tensor& values);

  const at::Tensor parameter_;
  const std::shared_ptr<const Recipe> recipe_;
  const std::shared_ptr<Overlap> overlap_;
  std::unique_ptr<Hooks> hooks_;
  bool superseded_ = false;

  std::mutex mutex_;
  Call call_;  // Kept, since making one allocates. Its name never changes.
  int passes_ = 0;
  std::optional<int> fixed_passes_;
  int expected_passes_;  // The user's, or as many as in the step before.
  std::shared_ptr<std::atomic<int>> missing_in_group_;
  Snapshot snapshot_;  // As the last pass left it.
  std::optional<Work> work_;
  std::uint64_t joins_when_sent_ = 0;
  std::optional<HandleOf<at::Tensor>> sparse_work_;
  Reduced reduced_ = Reduced::No;
  std::uint32_t version_after_step_ = 0;
  Snapshot after_step_;
  int voters_;
  bool stale_ = false;
  bool edited_ = false;
  // The gradient as the last step left it. Weak, so that only its address stays taken.
  std::optional<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>> adopted_;
  c10::Storage average_;  // Where the last allreduce writes, unless that is the gradient itself.
  c10::Storage spare_;    // Memory for the next early result.
  at::Tensor stand_in_;   // Takes its place if it has another layout or type.
  std::size_t reserved_ = 0;  // From the Overlap.
};

}  // namespace halay::detail
