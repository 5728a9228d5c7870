"""Makes each call of the API, and writes what came of it. It runs under Horovod and under Halay."""

import inspect
import json
import os
import sys
import warnings

import torch

import halay.torch as hvd

seen = {}


def plain(value):
    if isinstance(value, torch.Tensor):
        dense = value.detach().to_dense() if value.is_sparse else value.detach()
        facts = [str(value.dtype), list(value.shape), value.requires_grad, value.is_sparse]
        return [*facts, dense.double().flatten().tolist()]
    if isinstance(value, (list, tuple)):
        return [type(value).__name__, *map(plain, value)]
    return value if value is None or isinstance(value, (bool, int, float, str)) else repr(value)


def note(label, call):
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        try:
            seen[label] = plain(call())
        except (AssertionError, RuntimeError, ValueError) as error:
            kinds = AssertionError, hvd.HorovodInternalError, ValueError
            seen[label] = {"raised": [kind.__name__ for kind in kinds if isinstance(error, kind)]}
    seen[label + " warns"] = [
        w.category.__name__
        for w in warned
        if "halay" in w.filename or "horovod" in w.filename or w.filename == __file__
    ]


def describe(name):
    defaults = {hvd.global_process_set: "all", hvd.Compression.none: "none"}
    arguments = inspect.signature(getattr(hvd, name)).parameters.values()
    return [
        [a.name, str(defaults.get(a.default, a.default))]
        for a in arguments
        if a.kind != a.KEYWORD_ONLY
    ]


def own(*shape, dtype=torch.float32):
    count = torch.Size(shape).numel()
    return ((torch.arange(count) * (rank + 2)) % 7 - 2 * rank).reshape(shape).to(dtype)


def gradients(op, *tensors):
    warnings.simplefilter("ignore")  # Horovod's backward warns of its own use of `average`.
    leaves = [tensor.requires_grad_() for tensor in tensors]
    results = op(*leaves)
    results = [results] if isinstance(results, torch.Tensor) else results
    torch.autograd.backward(results, [own(*result.shape) + 1 for result in results])
    return [leaf.grad for leaf in leaves]


def in_place(op, *tensors):
    result = op(*tensors)
    results = [result] if isinstance(result, torch.Tensor) else result
    return result, [a is b for a, b in zip(results, tensors)]  # noqa: B905


note("rank before init", hvd.rank)
note("op before init", lambda: hvd.allreduce(torch.ones(1)))
note("initialized before", hvd.is_initialized)
early = hvd.ProcessSet([2, 0])
os.environ["HOROVOD_DYNAMIC_PROCESS_SETS"] = "1"
hvd.init(process_sets=[early])
hvd.init()
rank, size, wait = hvd.rank(), hvd.size(), hvd.synchronize

for name in sys.argv[2].split(","):
    member = getattr(hvd, name)
    if isinstance(member, int):
        note(name, lambda member=member: member)
    elif inspect.isroutine(member) and name not in ("init", "shutdown") or name == "SyncBatchNorm":
        note(name, lambda name=name: describe(name))
for name in "rank size local_rank local_size cross_rank cross_size is_initialized".split():  # noqa: SIM905
    note(name + "()", getattr(hvd, name))
note(
    "built",
    lambda: [bool(f()) for f in (hvd.mpi_built, hvd.mpi_enabled, hvd.ddl_built, hvd.rocm_built)],
)
note("homogeneous", hvd.mpi_ops.is_homogeneous)
note("in mpi_ops", lambda: [hvd.mpi_ops.rank(), hvd.mpi_ops.size(), hvd.mpi_ops.mpi_built()])

for dtype in torch.int32, torch.int64, torch.float16, torch.float32, torch.float64:
    for op in hvd.Sum, hvd.Min, hvd.Max, hvd.Product:
        note(f"allreduce {dtype} {op}", lambda: hvd.allreduce(own(2, 3, dtype=dtype), op=op))  # noqa: B023
    x = own(5, 2, dtype=dtype)
    note(f"average {dtype}", lambda x=x: hvd.allreduce(x * 3))
    note(
        f"scales {dtype}",
        lambda x=x: hvd.allreduce(x, op=hvd.Sum, prescale_factor=0.5, postscale_factor=1.5),
    )
    note(
        f"scaled max {dtype}",
        lambda x=x: hvd.allreduce(x, op=hvd.Max, prescale_factor=2, postscale_factor=3),
    )
    note(f"reducescatter {dtype}", lambda x=x: hvd.reducescatter(x * 3))
