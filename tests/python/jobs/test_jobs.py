"""How a job of Python ranks starts, is interrupted and ends."""

import importlib.util
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[3]


@pytest.mark.usefixtures("plain_python")
def test_the_example_learns(run):
    job = run(2, (ROOT / "examples" / "train.py").read_text())
    assert job.returncode == 0, job.stdout
    assert float(re.search(r"\[0\] epoch 3: accuracy (\S+)", job.stdout)[1]) > 0.95


@pytest.mark.usefixtures("plain_python")
def test_the_code_in_the_docs_runs(run):
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    blocks = [
        b for page in pages for b in re.findall(r"```python\n(.*?)```", page.read_text(), re.S)
    ]
    launching = [block for block in blocks if "halay.run(" in block]
    assert 0 < len(launching) < len(blocks)
    job = run(3, "\n".join(block for block in blocks if block not in launching))
    assert job.returncode == 0, job.stdout
    subprocess.run([sys.executable, "-c", "\n".join(launching)], check=True, timeout=200)


def test_idle_compute_threads_share_a_large_sum(run, monkeypatch):
    monkeypatch.setenv("LD_PRELOAD", os.environ["HALAY_FAULTY_SYSTEM"])
    monkeypatch.setenv("HALAY_TIMELINE", "timeline.json")
    job = run(
        2,
        """
        import os, numpy, torch
        import halay.torch as hvd

        os.environ["FAULTY_CORES"] = "many"
        hvd.init()
        torch.set_num_threads(2 + hvd.rank())
        # Nothing but the sum can start torch's pool, since numpy does all else.
        pattern = numpy.arange(3_000_001, dtype=numpy.float32)
        before = set(os.listdir("/proc/self/task"))
        for _ in range(5):
            values = pattern + hvd.rank()
            hvd.allreduce_(torch.from_numpy(values), op=hvd.Sum)
            assert numpy.array_equal(values, 2 * pattern + 1)
        print("new threads:", len(set(os.listdir("/proc/self/task")) - before))
        """,
    )
    assert job.returncode == 0, job.stdout
    assert "[0] new threads: 1" in job.stdout and "[1] new threads: 2" in job.stdout, job.stdout


def test_another_torch_is_refused_with_the_remedy():
    script = "import torch; torch.__version__ = '2.99.0'; import halay.torch"
    result = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=100
    )
    assert "HorovodVersionMismatchError: Halay was built for torch 2." in result.stderr
    assert "this is torch 2.99.0" in result.stderr
    assert "pip install --force-reinstall" in result.stderr


def test_ctrl_c_interrupts_each_kind_of_wait(run):
    job = run(
        2,
        """
        import os, signal, threading, time, torch
        import halay.torch as hvd

        def interrupted(label, wait):
            # Another thread sends it, which it could not if the wait held the GIL.
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
            try:
                wait()
                time.sleep(5)
            except KeyboardInterrupt:
                print("interrupted", label)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        hvd.init()
        x = torch.ones(2, requires_grad=True)
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([x], 0.1))
        total = hvd.allreduce(x, name="forward").sum()
        if hvd.rank() == 0:
            handle = hvd.allreduce_async(torch.ones(1), name="late", op=hvd.Sum)
            interrupted("synchronize", lambda: hvd.synchronize(handle))
            interrupted("allreduce", lambda: hvd.allreduce(torch.ones(9), name="never"))
            interrupted("backward", total.backward)
            interrupted("step", optimizer.step)
            interrupted("barrier", hvd.barrier)
            open("go", "w").close()
            print("then", hvd.synchronize(handle).item())
            interrupted("shutdown", hvd.shutdown)
            open("end", "w").close()
        else:
            while not os.path.exists("go"):
                time.sleep(0.05)
            hvd.allreduce(torch.ones(1), name="late", op=hvd.Sum)
            while not os.path.exists("end"):
                time.sleep(0.05)
        """,
    )
    assert job.returncode == 0, job.stdout
    kinds = re.findall(r"interrupted (\w+)", job.stdout)
    assert kinds == ["synchronize", "allreduce", "backward", "step", "barrier", "shutdown"]
    assert "then 2.0" in job.stdout


