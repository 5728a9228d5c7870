"""halay.run(). Most functions here do without torch, so that their jobs take under a second."""

import hashlib
import inspect
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
import traceback
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cloudpickle
import pytest

import halay
from halay.common.exceptions import HorovodInternalError

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # The ranks need not import pytest.

with_and_without_mpi = pytest.mark.parametrize("use_gloo", [False, True], ids=["mpi", "direct"])


def rank():
    return int(os.environ["RANK"])


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def descendants(pid):
    parents = {}
    for entry in Path("/proc").glob("[0-9]*"):
        try:
            parent = (entry / "stat").read_text().rpartition(") ")[2].split()[1]
        except (OSError, IndexError):
            continue
        parents[int(entry.name)] = int(parent)
    found = [pid]
    for each in found:
        found += [child for child, parent in parents.items() if parent == each]
    return found[1:]


@pytest.fixture
def start(tmp_path):
    """Starts a caller, whose functions and classes are thus those of __main__."""
    callers = []

    def start(script):
        (tmp_path / "caller.py").write_text(textwrap.dedent(script))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        command = [sys.executable, "caller.py"]
        callers.append(subprocess.Popen(command, cwd=tmp_path, text=True, **pipes))
        return callers[-1]

    yield start
    for caller in callers:
        with caller:
            caller.kill()


@with_and_without_mpi
def test_large_arguments_and_results_and_the_output(capsys, tmp_path, use_gloo):
    data = os.urandom(20_000_003)

    def work(data, *, step):
        print("é from", rank())
        print("warning", file=sys.stderr)
        return hashlib.sha256(data).digest(), data[rank() :: step]

    results = halay.run(
        work, (data,), {"step": 2}, np=3, output_filename=tmp_path, use_gloo=use_gloo
    )
    assert results == [(hashlib.sha256(data).digest(), data[r::2]) for r in range(3)]
    output = capsys.readouterr()
    assert sorted(output.out.splitlines()) == [f"[{r}] é from {r}" for r in range(3)]
    assert sorted(output.err.splitlines()) == [f"[{r}] warning" for r in range(3)]
    assert (tmp_path / "rank.2/stdout").read_text() == "é from 2\n"


def test_threads_run_jobs_side_by_side_in_a_callers_own_job(monkeypatch):
    monkeypatch.setenv("RANK", "7")
    monkeypatch.setenv("WORLD_SIZE", "8")
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "the caller's")

    def job(size):
        return halay.run(lambda: (rank(), os.environ["WORLD_SIZE"]), num_proc=size)

    with ThreadPoolExecutor() as threads:
        assert list(threads.map(job, [1, 2])) == [[(0, "1")], [(0, "2"), (1, "2")]]


