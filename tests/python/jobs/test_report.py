"""What today's timelines of Python jobs tell halay-report, as far as load cannot change it."""

import json
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

SCRIPT = """
    import os, pathlib, pytest, torch
    import torch.distributed as dist
    import halay.torch as hvd

    def train(path, model, *optimizers):
        hvd.start_timeline(path)
        for _ in range(5):
            for optimizer in optimizers:
                optimizer.zero_grad()
            model(torch.randn(2, 4)).sum().backward()
            for optimizer in optimizers:
                optimizer.step()
        hvd.stop_timeline()

    def make_model():
        torch.manual_seed(0)
        return torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(3)))

    hvd.init()
    model = make_model()
    train("alone.json", model, torch.optim.SGD(model.parameters(), 0.1))

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = pathlib.Path("store").resolve().as_uri()
    dist.init_process_group("gloo", store, rank=hvd.rank(), world_size=hvd.size())
    model = torch.nn.parallel.DistributedDataParallel(make_model())
    train("ddp.json", model, torch.optim.SGD(model.parameters(), 0.1))
    dist.destroy_process_group()

    model = make_model()
    optimizers = [
        hvd.DistributedOptimizer(torch.optim.SGD(layer.parameters(), 0.1), name=name)
        for layer, name in zip(model, ("", "", "head"))
    ]
    train("three.json", model, *optimizers)
    with pytest.raises(ValueError, match="name must be a string"):
        hvd.DistributedOptimizer(optimizers[0], name=2)

    if hvd.rank() == 1:
        with pytest.raises(hvd.HorovodInternalError, match=r"call hvd.join\\(\\) after") as caught:
            hvd.barrier()
    hvd.shutdown()

    # The line that the error recommends makes all ranks stop in the same step.
    hvd.init()
    line = hvd.broadcast_object(hvd.rank() and str(caught.value).splitlines()[-1].strip(), 1)
    for step in range(10):
        stop = hvd.rank() == 1 and step == 3
        exec(line)
        if stop:
            break
    print("stopped in", step)
"""


def test_the_report_knows_the_language_the_optimizers_and_ddp(
    run: Callable[..., subprocess.CompletedProcess[str]], tmp_path: Path
) -> None:
    def report(name: str) -> Any:
        return json.loads(subprocess.check_output(["halay-report", "--json", tmp_path / name]))

    job = run(2, SCRIPT)
    assert job.returncode == 0, job.stdout
    assert job.stdout.count("stopped in 3") == 2, job.stdout

    fixes = {finding["id"]: finding["fix"] for finding in report("alone.json")["findings"]}
    assert "hvd.DistributedOptimizer" in fixes["no_gradients"]

    ddp = report("ddp.json")
    assert "no_gradients" not in [finding["id"] for finding in ddp["findings"]]
    assert (ddp["language"], ddp["sees_all_waits"]) == ("python", False)
    assert "torch.distributed ran" in ddp["notes"][0]

    three = report("three.json")
    assert three["sees_all_waits"]
    assert {tensor["optimizer"] for tensor in three["tensors"]} == {"1st SGD", "2nd SGD", "head"}


BOTH = """
    import os, torch
    import torch.distributed as dist
    import halay.distributed
    import halay.torch as hvd

    def train(*starts, window=None):
        for start in starts:
            start()
        if window:
            hvd.start_timeline(window)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 8192))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(5):
            model(torch.randn(2, 4)).sum().backward()
            hvd.allreduce(torch.ones(1), name="loss")
            optimizer.step()
        hvd.stop_timeline() if window else dist.barrier()
        dist.destroy_process_group()
        hvd.shutdown()

    def start_group():
        dist.init_process_group("halay")

    os.environ["HALAY_HOST_ID"] = os.environ["RANK"]
    train(hvd.init, start_group, window="window.json")
    os.environ["HALAY_TIMELINE"] = "hvd-first.json"
    train(hvd.init, start_group)
    os.environ["HALAY_TIMELINE"] = "group-first.json"
    train(start_group, hvd.init)
"""