@pytest.mark.usefixtures("plain_python")
def test_an_exception_on_one_rank_ends_the_job(run):
    job = run(
        3,
        """
        import time, torch
        import halay.torch as hvd
        hvd.init()
        hvd.allreduce_async_(torch.ones(3), name=f"pending{hvd.rank()}")
        if hvd.rank() == 1:
            raise KeyError("a bug")
        try:
            while True:
                hvd.barrier()
        except hvd.HorovodInternalError as error:
            time.sleep(1.5)
            print("saved after", error)
        """,
    )
    assert job.returncode == 1
    assert "[1] KeyError: 'a bug'" in job.stdout
    assert len(re.findall(r"saved after .*rank 1 .* exited with code 1", job.stdout)) == 2
    assert re.search(r"rank 1 \(\S+\) failed first", job.stdout.splitlines()[-1])


@pytest.mark.usefixtures("plain_python")
def test_daemon_threads_may_be_inside_ops_at_exit(run):
    job = run(
        2,
        """
        import threading, time, torch
        import halay.torch as hvd

        def beat(name, op):
            while True:
                op(torch.ones(1), name=name)

        hvd.init()
        own = str(hvd.rank())
        for arguments in ("a", hvd.allreduce), ("b", hvd.allreduce_), (own, hvd.allreduce):
            threading.Thread(target=beat, args=arguments, daemon=True).start()
        time.sleep(0.5)
        hvd.barrier()
        """,
    )
    assert job.returncode == 0, job.stdout


@pytest.mark.usefixtures("plain_python")
def test_a_job_restarts_among_some_ranks_and_leaves_ops_behind(run, tmp_path):
    job = run(
        3,
        """
        import pathlib, numpy, pytest, torch
        import halay.torch as hvd
        hvd.init(process_sets="dynamic")
        rank, pair = hvd.rank(), hvd.add_process_set([0, 1])
        hvd.start_timeline(pathlib.Path("timeline.json"))
        model = torch.nn.Linear(4, 4)
        hvd.broadcast_parameters(model.state_dict(), 0)
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1))
        for _ in range(20):
            optimizer.zero_grad()
            model(torch.randn(2, 4)).sum().backward()
            optimizer.step()
        hvd.shutdown()
        assert pair.process_set_id is None
        with pytest.raises(hvd.HorovodInternalError):
            hvd.allreduce(torch.ones(1))
        with pytest.raises(ValueError, match="no rank 7"):
            hvd.init(process_sets=[hvd.ProcessSet([7])])
        if rank != 1:
            hvd.init([2, 0])
            print("now", hvd.rank(), hvd.allgather_object(rank))
            hvd.allreduce_async_(torch.from_numpy(numpy.ones(1_000_000)))
        """,
    )
    assert job.returncode == 0, job.stdout
    assert sorted(job.stdout.splitlines()) == ["[0] now 1 [2, 0]", "[2] now 0 [2, 0]"]
    command = ["halay-report", "--json", tmp_path / "timeline.json"]
    report = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    assert (report["ranks"], report["steps"]) == (3, 20)


def test_communicators_make_a_job_and_a_set(run):
    if not importlib.util.find_spec("mpi4py"):
        pytest.skip("needs mpi4py")
    job = run(
        4,
        """
        import torch
        from mpi4py import MPI
        import halay.torch as hvd
        rank = MPI.COMM_WORLD.rank
        three = MPI.COMM_WORLD.Split(0 if rank else MPI.UNDEFINED, -rank)
        if three:
            part = hvd.ProcessSet(three.Split(rank % 2))
            hvd.init(three, [part])
            total = hvd.allreduce(torch.tensor(rank), op=hvd.Sum).item()
            gathered = hvd.allgather(torch.tensor([rank]), process_set=part)
            print(hvd.rank(), total, part.ranks, gathered.tolist())
        """,
    )
    assert job.returncode == 0, job.stdout
    assert sorted(job.stdout.splitlines()) == [
        "[1] 2 6 [0, 2] [3, 1]",
        "[2] 1 6 [1] [2]",
        "[3] 0 6 [0, 2] [3, 1]",
    ]


