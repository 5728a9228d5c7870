"""Under `python -m halay`, `horovod` is Halay. Only one script imports torch, which is slow."""

import os
import pickle
import subprocess
import sys
import textwrap

import pytest

import halay
from halay.common import exceptions, util


@pytest.fixture
def python(tmp_path):
    """Runs a script beside an installed Horovod, which says so when it is imported."""
    packages = tmp_path / "packages"
    for module in "", "torch", "torch/elastic", "keras":
        (packages / "horovod" / module).mkdir(parents=True)
        (packages / "horovod" / module / "__init__.py").write_text("IS_THEIRS = True")
    (packages / "horovod-0.20.0.dist-info").mkdir()
    (packages / "horovod-0.20.0.dist-info/METADATA").write_text("Name: horovod\nVersion: 0.20.0\n")

    def python(script, start=(sys.executable, "-m", "halay")):
        (tmp_path / "script.py").write_text(textwrap.dedent(script))
        path = os.pathsep.join([str(packages), os.path.dirname(halay.__path__[0])])
        job = subprocess.run(
            [*start, "script.py"],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": path},
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert job.returncode == 0, job.stdout + job.stderr
        return job.stdout

    return python


def test_a_script_for_horovod_runs_unedited(python):
    script = """
        import importlib, importlib.util, pickle, sys
        import torch
        import horovod.torch as hvd
        from horovod.common.exceptions import HorovodInternalError
        from horovod.common.process_sets import global_process_set
        from horovod.common.util import extension_available, gloo_built, mpi_built, nccl_built
        from horovod.torch.compression import FP16Compressor
        from horovod.torch.mpi_ops import Sum, allreduce, init, rank

        for part in "", ".mpi_ops", ".compression", ".functions", ".optimizer", ".sync_batch_norm":
            module = importlib.import_module("horovod.torch" + part)
            assert module is sys.modules["halay.torch" + part]
            assert module.__name__ == module.__spec__.name == "halay.torch" + part
        assert global_process_set is hvd.global_process_set
        assert pickle.loads(b"chorovod.torch.compression\\nFP16Compressor\\n.") is FP16Compressor
        assert (mpi_built(), gloo_built()) == (hvd.mpi_built(), hvd.gloo_built())
        assert nccl_built() == hvd.nccl_built()
        assert extension_available("torch") and not extension_available("tensorflow")
        from horovod.common.elastic import ObjectState, State, run_fn
        from horovod.torch.elastic.sampler import ElasticSampler
        from horovod.torch.elastic.state import TorchState
        assert (hvd.elastic.TorchState, hvd.elastic.ElasticSampler) == (TorchState, ElasticSampler)
        assert TorchState.__mro__[1:3] == (ObjectState, State)
        assert not importlib.util.find_spec("horovod.torch.mpi_lib_v2")
        for statement, text in {
            "hvd.mpi_lib_v2": "internal to Horovod",
            "import horovod.torch.mpi_lib_v2": "internal to Horovod",
            "from horovod.torch import mpi_lib_v2": "internal to Horovod",
            "import horovod.torch.basics": "No module named 'horovod.torch.basics'",
        }.items():
            try:
                exec(statement)
                sys.exit(statement)
            except (AttributeError, ImportError) as error:
                assert text in str(error), error

        init()
        print("sum", allreduce(torch.tensor(rank() + 1), op=Sum).item())
        try:
            allreduce(torch.zeros(rank() + 1))
        except HorovodInternalError as error:
            print(type(error) is HorovodInternalError is hvd.mpi_ops.HorovodInternalError)
    """
    output = python(script, ["halayrun", "-np", "2", sys.executable, "-m", "halay"])
    assert sorted(output.splitlines()) == ["[0] True", "[0] sum 3", "[1] True", "[1] sum 3"]


def test_horovod_is_halay_without_torch_and_in_children(python):
    script = """
        import importlib.metadata, importlib.util, multiprocessing, sys

        def look():
            assert importlib.util.find_spec("horovod") and importlib.util.find_spec("horovod.torch")
            import horovod, horovod.runner
            import halay, halay.common.exceptions
            assert horovod.run is horovod.runner.run is halay.run
            assert horovod.common.exceptions is halay.common.exceptions
            assert "torch" not in sys.modules and not hasattr(horovod, "IS_THEIRS")
            listed = [d.version for d in importlib.metadata.distributions() if d.name == "horovod"]
            print(horovod.__version__, importlib.metadata.version("horovod"), *listed, flush=True)

        if __name__ == "__main__":
            look()
            child = multiprocessing.get_context("spawn").Process(target=look)
            child.start()
            child.join()
    """
    assert python(script) == f"0.28.1 0.28.1+halay.{halay.__version__} 0.20.0\n" * 2


def test_plain_python_keeps_its_horovod(python):
    script = "import halay, halay.runner, horovod.torch; print(horovod.torch.IS_THEIRS)"
    assert python(script, [sys.executable]) == "True\n"


@pytest.mark.parametrize("top", ["horovod", "halay"])
def test_a_missing_part_is_named(python, top):
    script = f"""
        import importlib.util
        import {top}, {top}.runner

        for statement in [
            "import {top}.keras",
            "import {top}.tensorflow.keras as hvd",
            "from {top} import spark",
            "from {top}.runner.common.util import secret",
            "from {top}.runner.elastic.driver import ElasticDriver",
            "{top}.ray",
            "import {top}.jax",
            "{top}.jax",
            "from {top}.run.runner import run",
        ]:
            try:
                exec(statement)
            except (AttributeError, ModuleNotFoundError) as error:
                print(error)
        print(importlib.util.find_spec("{top}.mxnet"), hasattr({top}, "mxnet"))
    """
    lines = python(script, [sys.executable, *["-m", "halay"] * (top == "horovod")]).splitlines()
    advice = {
        "keras": "PyTorch only",
        "tensorflow": "PyTorch only",
        "spark": "halay.run()",
        "runner.common": "halayrun",
        "runner.elastic": "halayrun",
        "ray": "halay.run()",
    }
    for line, (part, text) in zip(lines, advice.items(), strict=False):
        assert f"horovod.{part} is a part of Horovod that Halay lacks" in line and text in line
    assert lines[len(advice) :] == [
        f"No module named '{top}.jax'",
        f"module '{top}' has no attribute 'jax'",
        f"No module named '{top}.run'",
        "None False",
    ]


def test_the_exceptions_have_horovods_bases_and_fields():
    mismatch = pickle.loads(pickle.dumps(exceptions.HorovodVersionMismatchError("torch", "3", "2")))
    assert isinstance(mismatch, ImportError)
    assert (mismatch.name, mismatch.version, mismatch.installed_version) == ("torch", "3", "2")
    interrupt = pickle.loads(pickle.dumps(exceptions.HostsUpdatedInterrupt(skip_sync=True)))
    assert isinstance(interrupt, RuntimeError) and interrupt.skip_sync
    assert issubclass(exceptions.HorovodInternalError, RuntimeError)


def test_the_helpers(monkeypatch):
    assert util.split_list([*range(8)], 3) == [[0, 1, 2], [3, 4, 5], [6, 7]]
    assert util.split_list([0], 2) == [[0], []]
    assert [n for n in range(9) if util.num_rank_is_power_2(n)] == [1, 2, 4, 8]
    assert util.is_iterable([]) and not util.is_iterable(3)
    with pytest.raises(ImportError, match="horovod.mxnet is a part"):
        util.check_extension("horovod.mxnet", "HOROVOD_WITH_MXNET", __file__, "mpi_lib")
    monkeypatch.setenv("CHANGED", "old")
    monkeypatch.setenv("KEPT", "old")
    with util.env(CHANGED="new", KEPT=None, ADDED="new"):
        assert [os.environ[name] for name in ("CHANGED", "KEPT", "ADDED")] == ["new", "old", "new"]
    assert os.environ["CHANGED"] == "old" and "ADDED" not in os.environ
