#pragma once

#include <c10/core/Stream.h>

#include "torch_ops/optimizer/exchange/division.h"
#include "torch_ops/optimizer/exchange/layout.h"

namespace halay::detail {

/// Gradients of one type that are copied into one lasting buffer, and reduced there as one op.
/// A bucket that scatters has no buffer: its op reads the gradients, and writes only their shares.
///
/// Between two votes a rank submits that op at most once. If any rank has, every other rank either
/// sends the bucket too or cancels it. Not thread-safe, and autograd must be off.
class Bucket {
 public:
  /// The place of one gradient.
  struct Slot {
    std::size_t position;  ///< Of its parameter, when the layout was made.
    std::shared_ptr<const GradientWatcher> watcher;
    at::DimVector strides;
    std::int64_t offset;
    std::shared_ptr<GradientShare> target;  ///< If the bucket scatters.
    at::Tensor view{};           ///< Of the buffer, or else the values that the op is to read.
    std::uint64_t revision = 0;  ///< Of the values that it has, or 0.
    bool arrived = false;        ///< From a hook, since the last vote.
    int missed = 0;              ///< For how many votes in a row it had not arrived.
  };

  /// `context` must outlive it. The memory is allocated at the first use. It scatters if there are
  /// `targets`.
  Bucket(const OptimizerContext& context, const Layout& layout, std::size_t number,
         std::span<const Parameter> parameters, at::ScalarType wire_type,
         const GradientShares& targets);

  std::span<Slot> slots() { return slots_; }
  bool is_on_gpu() const { return device_.is_cuda(); }
  bool is_sent() const { return work_.has_value(); }

  /// From a hook: copies the gradient if it fits, and sends the bucket if it waits for no other.
  void offer(Slot& slot, const at::Tensor& gradient, std::uint64_t revision);

  /// Copies a gradient that may be sparse or missing, unless the slot has that revision.
  void fill(Slot& slot, const at::Tensor& gradient, std::uint64_t revision);

  /// Empty slots go as zeros. `early` is during backward, when others may have no reason to follow.
  void send(bool early);

  /// Unless it is sent, ends the op of the ranks that have sent it, without moving any data.
  void cancel();

  /// Waits for the op and throws its error. Then the slots hold the results.
  void wait();

  /// Makes it ready for the next backward pass. An op that has not been waited for is left behind.
  void reset();

  /// Gives the memory back until the next use.
  void release();

 private:
  struct Contents;

  bool scatters() const { return slots_.front().target != nullptr; }
  void scatter(bool early);
  void allocate();
  void follow_last_stream();

  const OptimizerContext& context_;
  at::Device device_;
  at::ScalarType wire_type_;
  std::vector<Slot> slots_;
  std::shared_ptr<const Contents> contents_;
  Call call_;
  at::Tensor scale_;  // Defined if the copies into the slots do the Average's division.
  at::Tensor buffer_;
  std::optional<c10::Stream> last_stream_;
  std::optional<Work> work_;
  std::ptrdiff_t awaited_ = 0;  // Slots that a hook has yet to fill before it leaves.
};

}  // namespace halay::detail
