#pragma once

// Making the ranks' copies of a model the same, and checking that they are. All members of the
// process set must make each call.

#include <halay/torch/collectives.h>

#include <concepts>

namespace torch {
template <typename Key, typename Value>
class OrderedDict;
namespace nn {
class Module;
}
namespace optim {
class Optimizer;
}
}  // namespace torch

namespace halay {

using NamedTensors = torch::OrderedDict<std::string, at::Tensor>;

/// A module holder, such as torch::nn::Linear, or a pointer to a module.
template <typename T>
concept ModulePointer = requires(const T& pointer) {
  { *pointer } -> std::convertible_to<const torch::nn::Module&>;
};

/// Gives every rank the root's parameters and buffers, in place. Throws Mismatch if the models
/// differ in a shape or dtype, and InvalidArgument, before anything is sent, for a tensor that
/// cannot be.
void broadcast_parameters(const torch::nn::Module& module, int root = 0,
                          const BroadcastOptions& options = {});
void broadcast_parameters(const NamedTensors& tensors, int root = 0,
                          const BroadcastOptions& options = {});
void broadcast_parameters(const ModulePointer auto& module, int root = 0,
                          const BroadcastOptions& options = {}) {
  broadcast_parameters(*module, root, options);
}

/// Gives every rank the root's optimizer state and options, and takes no step. It works for any
/// optimizer that has save() and load(), as all of LibTorch's do. Throws Mismatch if the optimizers
/// differ in their type or parameters, and InvalidArgument if the root's cannot be saved.
void broadcast_optimizer_state(torch::optim::Optimizer& optimizer, int root = 0,
                               const BroadcastOptions& options = {});

struct ReplicaOptions {
  std::string name{};
  ProcessSet process_set{};
};

/// Throws Mismatch on all ranks, with the first parameter that differs and who has what, unless all
/// have the same bits. Buffers, which may rightly differ, are left out. It waits for a GPU.
void check_replicas(const torch::nn::Module& module, const ReplicaOptions& options = {});
void check_replicas(const NamedTensors& tensors, const ReplicaOptions& options = {});
void check_replicas(const ModulePointer auto& module, const ReplicaOptions& options = {}) {
  check_replicas(*module, options);
}

}  // namespace halay
