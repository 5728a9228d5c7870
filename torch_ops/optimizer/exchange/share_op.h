#pragma once

#include "torch_ops/optimizer/core/context.h"
#include "torch_ops/optimizer/exchange/division.h"

namespace halay::detail {

/// One reduce-scatter or allgather of several divided tensors of one type, which reads and writes
/// them where they lie. It holds their memory and names, so it may be left behind.
class ShareOp {
 public:
  /// `call` is a ReducescatterBlocks or an AllgatherBlocks, with its name and options.
  ShareOp(Call call, int members, at::ScalarType type, at::Device device);

  bool takes(at::ScalarType type, at::Device device) const {
    return type == type_ && device == device_;
  }

  /// Reduces `whole`, which must fit and stays as it is, into the share.
  void add_gradient(const std::string& name, const at::Tensor& whole, GradientShare& share);

  /// Gives `whole`, which must fit, the other members' shares.
  void add_weights(const std::string& name, const at::Tensor& whole, const Division& division);

  /// At most once. `early` is during backward, when others may have no reason to follow.
  Work submit(Runtime& runtime, bool early);

  at::Device device() const { return device_; }

 private:
  struct Held;

  // Returns the tensor's row of blocks.
  std::span<Block> add(const std::string& name, const at::Tensor& whole, const Division& division);

  Call call_;
  at::ScalarType type_;
  at::Device device_;
  std::shared_ptr<Held> held_;
};

/// Tensors of any types and devices, in one ShareOp for each.
class ShareOps {
 public:
  /// `context` must outlive it.
  ShareOps(const OptimizerContext& context, Call call)
      : context_(context), call_(std::move(call)) {}

  ShareOp& op_for(const at::Tensor& whole);

  /// Returns when no op uses a tensor any more, and then throws the first error.
  void run();

 private:
  const OptimizerContext& context_;
  Call call_;
  std::vector<ShareOp> ops_;
};

/// A gradient that may be sparse or missing, as a ShareOp can read it.
at::Tensor gradient_in_order(const at::Tensor& gradient, const Division& division,
                             at::ScalarType type, at::Device device);

}  // namespace halay::detail
