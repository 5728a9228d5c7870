// The collectives of torch.distributed, as the runtime's requests.

#include <halay/torch/process_group.h>
#include <halay/traits.h>

#include "support/text.h"
#include "torch_ops/c10d/communicator.h"

namespace halay {
namespace {

using c10d::OpType;
using dist::Communicator;
using dist::Operands;
using Result = ProcessGroupHalay::Result;
using TensorLists = ProcessGroupHalay::TensorLists;

constexpr dist::CallKind kAllreduce{OpType::ALLREDUCE, "halay:all_reduce"};

Communicator::Call call_of(Collective collective, dist::CallKind kind, at::TensorList inputs,
                           at::TensorList outputs, const auto& options) {
  return {collective, kind, inputs, outputs, options.timeout, options.asyncOp};
}

at::TensorList first_of(const TensorLists& lists) {
  return lists.empty() ? at::TensorList() : lists.front();
}

// Returns the root.
int set_root(Operands& operands, std::int64_t root, const Communicator& group) {
  if (root < 0 || root >= group.size())
    operands.refuse(concat("the root is ", root, ", in a group of ", group.size()));
  return operands.call.signature.root = static_cast<int>(root);
}

void require_one_each(const Operands& operands, std::size_t tensors, const Communicator& group) {
  if (std::cmp_equal(tensors, group.size())) return;
  operands.refuse(concat("its list has ", tensors, " tensors, for a group of ", group.size()));
}

void require_pairs(const Operands& operands, std::size_t inputs, std::size_t outputs) {
  if (inputs != outputs || inputs == 0)
    operands.refuse(concat("it has ", inputs, " inputs and ", outputs, " outputs"));
}

// `whole` must have `times` as many elements as `part`.
void require_elements(const Operands& operands, const at::Tensor& whole, const at::Tensor& part,
                      int times = 1) {
  if (whole.numel() == times * part.numel()) return;
  operands.refuse(concat("a tensor of shape ", format_shape(whole.sizes()), " must have ",
                         times * part.numel(), " elements, to go with ",
                         times == 1 ? "one" : concat(times), " of shape ",
                         format_shape(part.sizes())));
}

// Adds a block for each member.
std::span<Block> add_blocks(Operands& operands, const Communicator& group) {
  std::vector<Block>& blocks = operands.call.blocks;
  blocks.resize(blocks.size() + group.size());
  return std::span(blocks).last(group.size());
}

// For a list with a tensor for each member, whose shapes may differ.
void describe_list(Operands& operands, at::TensorList list, const Communicator& group) {
  require_one_each(operands, list.size(), group);
  operands.describe(list.front());
  if (std::ranges::all_of(
          list, [&](const at::Tensor& each) { return each.sizes() == list.front().sizes(); }))
    return;
  Signature& signature = operands.call.signature;
  if (!signature.group.empty())
    operands.refuse("in its coalesced form, all ranks' tensors must have one shape");
  signature.shape = {0};
  for (const at::Tensor& each : list)
    signature.shape[0] += signature.counts.emplace_back(each.numel());
}

void reduce_in_place(Operands& operands, at::TensorList tensors, const c10d::ReduceOp& op) {
  operands.set_reduction(op);
  if (tensors.empty()) operands.refuse("it needs at least one tensor");
  for (const at::Tensor& tensor : tensors) {
    operands.describe(tensor);
    operands.call.group.push_back(operands.update(tensor));
  }
  operands.call.input = operands.call.group.front().input;
  operands.call.output = operands.call.group.front().output;
  operands.call.group.erase(operands.call.group.begin());
}

void gather_into_list(Operands& operands, at::TensorList outputs, const at::Tensor& input,
                      const Communicator& group) {
  describe_list(operands, outputs, group);
  require_elements(operands, outputs[group.rank()], input);
  const std::span<Block> blocks = add_blocks(operands, group);
  for (int member = 0; member < group.size(); ++member)
    blocks[member].output = operands.write(outputs[member]);
  blocks[group.rank()].input = operands.read(input, blocks[group.rank()].output);
}

// Returns the blocks, which lack the input.
std::span<Block> gather_into_flat(Operands& operands, const at::Tensor& output,
                                  const at::Tensor& input, const Communicator& group) {
  require_elements(operands, output, input, group.size());
  const std::span<Block> blocks = add_blocks(operands, group);
  std::byte* memory = operands.write(output);
  for (int member = 0; member < group.size(); ++member)
    blocks[member].output = memory + member * operands.bytes_of(input);
  return blocks;
}

Result allgather_flat(Communicator& group, const Communicator::Call& call) {
  return group.launch(call, [&](Operands& operands) {
    require_pairs(operands, call.inputs.size(), call.outputs.size());
    for (std::size_t i = 0; i < call.inputs.size(); ++i) {
      operands.describe(call.inputs[i]);
      Block& own = gather_into_flat(operands, call.outputs[i], call.inputs[i], group)[group.rank()];
      own.input = operands.read(call.inputs[i], own.output);
    }
  });
}

Result reduce_scatter_flat(Communicator& group, const Communicator::Call& call,
                           const c10d::ReduceOp& op) {
  return group.launch(call, [&](Operands& operands) {
    operands.set_reduction(op);
    require_pairs(operands, call.inputs.size(), call.outputs.size());
    for (std::size_t i = 0; i < call.inputs.size(); ++i) {
      operands.describe(call.outputs[i]);
      require_elements(operands, call.inputs[i], call.outputs[i], group.size());
      const std::size_t bytes = operands.bytes_of(call.outputs[i]);
      std::byte* output = operands.write(call.outputs[i]);
      const auto* start = static_cast<const std::byte*>(call.inputs[i].const_data_ptr());
      const std::byte* input =
          operands.read(call.inputs[i], start + group.rank() * bytes == output ? start : nullptr);
      const std::span<Block> blocks = add_blocks(operands, group);
      for (int member = 0; member < group.size(); ++member)
        blocks[member].input = input + member * bytes;
      blocks[group.rank()].output = output;
    }
  });
}

// Appends how many of the tensor's elements belong to each member.
void split_elements(Operands& operands, const at::Tensor& tensor,
                    const std::vector<std::int64_t>& splits, const Communicator& group) {
  const std::int64_t rows = tensor.dim() == 0 ? 1 : tensor.size(0);
  std::int64_t left = rows;
  if (!splits.empty() && std::ssize(splits) != group.size())
    operands.refuse(concat("there are ", splits.size(), " splits for ", group.size(), " ranks"));
  for (int member = 0; member < group.size() && left >= 0; ++member) {
    const std::int64_t own = splits.empty() ? rows / group.size() : splits[member];
    left = own < 0 ? -1 : left - own;
    if (left >= 0)
      operands.call.block_counts.push_back(own == 0 ? 0 : own * (tensor.numel() / rows));
  }
  if (left == 0) return;
  operands.refuse(
      splits.empty()
          ? concat(rows, " rows do not divide among ", group.size(), " ranks; give splits")
          : concat("the splits must not be negative, and must add up to the tensor's ", rows,
                   " rows"));
}

}  // namespace

Result ProcessGroupHalay::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
  const auto group = current();
  return group->launch(
      call_of(Collective::Broadcast, {OpType::BROADCAST, "halay:broadcast"}, {}, tensors, options),
      [&](Operands& operands) {
        const at::Tensor& tensor = operands.only(tensors);
        operands.describe(tensor);
        if (set_root(operands, options.rootRank, *group) != rank_) {
          operands.call.output = operands.write(tensor);
          return;
        }
        // An output that equals the input is never written.
        operands.call.input = operands.call.output = const_cast<std::byte*>(operands.read(tensor));
      });
}

