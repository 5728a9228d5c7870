"""What today's timelines of torch.distributed scripts show, as far as load cannot change it."""

import json
import os
import runpy
import sys
import time
from collections import Counter, defaultdict

import pytest
import torch
import torch.distributed as dist
from reports import SCRIPT, Report, place_of
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

torch.optim.SGD([torch.zeros(1)], 1)  # Its imports take seconds, which each fork would repeat.


class Trace:
    """A timeline, checked against what the viewers require."""

    def __init__(self, path):
        self.path = path
        self.events = json.loads(path.read_text())
        rows = defaultdict(list)
        for event in self.events:
            if event["ph"] == "X":
                rows[event["tid"], event["name"] == "STEP"].append((event["ts"], event["dur"]))
        for slices in rows.values():
            for (begin, length), (following, _) in zip(slices, slices[1:], strict=False):
                assert begin + length <= following + 1e-3
        phases = Counter(event["ph"] for event in self.events)
        assert phases["b"] == phases["e"]

    def of(self, rank, **fields):
        wanted = (fields | {"pid": rank + 1}).items()
        return [event for event in self.events if wanted <= event.items()]

    def args(self, rank, **fields):
        return [event["args"] for event in self.of(rank, **fields) if "args" in event]

    def stages(self, rank):
        """A letter for each, and a dot for the end of a step."""
        names = (event["name"] for event in self.of(rank, cat="training"))
        return "".join("." if name == "STEP" else name[0] for name in names if name != "OTHER")

    def endings(self):
        return [each["args"]["reason"] for each in self.events if each["name"] == "TIMELINE_END"]


@pytest.fixture
def traced(on_ranks, tmp_path, monkeypatch):
    def traced(body, hosts="aa", **options):
        monkeypatch.setenv("HALAY_TIMELINE", str(tmp_path / "t.json"))
        on_ranks(body, hosts, **options)
        return Trace(tmp_path / "t.json")

    return traced


def script(*words):
    def body(rank, size):
        sys.argv[1:] = words
        runpy.run_path(str(SCRIPT))

    return body


def counted_findings(trace):
    findings = Report(trace.path).findings
    return {name: findings[name] for name in findings.keys() & {"no_gradients", "unsharded"}}


def make_model():
    return torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8))


def loss_of(model):
    return model(torch.randn(2, 8)).square().mean()


@pytest.mark.parametrize("style", ["evaluates", "own-shards", "no-destroy"])
def test_a_healthy_script_has_its_steps_and_no_fault(traced, style):
    trace = traced(script("quick", style))
    assert trace.stages(0) == trace.stages(1) == "FBSU." * 12
    assert trace.endings() == ["shutdown"] * 2
    assert counted_findings(trace) == {}
    report = Report(trace.path)
    assert report["sees_all_waits"]
    sizes = {tensor["name"]: tensor["bytes"] for tensor in report["tensors"]}
    assert sizes[f"allreduce at {place_of('.backward()')}"] == 4 * (8 * 8 + 8)


def test_the_faults_that_need_no_times_are_found_with_their_lines(traced):
    (finding,) = counted_findings(traced(script("quick", "unwrapped"))).values()
    assert "reduced no gradient" in finding and place_of(".backward()") in finding
    (finding,) = counted_findings(traced(script("quick", "no-sampler"))).values()
    assert "the whole data set" in finding and place_of("enumerate(loader)") in finding


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_threads_and_binding_are_seen(traced):
    assert "too_many_threads" in Report(traced(script("quick", "many-threads")).path).findings

    def pinned(rank, size):
        dist.destroy_process_group()  # The timeline notes the cores at its start.
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        dist.init_process_group("halay", store=dist.HashStore(), rank=0, world_size=1)
        script("quick")(rank, size)

    assert "pinned" in Report(traced(pinned, "a").path).findings


def test_a_loader_tells_whether_ranks_have_the_same_data_without_loading_any(traced):
    class Files(Dataset):
        def __init__(self, names):
            self.names, self.loads = names, 0

        def __len__(self):
            return len(self.names)

        def __getitem__(self, index):
            self.loads += 1
            return index

    class Stream(IterableDataset):
        def __iter__(self):
            return iter(range(4))

    def body(rank, size):
        same, own = Files(["a", "b"]), Files([f"a{rank}", f"b{rank}"])
        for loader in (
            DataLoader(same, shuffle=True),
            DataLoader(own),
            DataLoader(TensorDataset(torch.arange(8) * rank)),
            DataLoader(same, sampler=[0, 1]),
            DataLoader(Stream()),
        ):
            next(iter(loader))
        assert (same.loads, own.loads) == (2, 1)

    trace = traced(body)
    first, second = (
        [span.get("whole_data") for span in trace.args(rank, name="DataLoader")] for rank in (0, 1)
    )
    assert [a == b for a, b in zip(first[:3], second[:3], strict=True)] == [True, False, False]
    assert None not in first[:3] and first[3:] == [None, None]