note("truncation", lambda: hvd.allreduce(torch.tensor([-1, 1]) * (rank == 0) * 4))
note("scalar", lambda: hvd.allreduce(torch.tensor(rank + 1.0), name="loss"))
note("average=", lambda: [hvd.allreduce(own(3), False), hvd.allreduce(own(3), average=True)])
note("average and op", lambda: hvd.allreduce(own(3), average=True, op=hvd.Sum))
note("fp16", lambda: hvd.allreduce(own(3) + 1e-4, compression=hvd.Compression.fp16, op=hvd.Max))
note("fp16 of integers", lambda: hvd.Compression.fp16.compress(own(2, dtype=torch.int32))[0])
note("allreduce_", lambda: in_place(hvd.allreduce_, own(3).requires_grad_()))
note("allreduce_async", lambda: wait(hvd.allreduce_async(own(3).requires_grad_())))
note("allreduce_async_", lambda: in_place(lambda x: wait(hvd.allreduce_async_(x)), own(3)))
note("grouped", lambda: hvd.grouped_allreduce([own(2), own(3, dtype=torch.int64)], op=hvd.Sum))
note("grouped of one", lambda: wait(hvd.grouped_allreduce_async([own(2)])))
note("grouped_", lambda: in_place(lambda *x: hvd.grouped_allreduce_(list(x)), own(2), own(3)))
note("grouped_async_", lambda: wait(hvd.grouped_allreduce_async_([own(2), own(1)], name="g")))
note("allgather", lambda: hvd.allgather(own(rank + 1, 2, dtype=torch.uint8)))
note("allgather_async", lambda: wait(hvd.allgather_async(own(rank, 2))))
note("allgather of a scalar", lambda: wait(hvd.allgather_async(torch.tensor(1.0))))
note("grouped_allgather", lambda: hvd.grouped_allgather([own(rank + 1), own(2, 2)]))
note("grouped_allgather_async", lambda: wait(hvd.grouped_allgather_async([own(rank + 1)])))
note("broadcast", lambda: hvd.broadcast(own(3, dtype=torch.int16), 1))
note("broadcast_", lambda: in_place(lambda x: hvd.broadcast_(x, root_rank=2), own(3)))
note(
    "broadcast_async",
    lambda: [wait(f(own(2), 2)) for f in (hvd.broadcast_async, hvd.broadcast_async_)],
)
note("bad root", lambda: hvd.broadcast(own(3), size))
splits = [(rank + i) % 3 for i in range(size)]
note("alltoall", lambda: hvd.alltoall(own(2 * size, 2)))
note("alltoall list", lambda: hvd.alltoall(own(3), splits))
note("alltoall tensor", lambda: hvd.alltoall(own(3), torch.tensor(splits, dtype=torch.int32)))
note("alltoall_async", lambda: wait(hvd.alltoall_async(own(size))))
note("too many rows", lambda: hvd.alltoall(own(3), [2] * size))
note("too few splits", lambda: hvd.alltoall(own(3), [3]))
note("float splits", lambda: hvd.alltoall(own(3), torch.ones(size)))
note("uneven rows", lambda: hvd.alltoall(own(size + 1)))
note(
    "reducescatter_async",
    lambda: wait(hvd.reducescatter_async(own(2), op=hvd.Sum, prescale_factor=2)),
)
note("reducescatter of a scalar", lambda: hvd.reducescatter(torch.tensor(1.0)))
note("grouped_reducescatter", lambda: hvd.grouped_reducescatter([own(4), own(3, 2)], op=hvd.Sum))
note(
    "grouped_reducescatter_async",
    lambda: wait(hvd.grouped_reducescatter_async([own(4)], op=hvd.Sum)),
)
note("sparse", lambda: hvd.sparse_allreduce_async(own(4, 2).to_sparse(1), "s", hvd.Average)())
note("barrier", hvd.barrier)

