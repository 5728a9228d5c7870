#pragma once

#include <forward_list>
#include <torch/csrc/distributed/c10d/Types.hpp>

#include "torch_ops/c10d/extent.h"
#include "torch_ops/ops/core/call.h"
#include "torch_ops/ops/memory/pin.h"

namespace halay::dist {

struct Pinned {
  detail::Pin pin;
  bool is_written = false;
  at::Device device = at::kCPU;
};
using Pins = std::forward_list<Pinned>;
std::shared_ptr<Pins> make_pins();

/// A result that the runtime cannot write into the caller's tensor directly.
struct StagedResult {
  at::Tensor staged, target;
};

/// Turns the tensors of one call into a request's buffers. The runtime works in the caller's own
/// memory, unless a tensor is strided, needs converting or overlaps an output. All functions throw
/// InvalidArgument for a tensor that cannot take part.
class Operands {
 public:
  explicit Operands(Collective collective) : call(collective, "") {}

  /// First, for a reduction.
  void set_reduction(const c10d::ReduceOp& op);

  /// Adds a tensor of this one's dtype and shape to the signature. Until the next call, all tensors
  /// must have that dtype.
  void describe(const at::Tensor& tensor);

  /// Outputs come before the inputs that may overlap them.
  std::byte* write(const at::Tensor& tensor);

  /// It may overlap an output only by starting at `in_place`, and is copied otherwise.
  const std::byte* read(const at::Tensor& tensor, const void* in_place = nullptr);

  /// For an op that reads and writes one tensor.
  GroupBuffers update(const at::Tensor& tensor);

  /// Memory like the tensor's, whose values are dropped.
  std::byte* scratch(const at::Tensor& like);

  /// The tensor's bytes as they travel.
  std::size_t bytes_of(const at::Tensor& tensor) const {
    return tensor.numel() * at::elementSize(wire_type_);
  }

  /// The one element of a list that torch.distributed could fill for several devices.
  template <typename List>
  const auto& only(const List& list) const {
    if (list.size() != 1)
      refuse("it takes one tensor or list on each rank, and got " + std::to_string(list.size()));
    return list[0];
  }

  [[noreturn]] void refuse(const std::string& reason) const { detail::refuse(call, reason); }

  detail::Call call;
  at::Device device = at::kCPU;  ///< Of the caller's tensors.
  std::shared_ptr<Pins> pins = make_pins();
  std::vector<StagedResult> staged;

 private:
  void check(const at::Tensor& tensor) const;
  bool is_direct(const at::Tensor& tensor) const;
  at::Tensor empty_like(const at::Tensor& tensor) const;
  at::Tensor copy_of(const at::Tensor& tensor) const;
  std::byte* hold(const at::Tensor& tensor);

  bool is_described_ = false;
  at::ScalarType type_ = at::kFloat, wire_type_ = at::kFloat;
  at::Tensor factor_;  // Of PREMUL_SUM.
  Extents written_;
};

}  // namespace halay::dist