def test_a_script_that_fails_leaves_a_whole_trace(traced):
    trace = traced(script("quick", "raises"), statuses=[1, 1])
    assert trace.stages(0).startswith("FBSU." * 5)
    assert "torchrun" in Report(trace.path).findings["failed"]


def test_a_rank_that_stops_early_gets_the_advice_of_ddp(traced):
    trace = traced(script("quick", "stops-early"), statuses=[1, 0])
    assert "DistributedDataParallel's join()" in Report(trace.path).findings["stopped_early"]


@pytest.mark.parametrize("style", ["plain", "reentrant"])
def test_the_wait_of_ddp_names_the_rank_that_came_last(traced, tmp_path, style):
    class Checkpointed(torch.nn.Sequential):
        def forward(self, inputs):
            return checkpoint(super().forward, inputs.requires_grad_(), use_reentrant=True)

    def hook(state, bucket):
        future = fp16_compress_hook(state, bucket)
        torch.autograd.Variable._execution_engine.queue_callback((tmp_path / "waits").touch)
        return future

    def does_rank_0_wait():
        return (tmp_path / "waits").exists() or "BACKWARD" in (tmp_path / "t.json").read_text()

    def body(rank, size):
        inner = Checkpointed(*make_model()) if style == "reentrant" else make_model()
        model = DistributedDataParallel(inner)
        if style == "reentrant":
            model.register_comm_hook(None, hook)
        loss = loss_of(model)
        while rank == 1 and not does_rank_0_wait():
            time.sleep(0.01)
        loss.backward()

    (wait,) = (each for each in traced(body).args(0, name="BLOCKED") if "future" in each)
    assert (wait["last_rank"], wait["collective"]) == (1, "allreduce")
    assert wait["waiting_us"] > 0


def test_a_hook_that_waits_for_the_bucket_before_is_blocked_in_backward(traced, tmp_path):
    def body(rank, size):
        def hook(state, bucket):
            if rank == 0 and bucket.index() == 1:
                (tmp_path / f"step{step}").touch()
            return fp16_compress_hook(state, bucket)

        model = DistributedDataParallel(make_model(), bucket_cap_mb=1e-5)
        model.register_comm_hook(None, hook)
        for step in range(4):  # The first has only one bucket.
            loss = loss_of(model)
            while rank == 1 and step > 0 and not (tmp_path / f"step{step}").exists():
                time.sleep(0.01)
            loss.backward()

    trace = traced(body)
    waits = [each for each in trace.of(0, name="BLOCKED") if "future" in each["args"]]
    assert any(
        0 < wait["ts"] - stage["ts"] < stage["dur"] and wait["args"]["last_rank"] == 1
        for wait in waits
        for stage in trace.of(0, name="BACKWARD")
    )


def test_each_style_of_update_ends_one_step(traced):
    def body(rank, size):
        model = DistributedDataParallel(make_model())
        first, second = (torch.optim.SGD(layer.parameters(), 0.1) for layer in model.module)
        first.step()  # Without a backward, it ends no step.

        loss_of(model).backward()
        first.step()
        second.step()

        with model.no_sync():
            loss_of(model).backward()
        loss_of(model).backward()
        first.step()

        first.step(lambda: loss_of(model).backward())

        scaler = torch.amp.GradScaler("cpu")
        scaler.scale(loss_of(model)).backward()
        scaler.step(first)

        zero = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1)
        loss_of(model).backward()
        zero.step()

    assert traced(body).stages(0).split(".") == ["UFBSU", "UFBFBSU", "UFBSU", "FBSU", "FBSU", ""]


def test_fsdp_has_its_steps_and_its_collectives(traced):
    def body(rank, size):
        model, mesh = make_model(), init_device_mesh("cpu", (size,))
        for module in *model, model:
            fully_shard(module, mesh=mesh)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(4):
            loss_of(model).backward()
            optimizer.step()

    trace = traced(body)
    assert trace.stages(0) == "FBU." * 4
    assert {"uses": "fsdp"} in trace.args(0, name="TORCH_DISTRIBUTED")
    assert counted_findings(trace) == {}
    report = Report(trace.path)
    assert report["sees_all_waits"]
    sizes = {(tensor["name"].split()[0], tensor["bytes"]) for tensor in report["tensors"]}
    assert sizes == {("allgather", 288), ("reducescatter", 288)}


