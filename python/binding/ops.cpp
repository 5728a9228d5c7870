// The asynchronous ops. They skip the dispatcher, whose parsing of arguments would take longer than
// a small op itself. As in Horovod, autograd does not see them.

#include <halay/torch/objects.h>
#include <halay/torch/replicas.h>
#include <halay/torch/shared_memory.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/ordered_dict.h>

#include "python/binding/handles.h"
#include "torch_ops/nn/sync_batch_norm.h"
#include "torch_ops/ops/custom/dispatch.h"

namespace halay::python {
namespace {

using dispatch::Tensors;
using dispatch::to_process_set;

const at::Tensor& tensor_in(py::handle object) {
  if (THPVariable_Check(object.ptr())) return THPVariable_Unpack(object.ptr());
  throw py::type_error(std::string("halay: expected a tensor, not ") +
                       Py_TYPE(object.ptr())->tp_name);
}

// Takes back the version bump of an in-place op. Scripts rely on autograd not noticing the write,
// for example when they average a loss in place before backward.
Handle launch_untracked(detail::Call call, at::TensorList inputs, bool in_place) {
  const at::NoGradGuard no_grad;
  Handle handle = detail::launch_async(runtime(), std::move(call), inputs, in_place);
  for (const at::Tensor& input : inputs) {
    if (!in_place || input.is_inference()) continue;
    c10::VariableVersion shared = input.unsafeGetTensorImpl()->version_counter();
    shared.set_version(shared.current_version() - 1);
  }
  return handle;
}

// `inputs` is a tensor or a tuple of them.
Pending start(detail::Call call, py::object inputs, bool in_place, int set) {
  using enum Pending::Result;
  free_finished_orphans();
  call.signature.process_set = set;
  if (!PyTuple_Check(inputs.ptr())) {
    Handle op = launch_untracked(std::move(call), tensor_in(inputs), in_place);
    return {std::move(op), std::move(inputs), in_place ? Inputs : One};
  }
  Tensors tensors;
  for (const py::handle input : inputs) tensors.push_back(tensor_in(input));
  Handle op = launch_untracked(std::move(call), tensors, in_place);
  return {std::move(op), std::move(inputs), in_place ? Inputs : Tuple};
}

template <Collective kCollective>
py::object start_reduction(py::object inputs, bool in_place, std::string_view name, int op,
                           double prescale, double postscale, int set) {
  detail::Call call(kCollective, name);
  call.signature.op = dispatch::to_reduce_op(op);
  call.signature.prescale = prescale;
  call.signature.postscale = postscale;
  return add_handle(start(std::move(call), std::move(inputs), in_place, set));
}

void bind_objects(py::module_& module) {
  module.def("broadcast_bytes", [](const std::string& bytes, int root, std::string name, int set) {
    std::string result;
    {
      const py::gil_scoped_release release;
      result = broadcast_object(bytes, root, {std::move(name), to_process_set(set)});
    }
    return py::bytes(result);
  });
  module.def("allgather_bytes", [](const std::string& bytes, std::string name, int set) {
    std::vector<std::string> results;
    {
      const py::gil_scoped_release release;
      results = allgather_object(bytes, {std::move(name), to_process_set(set)});
    }
    return std::vector<py::bytes>(results.begin(), results.end());
  });
}

void bind_shared_memory(py::module_& module) {
  module.def(
      "empty_shared",
      [](const std::vector<std::int64_t>& sizes, at::ScalarType type) {
        return empty_shared(sizes, at::dtype(type));
      },
      WithoutGil());
  module.def("move_to_shared_", [](py::handle tensor) { move_to_shared_(tensor_in(tensor)); });
  module.def("in_shared_memory",
             [](py::handle tensor) { return in_shared_memory(tensor_in(tensor)); });
}

}  // namespace

void bind_ops(py::module_& module) {
  module.def("allreduce", start_reduction<Collective::Allreduce>);
  module.def("reducescatter", start_reduction<Collective::Reducescatter>);
  module.def("broadcast",
             [](py::object input, bool in_place, std::string name, std::int64_t root, int set) {
               return add_handle(start({Collective::Broadcast, root, {std::move(name)}},
                                       std::move(input), in_place, set));
             });
  module.def("check_broadcast", [](py::handle input, std::string_view name) {
    detail::Call call(Collective::Broadcast, name);
    describe(tensor_in(input), call);
    check_writable(tensor_in(input), call);
  });
  module.def("allgather", [](py::object inputs, std::string_view name, int set) {
    return add_handle(start({Collective::Allgather, name}, std::move(inputs), false, set));
  });
  module.def("alltoall", [](py::object input, std::string name, std::vector<std::int64_t> splits,
                            py::object device, int set) {
    Pending op = start(detail::Call(AlltoallOptions{std::move(name), std::move(splits)}),
                       std::move(input), false, set);
    op.result = Pending::Result::WithSplits;
    op.splits_device = std::move(device);
    return add_handle(std::move(op));
  });
  module.def("sparse_allreduce", [](py::object input, std::string name, int op, int set) {
    const at::NoGradGuard no_grad;
    HandleOf<at::Tensor> sparse = sparse_allreduce_async(
        tensor_in(input), {std::move(name), dispatch::to_reduce_op(op), to_process_set(set)});
    return add_handle({sparse.op, std::move(input), Pending::Result::Sparse, {}, sparse.collect});
  });
  module.def("send", [](py::object input, int to, std::int64_t tag) {
    free_finished_orphans();
    Handle op = send_async(tensor_in(input), to, {tag});
    return add_handle({std::move(op), std::move(input), Pending::Result::Inputs});
  });
  module.def("receive", [](py::object output, int from, std::int64_t tag) {
    free_finished_orphans();
    Handle op = receive_async(tensor_in(output), from, {tag}).op;
    return add_handle({std::move(op), std::move(output), Pending::Result::Sender});
  });
  bind_objects(module);
  bind_shared_memory(module);
  module.def(
      "check_replicas",
      [](const std::vector<std::pair<std::string, at::Tensor>>& tensors, std::string name,
         int set) {
        NamedTensors named;
        for (const auto& [key, tensor] : tensors) named.insert(key, tensor);
        check_replicas(named, {std::move(name), to_process_set(set)});
      },
      WithoutGil());

  using Optional = const std::optional<at::Tensor>&;
  module.def(
      "sync_batch_norm",
      [](const at::Tensor& input, Optional weight, Optional bias, Optional mean, Optional variance,
         Optional batches, std::optional<double> momentum, double eps) {
        const auto get = [](Optional tensor) { return tensor.value_or(at::Tensor()); };
        return detail::sync_batch_norm(
            input, {get(weight), get(bias), get(mean), get(variance), get(batches), momentum, eps},
            {halay::runtime, {.name = "sync_batch_norm"}});
      },
      WithoutGil());
}

}  // namespace halay::python