def test_optimizers_go_on_in_a_job_of_other_ranks(run):
    job = run(
        3,
        """
        import os, torch
        import halay.torch as hvd
        me = int(os.environ["OMPI_COMM_WORLD_RANK"])
        os.environ.update(WORLD_SIZE="3", RANK=str(me))  # As some scripts set them.

        class Doubled:
            compress = staticmethod(lambda tensor: (tensor * 2, None))
            decompress = staticmethod(lambda tensor, context: tensor / 2)

        def make(weight, **options):
            return hvd.DistributedOptimizer(torch.optim.SGD([weight], 1), op=hvd.Sum, **options)

        hvd.init([0, 1] if me < 2 else [2])
        weights = [torch.nn.Parameter(torch.zeros(1)) for _ in range(3)]
        unused = [make(torch.nn.Parameter(torch.zeros(1))) for _ in range(me // 2)]
        plain, encoded = make(weights[0]), make(weights[1], compression=Doubled)
        scaled, scaler = make(weights[2]), torch.amp.GradScaler("cpu", 4)
        scatter = torch.compile(lambda x: hvd.reducescatter(x).shape[0], backend="eager")
        scatter(torch.ones(12))
        scaler.scale(sum(weights)).backward()  # A step that never ends.
        scaler.unscale_(scaled)
        hvd.shutdown()
        hvd.init()
        for _ in range(2):
            ((weights[0] + weights[1] + scaler.scale(weights[2])) * (me + 1)).backward()
            plain.step(), encoded.step(), scaler.step(scaled), scaler.update()
            plain.zero_grad(), encoded.zero_grad(), scaled.zero_grad()
        print("got", [weight.item() for weight in weights], scatter(torch.ones(12)))

        # A new one takes the parameter over, and counts a result that was kept only once.
        new = make(weights[0], sparse_as_dense=True)
        for _ in range(2):
            (weights[0] * (me + 1)).backward()
            new.step()
        print("sum", weights[0].grad.item())
        """,
    )
    assert job.returncode == 0, job.stdout
    assert job.stdout.count("got [-12.0, -12.0, -12.0] 4") == 3, job.stdout
    assert job.stdout.count("sum 12.0") == 3


def test_no_gradient_of_a_failed_round_reaches_the_next(run):
    job = run(
        3,
        """
        import gc, os, torch
        import halay.torch as hvd
        hvd.init()
        kept, remade, combined = (torch.nn.Parameter(torch.zeros(1)) for _ in range(3))
        sgd = lambda weight: torch.optim.SGD([weight], 1)
        lasting = hvd.DistributedOptimizer(sgd(kept), backward_passes_per_step=2)
        adasum = hvd.DistributedOptimizer(sgd(combined), op=hvd.Adasum)
        state = hvd.elastic.TorchState(torch.nn.ParameterList([kept, remade, combined]), step=0)

        @hvd.elastic.run
        def train(state):
            brief = hvd.DistributedOptimizer(sgd(remade))
            try:
                while state.step < 4:
                    for _ in range(2):
                        ((kept + remade) * (hvd.rank() + 1) + combined).backward()
                        if (hvd.size(), hvd.rank(), state.step) == (3, 0, 2):
                            os.kill(os.getpid(), 9)
                        hvd.barrier()
                    for optimizer in brief, lasting, adasum:
                        optimizer.step()
                        optimizer.zero_grad()
                    state.step += 1
                    state.commit()
            finally:
                brief = optimizer = None
                gc.collect()

        train(state)
        print("got", kept.item(), remade.item(), combined.item())
        """,
        flags=["--min-np", "2"],
    )
    assert job.returncode == 0, job.stdout
    assert job.stdout.count("got -14.0 -14.0 -8.0") >= 2, job.stdout