note("d allreduce", lambda: gradients(hvd.allreduce, own(3)))
note("d sum", lambda: gradients(lambda x: hvd.allreduce(x, op=hvd.Sum, prescale_factor=2), own(3)))
note("d grouped", lambda: gradients(lambda *x: hvd.grouped_allreduce(list(x)), own(3), own(2)))
note("d allgather", lambda: gradients(hvd.allgather, own(rank + 1, 2)))
note(
    "d grouped_allgather",
    lambda: gradients(lambda *x: hvd.grouped_allgather(list(x)), own(rank + 1), own(2)),
)
note("d broadcast", lambda: gradients(lambda x: hvd.broadcast(x, 1), own(3)))
note("d alltoall", lambda: gradients(lambda x: hvd.alltoall(x, splits)[0], own(3)))
for op in hvd.Sum, hvd.Average:
    note(
        f"d reducescatter {op}",
        lambda op=op: gradients(
            lambda x: hvd.reducescatter(x, op=op, postscale_factor=2), own(4, 2)
        ),
    )
    note(
        f"d grouped_reducescatter {op}",
        lambda op=op: gradients(
            lambda *x: hvd.grouped_reducescatter(list(x), op=op), own(4), own(3)
        ),
    )
note("d after allreduce_", lambda: gradients(lambda x: hvd.allreduce_(x.exp()), own(3) / 8))

first, second = hvd.allreduce_async(own(2), name="twin"), hvd.allgather_async(own(2), name="twin")
note("one name for two kinds", lambda: [isinstance(first, int), wait(first), wait(second)])
note("used handle", lambda: wait(first))
note("poll of a used handle", lambda: hvd.poll(first))
if rank == 0:
    handle = hvd.allreduce_async(own(2), name="twice")
    note("poll", lambda: hvd.poll(handle))
    note("name in use", lambda: hvd.allreduce_async(own(2), name="twice"))
hvd.allreduce(own(1), name="fence")
note(
    "after name in use",
    lambda: wait(handle if rank == 0 else hvd.allreduce_async(own(2), name="twice")),
)
note("shapes differ", lambda: hvd.allreduce(own(2 + rank), name="a"))
note(
    "dtypes differ",
    lambda: wait(
        hvd.allreduce_async(own(2, dtype=[torch.int32, torch.float32][rank % 2]), name="b")
    ),
)
note("roots differ", lambda: hvd.broadcast(own(2), rank, name="c"))

note("object", lambda: hvd.broadcast_object({"from": rank, "f": lambda: 7}, 1, name="o")["from"])
note("objects", lambda: hvd.allgather_object(["x" * rank], name="os"))
state = {"b": own(2), "a": own(3, dtype=torch.int64)}
note("parameters", lambda: [hvd.broadcast_parameters(state, 2), list(state.values())])

loose = hvd.ProcessSet([1, 0])
note("unregistered", lambda: [loose.ranks, loose.process_set_id, loose.size(), loose.included()])
late = hvd.add_process_set([1, 2])
for label, group in ("all", hvd.global_process_set), ("early", early), ("late", late):
    note(label, lambda g=group: [g.process_set_id, g.ranks, g.size(), g.included()])
    note(label + " rank", group.rank)
    note(label + " op", lambda g=group: hvd.allreduce(own(2), name="in set", process_set=g))
    if group.included():
        note(label + " root", lambda g=group: hvd.broadcast(own(2), 2, name="r", process_set=g))
note("same set again", lambda: hvd.add_process_set([2, 1]))
note("remove", lambda: [hvd.remove_process_set(g) for g in (late, late, hvd.global_process_set)])
note("removed", lambda: [late.process_set_id, late.size()])

model = torch.nn.Linear(2, 1)
named = list(model.named_parameters())
for label, options in {
    "no pairs": {"named_parameters": list(model.parameters())},
    "a name twice": {"named_parameters": [("w", p) for p in model.parameters()]},
    "no name": {"named_parameters": named[:1]},
    "no passes": {"backward_passes_per_step": 0},
    "predivided sum": {"op": hvd.Sum, "gradient_predivide_factor": 2},
    "no groups": {"groups": 0},
    "bad groups": {"groups": [[1]]},
    "twice in groups": {"groups": [[model.bias], [model.bias]]},
}.items():
    note(
        label,
        lambda o=options: hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1), **o),
    )
optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1), named)
note("class", lambda: [type(optimizer).__name__, isinstance(optimizer, torch.optim.SGD)])
hvd.broadcast_parameters(model.state_dict(), 0)  # Halay refuses to step replicas that differ.
model(own(1, 2)).sum().backward()
note(
    "step after synchronize", lambda: [optimizer.synchronize(), optimizer.step(), model.weight.grad]
)

if rank != 1:
    note("under a join", lambda: hvd.allreduce(torch.tensor([3.0]), name="uneven"))
note("join", lambda: hvd.join() in (0, 2))
hvd.shutdown()
note("initialized after", hvd.is_initialized)

with open(f"{sys.argv[1]}/{rank}.json", "w") as file:
    json.dump(seen, file)
