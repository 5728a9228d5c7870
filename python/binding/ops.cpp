// The asynchronous ops. They skip the dispatcher, whose parsing of arguments would take longer than
// a small op itself. As in Horovod, autograd does not see them.

#include <halay/torch/objects.h>
#include <torch/csrc/autograd/python_variable.h>

#include <unordered_map>

#include "python/binding/binding.h"
#include "torch_ops/dispatch.h"
#include "torch_ops/sync_batch_norm.h"

namespace halay::python {
namespace {

using dispatch::Tensors;
using dispatch::to_process_set;

struct Pending {
  enum class Result : std::uint8_t { Inputs, One, Tuple, WithSplits, Sparse };

  Handle op;
  py::object inputs;  // Held here, so that the runtime's thread never frees them and needs the GIL.
  Result result;
  py::object splits_device{};
  std::function<at::Tensor(const Handle&)> collect{};
};

// Guarded by the GIL. Never destroyed, since ops may outlive the interpreter.
std::unordered_map<std::int64_t, Pending>& pending() {
  static auto* const all = new std::unordered_map<std::int64_t, Pending>;
  return *all;
}

std::int64_t add_handle(Pending op) {
  static std::int64_t last = 0;
  pending().emplace(++last, std::move(op));
  return last;
}

const at::Tensor& tensor_in(py::handle object) {
  if (THPVariable_Check(object.ptr())) return THPVariable_Unpack(object.ptr());
  throw py::type_error(std::string("halay: expected a tensor, not ") +
                       Py_TYPE(object.ptr())->tp_name);
}

// Scripts count on autograd's not noticing a write, as of a loss that is averaged before backward.
Handle launch_unseen(detail::Call call, at::TensorList inputs, bool in_place) {
  const at::NoGradGuard no_grad;
  Handle handle = detail::launch_async(std::move(call), inputs, in_place);
  for (const at::Tensor& input : inputs) {
    if (!in_place || input.is_inference()) continue;
    c10::VariableVersion shared = input.unsafeGetTensorImpl()->version_counter();
    shared.set_version(shared.current_version() - 1);
  }
  return handle;
}

// `inputs` is a tensor or a tuple of them.
std::int64_t start(detail::Call call, py::object inputs, bool in_place, int set) {
  using enum Pending::Result;
  call.signature.process_set = set;
  if (!PyTuple_Check(inputs.ptr())) {
    Handle op = launch_unseen(std::move(call), tensor_in(inputs), in_place);
    return add_handle({std::move(op), std::move(inputs), in_place ? Inputs : One});
  }
  Tensors tensors;
  for (const py::handle input : inputs) tensors.push_back(tensor_in(input));
  Handle op = launch_unseen(std::move(call), tensors, in_place);
  return add_handle({std::move(op), std::move(inputs), in_place ? Inputs : Tuple});
}

template <Collective kCollective>
std::int64_t start_reduction(py::object inputs, bool in_place, std::string_view name, int op,
                             double prescale, double postscale, int set) {
  detail::Call call(kCollective, name);
  call.signature.op = dispatch::to_reduce_op(op);
  call.signature.prescale = prescale;
  call.signature.postscale = postscale;
  return start(std::move(call), std::move(inputs), in_place, set);
}

py::object result_of(const Pending& op) {
  switch (op.result) {
    case Pending::Result::Inputs: return op.inputs;
    case Pending::Result::One: return py::cast(synchronize(op.op));
    case Pending::Result::Tuple: return py::tuple(py::cast(detail::results_of(op.op)));
    case Pending::Result::Sparse: return py::cast(op.collect(op.op));
    case Pending::Result::WithSplits: break;
  }
  const Tensors outputs = dispatch::outputs_of({Collective::Alltoall}, op.op);
  return py::make_tuple(outputs[0], outputs[1].to(op.splits_device.cast<at::Device>(), at::kInt));
}

py::object finish(std::int64_t number) {
  auto node = pending().extract(number);
  if (node.empty()) return py::none();
  try {
    const py::gil_scoped_release release;
    synchronize(node.mapped().op);
  } catch (const Error&) {
    throw;
  } catch (...) {
    pending().insert(std::move(node));  // Interrupted, so it can be waited for again.
    throw;
  }
  return result_of(node.mapped());
}

bool is_ready(std::int64_t number) {
  const auto found = pending().find(number);
  if (found == pending().end()) {
    throw py::value_error("halay: handle " + std::to_string(number) +
                          " is unknown, or has been synchronized");
  }
  const Handle op = found->second.op;
  const py::gil_scoped_release release;
  return poll(op);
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
  module.def("allgather_bytes", [](const std::string& bytes, std::string name) {
    std::vector<std::string> results;
    {
      const py::gil_scoped_release release;
      results = allgather_object(bytes, {std::move(name)});
    }
    return std::vector<py::bytes>(results.begin(), results.end());
  });
}

}  // namespace

void bind_ops(py::module_& module) {
  module.def("allreduce", start_reduction<Collective::Allreduce>);
  module.def("reducescatter", start_reduction<Collective::Reducescatter>);
  module.def("broadcast", [](py::object input, bool in_place, std::string name, std::int64_t root,
                             int set) {
    return start({Collective::Broadcast, root, {std::move(name)}}, std::move(input), in_place, set);
  });
  module.def("allgather", [](py::object inputs, std::string_view name, int set) {
    return start({Collective::Allgather, name}, std::move(inputs), false, set);
  });
  module.def("alltoall", [](py::object input, std::string name, std::vector<std::int64_t> splits,
                            py::object device, int set) {
    const std::int64_t number =
        start(detail::Call(AlltoallOptions{std::move(name), std::move(splits)}), std::move(input),
              false, set);
    Pending& op = pending().at(number);
    op.result = Pending::Result::WithSplits;
    op.splits_device = std::move(device);
    return number;
  });
  module.def("sparse_allreduce", [](py::object input, std::string name, int op, int set) {
    const at::NoGradGuard no_grad;
    HandleOf<at::Tensor> sparse = sparse_allreduce_async(
        tensor_in(input), {std::move(name), dispatch::to_reduce_op(op), to_process_set(set)});
    return add_handle({sparse.op, std::move(input), Pending::Result::Sparse, {}, sparse.collect});
  });
  module.def("poll", is_ready);
  module.def("synchronize", finish);
  bind_objects(module);

  using Optional = const std::optional<at::Tensor>&;
  module.def(
      "sync_batch_norm",
      [](const at::Tensor& input, Optional weight, Optional bias, Optional mean, Optional variance,
         Optional batches, std::optional<double> momentum, double eps) {
        const auto get = [](Optional tensor) { return tensor.value_or(at::Tensor()); };
        return detail::sync_batch_norm(
            input, {get(weight), get(bias), get(mean), get(variance), get(batches), momentum, eps},
            {.name = "sync_batch_norm"});
      },
      WithoutGil());
}

}  // namespace halay::python