def test_a_job_without_mpi_says_so_loads_none_and_keeps_its_children_out(run):
    job = run(
        3,
        """
        import os, pathlib, torch
        import halay.torch as hvd
        me = int(os.environ["HOROVOD_RANK"])
        assert hvd.gloo_built() and hvd.gloo_enabled() and not hvd.mpi_enabled()
        hvd.init([2, 0] if me != 1 else [1])
        among = hvd.rank(), hvd.allreduce(torch.tensor(me), op=hvd.Sum).item()
        hvd.shutdown()
        hvd.init()
        assert hvd.gloo_enabled() and not hvd.mpi_enabled()
        loader = torch.utils.data.DataLoader(range(me + 2), num_workers=1)
        total = hvd.allreduce(sum(loader), op=hvd.Sum).item()
        try:
            hvd.mpi_threads_supported()
        except ValueError:
            print(*among, total, "libmpi" in pathlib.Path("/proc/self/maps").read_text())
        """,
        flags=["--gloo"],
    )
    assert job.returncode == 0, job.stdout
    assert sorted(job.stdout.splitlines()) == [
        "[0] 1 2 10 False",
        "[1] 0 1 10 False",
        "[2] 0 2 10 False",
    ]


def test_the_compile_backend_lets_gradients_leave_during_backward(run, tmp_path):
    job = run(
        2,
        """
        import os, torch
        os.environ["HALAY_HOST_ID"] = os.environ["OMPI_COMM_WORLD_RANK"]
        import halay.torch as hvd
        hvd.init()
        hvd.start_timeline("timeline.json")
        for name, backend in ("whole", "aot_eager"), ("cut", hvd.compile_backend("aot_eager", 1)):
            torch.manual_seed(0)
            torch.compiler.reset()
            layers = [torch.nn.Linear(256, 256, bias=False, device=hvd.device()) for _ in range(3)]
            model = torch.nn.Sequential(*layers)
            sgd = torch.optim.SGD(model.parameters(), 0.01)
            optimizer = hvd.DistributedOptimizer(sgd, model.named_parameters(prefix=name))
            compiled = torch.compile(model, backend=backend)
            for step in range(2):
                optimizer.zero_grad()
                x = torch.randn(4, 256, device=hvd.device(), requires_grad=True)
                loss = compiled(x * 1).sum()
                node = loss.grad_fn.next_functions[0][0]
                while True:  # To the piece that has the first layer.
                    inner = [n for n, _ in node.next_functions if n and "Compiled" in n.name()]
                    if not inner:
                        break
                    node = inner[0]
                span = hvd.Span(f"{name} first layer {step}")
                node.register_prehook(lambda _: span.__enter__() and None)
                node.register_hook(lambda *_: span.__exit__())
                loss.backward()
                optimizer.step()
        hvd.mark_step()
        hvd.stop_timeline()
        """,
    )
    assert job.returncode == 0, job.stdout
    events = json.loads((tmp_path / "timeline.json").read_text())

    def start_of(name):
        named = [e for e in events if e.get("name", "").startswith(name) and e.get("ph") in "Xb"]
        return max(e["ts"] for e in named if e["pid"] == 1)

    assert start_of("grad.cut.2.weight") < start_of("cut first layer 1")
    assert start_of("grad.whole.2.weight") > start_of("whole first layer 1")


def test_the_script_for_gpus_rehearses_on_cpus(run, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests" / "gpu"), prepend=os.pathsep)
    job = run(2, (ROOT / "tests" / "gpu" / "training.py").read_text(), "--rehearse")
    assert job.returncode == 0, job.stdout
    assert job.stdout.count(" passed") == 13
