// Registers the custom ops, with their kernels for real and Meta tensors.

#include <ATen/ops/empty.h>
#include <halay/rounds.h>
#include <halay/torch/objects.h>
#include <halay/traits.h>

#include <mutex>
#include <unordered_map>

#include "torch_ops/ops/custom/dispatch.h"

namespace halay {
namespace {

using detail::Call;
using dispatch::Op;
using dispatch::Tensors;
using dispatch::to_process_set;

// The handles of the async custom ops, which can only return plain values.
class HandleTable {
 public:
  std::int64_t add(GroupHandle handle) {
    decltype(handles_) of_last_round;  // Freed outside the lock, since that can run Python.
    const std::scoped_lock lock(mutex_);
    // A failure unwinds the code that would have synchronized a round's last handles.
    if (const int round = elastic::current_round(); std::exchange(round_, round) != round) {
      of_last_round.swap(handles_);
    }
    handles_.emplace(++last_, std::move(handle));
    return last_;
  }

  GroupHandle find(std::int64_t number, bool remove) {
    const std::scoped_lock lock(mutex_);
    const auto found = handles_.find(number);
    if (found == handles_.end()) {
      throw Error(ErrorCode::InvalidArgument,
                  "handle " + std::to_string(number) + " is unknown, or has been synchronized");
    }
    return remove ? std::move(handles_.extract(found).mapped()) : found->second;
  }

 private:
  std::mutex mutex_;
  std::unordered_map<std::int64_t, GroupHandle> handles_;
  std::int64_t last_ = 0;
  int round_ = 0;
};

HandleTable& handles() {
  static auto* const table = new HandleTable;  // Never destroyed, as tensors may not be at exit.
  return *table;
}

c10::IValue run_kernel(const Op& op, Call& call, const Tensors& inputs) {
  Runtime& runtime = halay::runtime();
  if (!op.async) {
    return outputs_of(op, detail::run_blocking(runtime, std::move(call), inputs, op.in_place));
  }
  return handles().add({detail::launch_async(runtime, std::move(call), inputs, op.in_place),
                        [op](const Handle& handle) { return outputs_of(op, handle); }});
}

c10::IValue meta_kernel(const Op& op, Call& call, const Tensors& inputs) {
  Tensors outputs;
  if (op.in_place) return outputs;
  for (const at::Tensor& input : inputs) {
    std::vector<c10::SymInt> sizes = input.sym_sizes().vec();
    if (op.collective == Collective::Reducescatter) {
      if (sizes.empty()) refuse(call, "a scalar has no first dimension; use unsqueeze(0)");
      const ProcessSet set = to_process_set(call.signature.process_set);
      sizes[0] = (sizes[0] + (set.size() - 1 - set.rank())) / set.size();
    }
    outputs.push_back(at::empty_symint(sizes, input.options()));
  }
  return outputs;
}

HandleOf<at::Tensor> start_sparse(const at::Tensor& tensor, std::string name, std::int64_t op,
                                  std::int64_t set) {
  return sparse_allreduce_async(tensor,
                                {std::move(name), dispatch::to_reduce_op(op), to_process_set(set)});
}

// A conjugated or negated view is resolved with the other layouts, in launch.cpp.
void skip_dispatch_key(torch::Library& m) {
  for (const Op& op : dispatch::all_ops()) {
    m.impl(op.name().c_str(), torch::CppFunction::makeFallthrough());
  }
}

}  // namespace

TORCH_LIBRARY(halay, m) {
  using Id = std::int64_t;
  for (const Op& op : dispatch::all_ops()) {
    m.def(op.schema().c_str(), {at::Tag::cudagraph_unsafe});
    // An async op sees its inputs' autograd state, and so forbids backward by itself.
    const auto key = op.async ? c10::DispatchKey::CompositeImplicitAutograd
                              : c10::DispatchKey::CompositeExplicitAutograd;
    m.impl(op.name().c_str(), torch::dispatch(key, make_kernel(op, run_kernel)));
  }
  m.def("poll(int handle) -> bool", [](Id handle) { return poll(handles().find(handle, false)); });
  m.def("synchronize(int handle) -> Tensor", [](Id handle) {
    const Tensors results = synchronize(handles().find(handle, true));
    return results.empty() ? at::Tensor() : results.front();
  });
  m.def("synchronize_all(int handle) -> Tensor[]",
        [](Id handle) { return synchronize(handles().find(handle, true)); });

  m.def(R"(sparse_allreduce(Tensor tensor, str name="", int op=0, int process_set=0) -> Tensor)",
        [](const at::Tensor& tensor, std::string name, Id op, Id set) {
          return synchronize(start_sparse(tensor, std::move(name), op, set));
        });
  m.def(R"(sparse_allreduce_async(Tensor tensor, str name="", int op=0, int process_set=0) -> int)",
        [](const at::Tensor& tensor, std::string name, Id op, Id set) {
          const HandleOf<at::Tensor> sparse = start_sparse(tensor, std::move(name), op, set);
          return handles().add(
              {sparse.op, [sparse](const Handle&) { return Tensors{synchronize(sparse)}; }});
        });
  m.def(R"(broadcast_object(str text, int root=0, str name="", int process_set=0) -> str)",
        [](std::string_view text, Id root, std::string name, Id set) {
          return broadcast_object(text, static_cast<int>(std::clamp<Id>(root, -1, size())),
                                  {std::move(name), to_process_set(set)});
        });
  m.def(R"(allgather_object(str text, str name="", int process_set=0) -> str[])",
        [](std::string_view text, std::string name, Id set) {
          return allgather_object(text, {std::move(name), to_process_set(set)});
        });
  m.def(R"(barrier(str name="", int process_set=0) -> ())",
        [](std::string name, Id set) { barrier({std::move(name), to_process_set(set)}); });
  m.def("join(int device=-1) -> int", [](Id gpu) -> Id { return join({static_cast<int>(gpu)}); });
}

// The others have none, since their shapes depend on the other ranks.
TORCH_LIBRARY_IMPL(halay, Meta, m) {
  for (const Op& op : dispatch::all_ops()) {
    if (op.async || traits_of(op.collective).uneven) continue;
    m.impl(op.name().c_str(), make_kernel(op, meta_kernel));
  }
}

TORCH_LIBRARY_IMPL(halay, Conjugate, m) {
  skip_dispatch_key(m);
}

TORCH_LIBRARY_IMPL(halay, Negative, m) {
  skip_dispatch_key(m);
}

}  // namespace halay