Result ProcessGroupHalay::allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) {
  const auto group = current();
  const Communicator::Call call = call_of(Collective::Allreduce, kAllreduce, {}, tensors, options);
  if (tensors.size() == 1 && tensors[0].defined() && tensors[0].is_sparse())
    return group->launch_sparse_allreduce(call, options.reduceOp);
  return group->launch(call, [&](Operands& operands) {
    const at::Tensor& tensor = operands.only(tensors);
    operands.set_reduction(options.reduceOp);
    operands.describe(tensor);
    const GroupBuffers buffers = operands.update(tensor);
    operands.call.input = buffers.input;
    operands.call.output = buffers.output;
  });
}

Result ProcessGroupHalay::allreduce_sparse(Tensors& tensors,
                                           const c10d::AllreduceOptions& options) {
  return allreduce(tensors, options);
}

Result ProcessGroupHalay::allreduce_coalesced(Tensors& tensors,
                                              const c10d::AllreduceCoalescedOptions& options) {
  return current()->launch(
      call_of(Collective::Allreduce, {OpType::ALLREDUCE_COALESCED, kAllreduce.title}, {}, tensors,
              options),
      [&](Operands& operands) { reduce_in_place(operands, tensors, options.reduceOp); });
}

Result ProcessGroupHalay::reduce(Tensors& tensors, const c10d::ReduceOptions& options) {
  const auto group = current();
  return group->launch(
      call_of(Collective::Reduce, {OpType::REDUCE, "halay:reduce"}, {}, tensors, options),
      [&](Operands& operands) {
        const at::Tensor& tensor = operands.only(tensors);
        if (set_root(operands, options.rootRank, *group) == rank_) {
          reduce_in_place(operands, tensor, options.reduceOp);
          return;
        }
        operands.set_reduction(options.reduceOp);
        operands.describe(tensor);
        operands.call.input = operands.read(tensor);
        if (reduce_needs_scratch(size_)) operands.call.output = operands.scratch(tensor);
      });
}