def test_ranks_that_pass_activations_on_need_reduce_no_gradient(traced):
    def body(rank, size):
        model = make_model()
        for _ in range(4):
            (dist.recv if rank else dist.send)(torch.zeros(2), 1 - rank)
            loss_of(model).backward()

    assert counted_findings(traced(body)) == {}


BLOCK = 1 << 16  # Bytes.


def ones(blocks=1):
    return torch.ones(blocks * BLOCK // 4)


def blocks_on(is_root):
    return [ones() for _ in range(3)] if is_root else None


# Each call on 3 ranks, with its size and the bytes that a rank must send for it, in blocks.
CALLS = {
    "reduce": (lambda rank: dist.reduce(ones(), 0), 1, 1),
    "gather": (lambda rank: dist.gather(ones(), blocks_on(rank == 0)), 3, 2),
    "scatter": (lambda rank: dist.scatter(ones(), blocks_on(rank == 0), 0), 3, 2),
    "allgather": (lambda rank: dist.all_gather(blocks_on(True), ones()), 3, 2),
    "reducescatter": (lambda rank: dist.reduce_scatter(ones(), blocks_on(True)), 3, 2),
    "alltoall": (lambda rank: dist.all_to_all(blocks_on(True), blocks_on(True)), 3, 2),
}


@pytest.mark.parametrize("name", CALLS)
def test_each_collective_counts_its_bytes(traced, name):
    call, size, sent = CALLS[name]
    trace = traced(lambda rank, _: call(rank), "aaa")
    for rank in range(3):
        (batch,) = trace.args(rank, name="FUSED_BATCH")
        assert (batch["collective"], batch["bytes"]) == (name, size * BLOCK)
    report = Report(trace.path)
    moved = report["bus_bytes_per_second"] * report["step"]["moving_ms"] / 1000
    assert moved == pytest.approx(sent * BLOCK, rel=1e-3)


def test_an_eager_op_is_marked_and_gives_no_rate_for_the_link(traced):
    trace = traced(lambda rank, _: dist.all_reduce(torch.ones(16384)), "ab")
    for rank in range(2):
        (batch,) = trace.args(rank, name="FUSED_BATCH")
        assert (batch["eager"], batch["hosts"], batch["bytes"]) == (1, 2, 65536)
    assert Report(trace.path)["link"] is None


def test_subgroups_and_pairs_name_the_ranks_of_the_job(traced):
    def body(rank, size):
        group = dist.new_group([1, 2])
        both = [dist.all_reduce(ones(2), async_op=True)]
        if rank > 0:
            both.append(
                dist.all_to_all_single(
                    ones(2 if rank == 1 else 6),
                    ones(4),
                    [BLOCK // 4 * (2 * rank - 1)] * 2,
                    [BLOCK // 4, 3 * BLOCK // 4],
                    group,
                    async_op=True,
                )
            )
            (dist.send if rank == 1 else dist.recv)(ones(5), 3 - rank, group)
        for work in both:
            work.wait()

    trace = traced(body, "aaa")
    for rank, paired in (1, "send"), (2, "receive"):
        ops = {op["collective"]: op for op in trace.args(rank, cat="tensor")}
        assert ops["alltoall"]["last_rank"] in (1, 2)
        assert ops["alltoall"]["bytes"] == 4 * BLOCK
        assert (ops[paired]["peer"], ops[paired]["bytes"]) == (3 - rank, 5 * BLOCK)
        assert trace.of(rank, name=paired.upper())
        batches = trace.args(rank, name="FUSED_BATCH")
        assert sorted(batch["members"] for batch in batches) == [2, 3]
        assert len({batch["batch"] for batch in batches}) == 2
        assert trace.args(rank, name="BYTES_IN_FLIGHT")[-1] == {"queued": 0, "moving": 0}
    report = Report(trace.path)
    assert report["ranks"] == 3
    assert {"send", "receive"} <= {tensor["name"].split()[0] for tensor in report["tensors"]}


def test_the_bytes_in_flight_add_up_over_groups(traced):
    def body(rank, size):
        first, second, third = (dist.new_group([0, 1]) for _ in range(3))
        if rank == 1:
            dist.barrier(third)
        works = [
            dist.all_reduce(ones(n), group=g, async_op=True) for n, g in ((1, first), (2, second))
        ]
        if rank == 0:
            assert not any(work.is_completed() for work in works)
            dist.barrier(third)
        for work in works:
            work.wait()

    assert max(each["queued"] for each in traced(body).args(0, name="BYTES_IN_FLIGHT")) == 3 * BLOCK
