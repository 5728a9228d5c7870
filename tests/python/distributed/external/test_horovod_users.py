"""Libraries that import Horovod, each against one process, and halay.run() in a notebook."""

import os
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from jupyter_client.manager import start_new_kernel
from launching import run

pytestmark = pytest.mark.external


@pytest.mark.parametrize(
    "script, launcher", [("train_pyro.py", ["halayrun", "-np", 3]), ("train_ignite.py", [])]
)
def test_a_library_trains_as_one_process_does(tmp_path, script, launcher):
    script = Path(__file__).with_name(script)
    run([sys.executable, script], tmp_path)
    expected = torch.load(tmp_path / "0.pt")
    assert expected
    os.remove(tmp_path / "0.pt")
    run([*launcher, sys.executable, "-m", "halay", script, "horovod"], tmp_path)
    for rank in range(3):
        found = torch.load(tmp_path / f"{rank}.pt")
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


class Notebook:
    def __init__(self, folder):
        self.kernel, self.client = start_new_kernel(cwd=folder)

    def run(self, cell, on_output=lambda text: None):
        """The reply, with all that the cell has printed as "output"."""
        output = []

        def take(message):
            if message["msg_type"] == "stream":
                output.append(message["content"]["text"])
                on_output("".join(output))

        cell = textwrap.dedent(cell)
        reply = self.client.execute_interactive(cell, output_hook=take, timeout=120)
        return reply["content"] | {"output": "".join(output)}

    def check(self, cell, **options):
        reply = self.run(cell, **options)
        assert reply["status"] == "ok", "\n".join([reply["output"], *reply["traceback"]])
        return reply["output"]


@pytest.fixture
def notebook(tmp_path):
    yield (notebook := Notebook(tmp_path))
    notebook.client.stop_channels()
    notebook.kernel.shutdown_kernel(now=True)


def test_training_from_a_notebook(notebook, tmp_path):
    (tmp_path / "beside.py").write_text("RATE = 0.1")
    notebook.check("""
        import os, time, torch
        import halay, halay.torch as hvd
        import beside

        class Net(torch.nn.Linear):
            def forward(self, x):
                return super().forward(x).tanh()

        def train(model, x, everyone=hvd.global_process_set):
            hvd.init()
            sgd = torch.optim.SGD(model.parameters(), lr=beside.RATE)
            optimizer = hvd.DistributedOptimizer(sgd, model.named_parameters())
            for _ in range(5):
                optimizer.zero_grad()
                model(x[hvd.rank() :: everyone.size()]).square().mean().backward()
                optimizer.step()
            torch.save(model, f"{hvd.rank()}.pt")
            return model
    """)
    notebook.check("""
        hvd.init()
        model, x = Net(4, 2), torch.randn(12, 4)
        trained = halay.run(train, (model, x), np=3)
        trained.append(torch.load("2.pt", weights_only=False))
        assert not torch.allclose(trained[0].weight, model.weight)
        train(model, x)
        for each in trained:
            assert type(each) is Net
            torch.testing.assert_close(each.weight, model.weight)
    """)
    notebook.check("""
        large = torch.rand(75_000_000)
        def scale(tensor):
            import horovod.torch as hvd
            hvd.init()
            return tensor.mul_(hvd.rank() + 2)
        for rank, result in enumerate(halay.run(scale, [large], np=2)):
            assert torch.equal(result, large * (rank + 2))
    """)


def test_output_errors_and_the_stop_button(notebook, tmp_path):
    notebook.check("""
        import os, time
        import halay

        class Diverged(Exception):
            pass

        def wait_for(name):
            print("waiting")
            while not os.path.exists(name):
                time.sleep(0.01)

        def diverge():
            raise Diverged("at step", 7)  # A line of the cell.
    """)

    def once_both_wait(action):
        return lambda output: output.count("] waiting\n") == 2 and action()

    go_on = once_both_wait((tmp_path / "seen").touch)
    notebook.check("halay.run(wait_for, ['seen'], np=2)", on_output=go_on)

    reply = notebook.run("halay.run(diverge, np=2)")
    assert (reply["ename"], reply["evalue"]) == ("Diverged", "('at step', 7)")
    assert "# A line of the cell." in "".join(reply["traceback"])

    stop = once_both_wait(notebook.kernel.interrupt_kernel)
    reply = notebook.run("halay.run(wait_for, ['never'], np=2)", on_output=stop)
    assert reply["ename"] == "KeyboardInterrupt"
    notebook.check("""
        import psutil
        assert not psutil.Process().children(recursive=True)
        assert halay.run(lambda: os.environ["RANK"], np=2) == ["0", "1"]
    """)