Result ProcessGroupHalay::allgather(TensorLists& outputs, Tensors& inputs,
                                    const c10d::AllgatherOptions& options) {
  const auto group = current();
  return group->launch(call_of(Collective::AllgatherBlocks, {OpType::ALLGATHER, "halay:all_gather"},
                               inputs, first_of(outputs), options),
                       [&](Operands& operands) {
                         gather_into_list(operands, operands.only(outputs), operands.only(inputs),
                                          *group);
                       });
}

// `outputs` has a list for each rank, with a tensor for each input.
Result ProcessGroupHalay::allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                                              const c10d::AllgatherOptions& options) {
  const auto group = current();
  Tensors all;
  for (const Tensors& list : outputs) all.insert(all.end(), list.begin(), list.end());
  return group->launch(
      call_of(Collective::AllgatherBlocks, {OpType::ALLGATHER_COALESCED, "halay:all_gather"},
              inputs, all, options),
      [&](Operands& operands) {
        require_one_each(operands, outputs.size(), *group);
        for (const Tensors& list : outputs) require_pairs(operands, inputs.size(), list.size());
        for (std::size_t i = 0; i < inputs.size(); ++i) {
          Tensors column;
          for (const Tensors& list : outputs) column.push_back(list[i]);
          gather_into_list(operands, column, inputs[i], *group);
        }
      });
}

Result ProcessGroupHalay::_allgather_base(at::Tensor& output, at::Tensor& input,
                                          const c10d::AllgatherOptions& options) {
  return allgather_flat(
      *current(), call_of(Collective::AllgatherBlocks,
                          {OpType::_ALLGATHER_BASE, "halay:all_gather"}, input, output, options));
}

Result ProcessGroupHalay::allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                          const c10d::AllgatherOptions& options) {
  return allgather_flat(
      *current(), call_of(Collective::AllgatherBlocks, {OpType::COALESCED, "halay:all_gather"},
                          inputs, outputs, options));
}

Result ProcessGroupHalay::reduce_scatter(Tensors& outputs, TensorLists& inputs,
                                         const c10d::ReduceScatterOptions& options) {
  const auto group = current();
  return group->launch(
      call_of(Collective::ReducescatterBlocks, {OpType::REDUCE_SCATTER, "halay:reduce_scatter"},
              first_of(inputs), outputs, options),
      [&](Operands& operands) {
        const Tensors& list = operands.only(inputs);
        const at::Tensor& output = operands.only(outputs);
        operands.set_reduction(options.reduceOp);
        describe_list(operands, list, *group);
        require_elements(operands, list[rank_], output);
        const std::span<Block> blocks = add_blocks(operands, *group);
        blocks[rank_].output = operands.write(output);
        for (int member = 0; member < size_; ++member)
          blocks[member].input = operands.read(list[member], blocks[member].output);
      });
}

Result ProcessGroupHalay::_reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                               const c10d::ReduceScatterOptions& options) {
  return reduce_scatter_flat(
      *current(),
      call_of(Collective::ReducescatterBlocks,
              {OpType::_REDUCE_SCATTER_BASE, "halay:reduce_scatter"}, input, output, options),
      options.reduceOp);
}

Result ProcessGroupHalay::reduce_scatter_tensor_coalesced(
    Tensors& outputs, Tensors& inputs, const c10d::ReduceScatterOptions& options) {
  return reduce_scatter_flat(
      *current(),
      call_of(Collective::ReducescatterBlocks, {OpType::COALESCED, "halay:reduce_scatter"}, inputs,
              outputs, options),
      options.reduceOp);
}

