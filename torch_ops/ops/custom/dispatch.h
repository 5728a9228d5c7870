#pragma once

// The collectives as LibTorch's dispatcher sees them. One description of an op gives its schema,
// and takes its arguments to and from a stack, so all ops share their kernels.
//
// A schema cannot carry a Runtime, so the custom ops and their gradients use the process-wide one.

#include <ATen/core/stack.h>
#include <torch/library.h>

#include "torch_ops/ops/core/launch.h"

namespace halay::dispatch {

using Tensors = std::vector<at::Tensor>;

struct Op {
  Collective collective;
  bool grouped = false;
  bool in_place = false;
  bool async = false;

  std::string name() const;
  std::string schema() const;

  /// Calls the blocking op through the dispatcher. It returns nothing if it works in place, and an
  /// alltoall also gives the received splits.
  Tensors operator()(const detail::Call& call, at::TensorList inputs) const;
};

std::span<const Op> all_ops();

/// What a kernel does. An async op's returns its handle as one IValue, and a blocking op's returns
/// Tensors.
using Kernel = c10::IValue (*)(const Op& op, detail::Call& call, const Tensors& inputs);

torch::CppFunction make_kernel(const Op& op, Kernel kernel);

/// The results of a blocking op as its operator() returns them.
Tensors outputs_of(const Op& op, const Handle& handle);

/// Throws InvalidArgument for a number that stands for none.
ReduceOp to_reduce_op(std::int64_t number);

/// The process-wide runtime's set with that id.
ProcessSet to_process_set(std::int64_t id);

}  // namespace halay::dispatch