def test_the_definitions_of_main_and_the_callers_modules(start, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/added.py").write_text("def name(): return 'added'")
    script = """
        import dataclasses, inspect, pickle, sys
        import halay
        sys.path.append("elsewhere")
        import added

        SCALE = 2

        @dataclasses.dataclass
        class Point:
            x: int
            def scaled(self): return SCALE * self.x

        def work(point):
            import horovod
            assert horovod.run is halay.run and added.name() == "added"
            assert sys.stdin.read() == "" and "SCALE * self.x" in inspect.getsource(point.scaled)
            return Point(point.scaled()), pickle.dumps(point)

        [(point, pickled)] = halay.run(work, [Point(3)])
        assert point == Point(6) and pickle.loads(pickled) == Point(3)
        SCALE = 10
        print(point.scaled(), sys.stdin.read())
    """
    assert start(script).communicate("kept", timeout=60)[0] == "60 kept\n"


class NeedsTwo(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")
        self.second = second


def raise_(error):
    raise error


@pytest.mark.parametrize(
    "action, kind, text",
    [
        (lambda: raise_(NeedsTwo(1, 2)), NeedsTwo, "^1 and 2$"),
        (lambda: raise_(KeyError(threading.Lock())), halay.JobError, "^rank 1 raised KeyError: <"),
        (lambda: threading.Lock(), halay.JobError, "^rank 1 returned a result that cannot be pick"),
        (lambda: sys.exit(0), halay.JobError, r"^rank 1 called sys.exit\(0\) instead"),
        (lambda: os._exit(0), halay.JobError, "^rank 1 exited with code 0 before it returned"),
        (lambda: signal.raise_signal(9), halay.JobError, r"^rank 1 was ended by signal 9 \(Killed"),
    ],
    ids=["own", "unpicklable error", "unpicklable result", "exit", "_exit", "killed"],
)
@with_and_without_mpi
def test_a_failure_is_raised_in_the_caller(action, kind, text, use_gloo):
    with pytest.raises(kind, match=text):
        halay.run(lambda: action() if rank() == 1 else None, np=2, use_gloo=use_gloo)


def test_the_cause_is_raised_although_other_ranks_report_first(tmp_path, capsys):
    """As when a rank shuts down in a `finally`, and so fails the others' ops."""

    def work():
        if rank() == 0:
            wait_until(lambda: len(os.listdir(tmp_path)) == 2)
            raise HorovodInternalError("rank 1 has left")
        told = threading.Event()
        signal.signal(signal.SIGTERM, lambda *_: told.set())
        (tmp_path / str(rank())).touch()
        told.wait(60)
        if rank() == 1:
            raise OSError(28, "the cause")
        sys.exit(3)

    with pytest.raises(OSError, match="the cause") as caught:
        halay.run(work, np=3)
    assert caught.value.errno == 28
    printed = "".join(traceback.format_exception(caught.value))
    assert "rank 1 failed first" in printed and 'raise OSError(28, "the cause")' in printed
    assert "failed first" not in capsys.readouterr().err  # halayrun would name rank 0.


def test_a_thread_cannot_keep_a_failure_from_the_caller():
    def work():
        sys.modules["halay.runner._rank"]._LONGEST_FAILING_EXIT = 0.2
        threading.Thread(target=threading.Event().wait).start()
        raise KeyError("stuck")

    with pytest.raises(KeyError, match="stuck"):
        halay.run(work)


@with_and_without_mpi
def test_a_rank_may_use_both_interfaces_and_its_error_is_the_cause(monkeypatch, use_gloo):
    def work():
        import torch
        import torch.distributed as dist

        import halay.torch as hvd

        dist.init_process_group("gloo")
        total = torch.tensor(dist.get_rank() + 1)
        dist.all_reduce(total)
        dist.destroy_process_group()
        hvd.init()
        try:
            total = hvd.allreduce(total, op=hvd.Sum)
            if hvd.rank() == 1:
                raise ValueError(f"the total is {total}, and MPI is {hvd.mpi_enabled()}")
            hvd.barrier()
        finally:
            hvd.shutdown()

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with pytest.raises(ValueError, match=f"^the total is 6, and MPI is {not use_gloo}$"):
        halay.run(work, np=2, use_gloo=use_gloo)


def test_a_rank_cannot_start_a_job():
    with pytest.raises(RuntimeError, match="in one of its own ranks"):
        halay.run(lambda: halay.run(print))


def test_an_elastic_job_raises_the_error_that_ends_it():
    with pytest.raises(ZeroDivisionError):
        halay.run(lambda: 1 / 0, np=2, min_np=1, cooldown_range=(1, 2), reset_limit=3)
    assert halay.run(rank, min_np=2, host_discovery_script="echo localhost", slots=2) == [0, 1]


@pytest.mark.parametrize(
    "options, kind, text",
    [
        ({"np": 0}, ValueError, "--num-proc"),
        ({"np": 2, "num_proc": 3}, ValueError, "only one"),
        ({"np": 2, "hosts": "localhost:1"}, ValueError, "slot"),
        ({"hosts": "localhost:1", "hostfile": "x"}, ValueError, "not both"),
        ({"use_gloo": True, "use_mpi": True}, ValueError, "not both"),
        ({"min_np": 1, "min_num_proc": 2}, ValueError, "only one"),
        ({"min_np": 3, "max_np": 2}, ValueError, "--max-np"),
        ({"min_np": 1, "cooldown_range": [1]}, ValueError, "two numbers"),
        ({"executable": "/no/python"}, halay.JobError, "/no/python"),
        ({"executable": "false"}, halay.JobError, "rank 0 exited with code 1 before"),
        ({"args": [threading.Lock()]}, TypeError, "cannot pickle"),
    ],
)
def test_bad_options(options, kind, text):
    with pytest.raises(kind, match=text):
        halay.run(print, **options)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
@with_and_without_mpi
def test_the_job_ends_with_the_caller(start, ending, use_gloo):
    script = f"""
        import signal, time
        import halay

        def work():
            try:
                print("working")
                time.sleep(100)
            except KeyboardInterrupt:
                print("saved")

        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            halay.run(work, np=2, use_gloo={use_gloo})
        except KeyboardInterrupt:
            print("interrupted", flush=True)
            input()
    """
    caller = start(script)
    assert all(caller.stdout.readline().endswith("] working\n") for _ in range(2))
    job = descendants(caller.pid)
    assert len(job) >= 5
    caller.send_signal(ending)
    if ending == signal.SIGINT:
        lines = sorted(caller.stdout.readline() for _ in range(3))
        assert lines == ["[0] saved\n", "[1] saved\n", "interrupted\n"]
    wait_until(lambda: not any(map(is_alive, job)))


def test_the_ranks_know_the_source_whatever_cloudpickle_does_with_code(monkeypatch):
    def forget_the_file(code):
        return reduce_code(code.replace(co_filename="<dynamic-code>"))

    table = cloudpickle.Pickler._dispatch_table
    reduce_code = table[types.CodeType]
    monkeypatch.setitem(table, types.CodeType, forget_the_file)  # As from version 3.1.3 on.

    def work():
        return inspect.getsource(work)

    assert halay.run(work) == [inspect.getsource(work)]


def test_the_callers_variables_do_not_number_the_ranks(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "4")
    found = halay.run(lambda: (os.environ["LOCAL_RANK"], os.environ["WORLD_SIZE"]), np=3)
    assert found == [("0", "3"), ("1", "3"), ("2", "3")]