Result ProcessGroupHalay::gather(TensorLists& outputs, Tensors& inputs,
                                 const c10d::GatherOptions& options) {
  const auto group = current();
  return group->launch(call_of(Collective::Gather, {OpType::GATHER, "halay:gather"}, inputs,
                               first_of(outputs), options),
                       [&](Operands& operands) {
                         const at::Tensor& input = operands.only(inputs);
                         operands.describe(input);
                         const int root = set_root(operands, options.rootRank, *group);
                         const std::span<Block> blocks = add_blocks(operands, *group);
                         if (root == rank_)
                           require_one_each(operands, operands.only(outputs).size(), *group);
                         for (int member = 0; root == rank_ && member < size_; ++member) {
                           require_elements(operands, outputs[0][member], input);
                           blocks[member].output = operands.write(outputs[0][member]);
                         }
                         blocks[root].input = operands.read(input, blocks[root].output);
                       });
}

#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 14
Result ProcessGroupHalay::gather_single(at::Tensor& output, at::Tensor& input,
                                        const c10d::GatherOptions& options) {
  const auto group = current();
  const bool is_root = options.rootRank == rank_;
  return group->launch(call_of(Collective::Gather, {OpType::GATHER, "halay:gather"}, input,
                               is_root ? at::TensorList(output) : at::TensorList(), options),
                       [&](Operands& operands) {
                         operands.describe(input);
                         const int root = set_root(operands, options.rootRank, *group);
                         Block& block = (is_root ? gather_into_flat(operands, output, input, *group)
                                                 : add_blocks(operands, *group))[root];
                         block.input = operands.read(input, block.output);
                       });
}
#endif

Result ProcessGroupHalay::scatter(Tensors& outputs, TensorLists& inputs,
                                  const c10d::ScatterOptions& options) {
  const auto group = current();
  return group->launch(call_of(Collective::Scatter, {OpType::SCATTER, "halay:scatter"},
                               first_of(inputs), outputs, options),
                       [&](Operands& operands) {
                         const at::Tensor& output = operands.only(outputs);
                         operands.describe(output);
                         const int root = set_root(operands, options.rootRank, *group);
                         const std::span<Block> blocks = add_blocks(operands, *group);
                         blocks[root].output = operands.write(output);
                         if (root == rank_)
                           require_one_each(operands, operands.only(inputs).size(), *group);
                         for (int member = 0; root == rank_ && member < size_; ++member) {
                           require_elements(operands, inputs[0][member], output);
                           blocks[member].input =
                               operands.read(inputs[0][member], blocks[member].output);
                         }
                       });
}

Result ProcessGroupHalay::alltoall(Tensors& outputs, Tensors& inputs,
                                   const c10d::AllToAllOptions& options) {
  const auto group = current();
  return group->launch(call_of(Collective::AlltoallBlocks, {OpType::ALLTOALL, "halay:all_to_all"},
                               inputs, outputs, options),
                       [&](Operands& operands) {
                         require_one_each(operands, inputs.size(), *group);
                         require_one_each(operands, outputs.size(), *group);
                         operands.describe(inputs.front());
                         const std::span<Block> blocks = add_blocks(operands, *group);
                         for (int member = 0; member < size_; ++member)
                           blocks[member].output = operands.write(outputs[member]);
                         for (int member = 0; member < size_; ++member)
                           blocks[member].input = operands.read(inputs[member]);
                         for (const Tensors* side : {&inputs, &outputs}) {
                           for (const at::Tensor& tensor : *side)
                             operands.call.block_counts.push_back(tensor.numel());
                         }
                       });
}

Result ProcessGroupHalay::alltoall_base(at::Tensor& output, at::Tensor& input,
                                        std::vector<std::int64_t>& output_splits,
                                        std::vector<std::int64_t>& input_splits,
                                        const c10d::AllToAllOptions& options) {
  const auto group = current();
  return group->launch(call_of(Collective::AlltoallBlocks,
                               {OpType::ALLTOALL_BASE, "halay:all_to_all"}, input, output, options),
                       [&](Operands& operands) {
                         operands.describe(input);
                         std::byte* to = operands.write(output);
                         const std::byte* from = operands.read(input);
                         split_elements(operands, input, input_splits, *group);
                         split_elements(operands, output, output_splits, *group);
                         const std::span<Block> blocks = add_blocks(operands, *group);
                         for (int member = 0; member < size_; ++member) {
                           blocks[member] = {from, to};
                           from += operands.call.block_counts[member] * input.itemsize();
                           to += operands.call.block_counts[size_ + member] * input.itemsize();
                         }
                       });
}

}  // namespace halay