def test_hvd_and_a_process_group_share_one_timeline(
    run: Callable[..., subprocess.CompletedProcess[str]], tmp_path: Path
) -> None:
    def report(name: str) -> Any:
        return json.loads(subprocess.check_output(["halay-report", "--json", tmp_path / name]))

    job = run(2, BOTH)
    assert job.returncode == 0, job.stdout
    for both in report("hvd-first.json"), report("group-first.json"):
        assert (both["steps"], both["sees_all_waits"]) == (5, True)
        assert {tensor["name"].split()[0] for tensor in both["tensors"]} >= {"loss", "allreduce"}
        assert both["link"]["bytes_per_second"] > 0
        assert not {"failed", "unfinished"} & {finding["id"] for finding in both["findings"]}

    # A window is only that of hvd's runtime.
    window = report("window.json")
    assert (window["steps"], window["sees_all_waits"]) == (5, False)
    assert "no_gradients" not in [finding["id"] for finding in window["findings"]]


EXCHANGES = """
    import os, torch
    import halay.torch as hvd

    class OwnStep(torch.optim.SGD):
        def step(self):
            super().step()

    class OwnCodec(hvd.Compression.none):
        pass

    def train(name, make=torch.optim.AdamW, hook=None, overlap=False, **options):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(512, 256), torch.nn.Linear(256, 256))
        if overlap:
            model[1].bias.data = model[0].bias.data
        inner = make(model.parameters(), 1e-4)
        if hook:
            inner.register_step_pre_hook(hook)
        optimizer = hvd.DistributedOptimizer(inner, model.named_parameters(), **options)
        hvd.start_timeline(name + ".json")
        for _ in range(8):
            optimizer.zero_grad()
            model(torch.randn(2, 512)).square().mean().backward()
            optimizer.step()
        hvd.stop_timeline()

    os.environ["HALAY_HOST_ID"] = os.environ["OMPI_COMM_WORLD_RANK"]
    hvd.init()
    train("plain")
    train("hooked", hook=lambda *_: None)
    train("adafactor", torch.optim.Adafactor)
    train("own-step", OwnStep)
    train("overlap", overlap=True)
    train("fp16", compression=hvd.Compression.fp16)
    train("adasum", op=hvd.Adasum)
    train("codec", compression=OwnCodec)
    train("sharded", sharded=True)
    train("power-sgd", compression=hvd.Compression.power_sgd(4, warm_up_steps=2))
"""


def test_the_report_knows_which_exchanges_an_optimizer_could_take(
    run: Callable[..., subprocess.CompletedProcess[str]], tmp_path: Path
) -> None:
    def report(name: str) -> Any:
        command = ["halay-report", "--json", f"{tmp_path / name}.json"]
        return json.loads(subprocess.check_output(command))

    def options(name: str) -> set[str]:
        return {option for option, ms in report(name)["expected_step_ms"].items() if ms}

    def described(name: str) -> Any:
        events = json.loads((tmp_path / f"{name}.json").read_text())
        return next(event["args"] for event in events if event["name"] == "OPTIMIZER")

    job = run(2, EXCHANGES)
    assert job.returncode == 0, job.stdout

    plain = described("plain")
    assert (plain["class"], plain["sharding"], plain["step_hooks"]) == ("AdamW", "elements", 0)
    shapes = set(zip(plain["rows"], plain["columns"], plain["counts"], strict=True))
    assert shapes == {(256, 1, 2), (256, 256, 1), (256, 512, 1)}
    assert plain["wire_bytes"] == 4 * 256 * 770 == 2 * described("fp16")["wire_bytes"]
    assert (described("hooked")["step_hooks"], described("sharded")["step_hooks"]) == (1, 0)
    assert described("adafactor")["sharding"] == "tensors"

    assert options("plain") == {"sharded", "power_sgd", "fp16"}
    assert options("fp16") == {"sharded", "power_sgd"}
    assert options("own-step") == options("overlap") == options("sharded") == {"power_sgd", "fp16"}
    assert options("adasum") == options("codec") == options("power-sgd") == set()

    for name in "sharded", "power-sgd":
        assert "no_gradients" not in [finding["id"] for finding in report(name)["findings"]]
    assert "PowerSGD's warm-up, which ends with step 3." in " ".join(report("power-sgd")["notes"])
