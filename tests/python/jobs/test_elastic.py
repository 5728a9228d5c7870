"""Jobs whose ranks change. Their weights must be those of one process on the committed batches.

A process takes seconds to import torch, so each job goes through many events.
"""

import collections
import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import halay

TESTS = Path(__file__).resolve().parents[1]
sys.path += [str(TESTS / "distributed"), str(TESTS / "scripts")]
import elastic_training  # noqa: E402
from launching import HOSTS_SCRIPT, Hosts  # noqa: E402
from launching import run as launch  # noqa: E402

A, B = "10.77.0.1", "10.77.0.2"
KILL, GIVE_UP = ("signal", "SIGKILL"), ("give up",)
DISCOVERY = "--host-discovery-script", "cat hosts"


def event(*do, at="step", rank=0, worker=None, size=None):
    return {"do": do, "at": at, "rank": rank, "worker": worker, "size": size}


def await_size(size):
    return event("nothing", size=size)


class Job:
    def __init__(self, folder):
        self.folder = folder

    def plan(self, events, hosts=(), **options):
        (self.folder / "done").mkdir()
        (self.folder / "hosts").write_text("\n".join(hosts))
        (self.folder / "plan.json").write_text(json.dumps({"events": events, **options}))
        self.events = len(events)

    def run(self, *flags, on=None, status=0):
        command = ["halayrun", *flags, sys.executable, elastic_training.__file__]
        if on:
            command = on.on(1, command, self.folder)
        output = launch(command, self.folder, status=status, PRTE_MCA_plm_ssh_agent=HOSTS_SCRIPT)
        assert len(os.listdir(self.folder / "done")) == self.events, output
        if status == 0:
            self.check_training()
        return output

    def logged(self, kind):
        lines = map(json.loads, (self.folder / "log").read_text().splitlines())
        return [line for line in lines if line["kind"] == kind]

    def rounds(self):
        """For each one in which training went on, the lines of its ranks."""
        rounds = collections.defaultdict(list)
        for line in sorted(self.logged("round"), key=lambda line: (line["round"], line["rank"])):
            rounds[line["round"]].append(line)
        return list(rounds.values())

    def workers(self):
        return [[line["worker"] for line in lines] for lines in self.rounds()]

    def check_training(self):
        initial, history, epochs, weights = torch.load(self.folder / "result.pt")
        model, adam, scheduler, noise = elastic_training.make_training()
        model.load_state_dict(initial)
        for _, _, samples in history:
            adam.zero_grad()
            elastic_training.loss_of(model, samples, noise).backward()
            adam.step()
            scheduler.step()
        torch.testing.assert_close(weights, model.state_dict(), atol=1e-9, rtol=0)

        assert [epoch for epoch, _, _ in history] == sorted(epoch for epoch, _, _ in history)
        for epoch in range(epochs):
            *full, (size, last) = [step[1:] for step in history if step[0] == epoch]
            before = [sample for _, samples in full for sample in samples]
            assert len(set(before)) == len(before)
            assert {*before, *last} == set(range(elastic_training.SAMPLES))
            assert len(before) + len(last) - elastic_training.SAMPLES < size
        for lines in self.rounds():
            assert len({line["step"] for line in lines}) == 1, lines
        self.history = history

    def check_nothing_is_redone(self):
        assert len(self.logged("step")) == sum(size for _, size, _ in self.history)


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


@pytest.fixture
def hosts(tmp_path):
    hosts = Hosts(tmp_path)
    yield hosts
    hosts.close()


def test_the_job_moves_to_another_host(job, hosts):
    moves = [event("hosts", f"{A}:2", f"{B}:2"), event("hosts", f"{B}:2", size=4), await_size(2)]
    # Only check_host_updates() and the ends of epochs can find the changes.
    job.plan(moves, [f"{A}:2"], steps_per_commit=10**6, readers=1)
    job.run("-np", 2, "--min-np", 2, "--reset-limit", 2, *DISCOVERY, on=hosts)
    assert job.workers() == [[0, 1], [0, 1, 2, 3], [2, 3]]
    assert [line["host"] for line in job.rounds()[-1]] == ["testhost2"] * 2
    job.check_nothing_is_redone()
    callbacks = sorted((line["worker"], line["size"]) for line in job.logged("callback"))
    assert callbacks == [(0, 4), (1, 4), (2, 2), (3, 2)]
    assert sorted((line["worker"], line["code"]) for line in job.logged("exit")) == [(0, 0), (1, 0)]
    first_calls = {line["worker"]: line["result"] for line in job.logged("first call")}
    assert first_calls == {0: "done", 1: "done", 2: "done", 3: "done"}


def test_a_move_of_one_rank_takes_two_resets(job):
    job.plan(
        [event("hosts", "127.0.0.1", "localhost"), event("hosts", "localhost", size=2)],
        ["127.0.0.1"],
    )
    output = job.run("-np", 1, "--slots-per-host", 1, "--reset-limit", 1, *DISCOVERY, status=1)
    assert job.workers() == [[0], [0, 1]] and "more than 1 reset" in output


def test_a_host_comes_after_the_job_has_fallen_below_its_minimum(job):
    # The second change follows the first at once, when the rank that it has removed exits.
    job.plan(
        [
            event("hosts", "127.0.0.1:1"),
            event("hosts", "127.0.0.1:1", "localhost:1", at="exit", rank=1),
            event("hosts", "localhost:2", size=2),
        ],
        ["127.0.0.1:2"],
    )
    job.run("-np", 2, "--min-np", 2, *DISCOVERY)
    assert job.workers() == [[0, 1], [0, 2], [2, 3]]
    job.check_nothing_is_redone()


def test_ranks_fail_on_both_hosts_and_one_is_cut_off(job, hosts):
    job.plan(
        [
            event("raise", at="stepped"),
            event(*KILL, at="sync", rank=2),
            event("signal", "SIGSTOP", at="gradients", worker=1, size=4),
            event("cut", at="gradients", worker=2),
        ],
        steps_per_commit=3,
    )
    flags = "--silence-timeout", 3, "--blacklist-cooldown-range", 1, 2
    output = job.run("-np", 4, "--min-np", 1, "-H", f"{A}:2,{B}:2", *flags, on=hosts)
    workers = job.workers()
    assert workers[:2] == [[0, 1, 2, 3], [1, 2]], output
    assert any(len(each) == 4 for each in workers[1:])  # Both slots were filled again.
    assert {line["host"] for line in job.rounds()[-1]} == {"testhost1"}


def test_failures_in_every_part_of_a_step_and_of_a_recovery(job):
    places = ["hook", "forward", "backward", "script", "compiled"]
    places += ["gradients", "unscaled", "stepped"]
    events = [event(*GIVE_UP, at=at, rank=i % 2) for i, at in enumerate(places)]
    events.append(event("fall behind", at="save"))
    for place in "sync", "callback":
        events += [event(*GIVE_UP, rank=2), event(*GIVE_UP, at=place, rank=1)]
    events += [event("signal", "SIGTERM", worker=0), event(*GIVE_UP, at="return", rank=1)]
    job.plan(events, wraps_ops=True, commits_before_step=True)
    job.run("-np", 3, "--min-np", 2)
    workers = job.workers()
    # Rank 0 has failed inside a commit, so the others are ahead of it.
    assert workers[: len(places) + 2] == [[0, 1, 2]] * (len(places) + 1) + [[1, 0, 2]]
    assert sorted(workers[-1]) == [1, 2] and [line["code"] for line in job.logged("exit")] == [0]
    for worker in 1, 2:
        counts = [line["tensors"] for line in job.logged("round") if line["worker"] == worker]
        assert max(counts[1:-2]) == counts[1], counts


def test_a_function_survives_the_death_of_rank_0(job, monkeypatch):
    job.plan([event(*KILL, at="save"), event(*KILL, at="restore", rank=1), await_size(3)])
    monkeypatch.chdir(job.folder)
    assert halay.run(elastic_training.main, np=3, min_np=1) == [(0, 3), (1, 3), (2, 3)]
    job.check_training()
    assert job.workers()[1] == [2]


def test_an_error_of_all_ranks_ends_the_job(job):
    job.plan([], ends_in_mismatch=True)
    output = job.run("-np", 2, "--min-np", 1, status=1)
    assert job.workers() == [[0, 1]] and 'allreduce "uneven"' in output


def test_too_few_ranks_end_the_job_after_the_timeout(job):
    job.plan([event(*KILL, rank=1)])
    flags = "--elastic-timeout", 0.1, "--start-timeout", 100
    output = job.run("-np", 2, "--min-np", 2, *flags, status=1)
    assert job.workers() == [[0, 1]] and "(--elastic-timeout) for 1 more rank" in output


def test_a_newcomer_never_leads_with_its_own_weights(job):
    job.plan([event("hosts", "localhost:2"), event(*KILL, at="sync")], ["localhost:1"])
    output = job.run("-np", 1, *DISCOVERY, status=128 + signal.SIGKILL)
    assert job.workers() == [[0]] and "no rank that holds the state is left" in output


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_commit_inside_a_step_loses_no_gradient(tmp_path, ranks):
    script = TESTS / "scripts" / "elastic_loops"
    output = launch(["halayrun", "-np", ranks, "--min-np", ranks, sys.executable, script], tmp_path)
    assert output.count("all loops are right") == ranks
    assert output.count("commits are put off") == output.count("also average 1 MiB") == 1


def test_a_newcomer_with_a_later_checkpoint_finds_the_call_of_the_job(tmp_path):
    script = TESTS / "scripts" / "elastic_epochs.py"
    output = launch(["halayrun", "-np", 2, "--min-np", 2, sys.executable, script], tmp_path)
    assert "results: [0, 10, 20, 30, 40]" in output and "results: [10, 20, 30, 40]" in output


def test_a_newcomer_gets_the_states_of_earlier_calls(tmp_path):
    script = TESTS / "scripts" / "elastic_phases.py"
    output = launch(["halayrun", "-np", 3, "--min-np", 3, sys.executable, script], tmp_path)
    assert all(f"right as rank {rank} from epoch {rank + 1}" in output for rank in range(3)), output
    assert "exited with code" not in output


def test_survivors_keep_their_own_moments_under_adasum(tmp_path):
    script = TESTS / "scripts" / "elastic_adasum.py"
    output = launch(["halayrun", "-np", 3, "--min-np", 2, sys.executable, script], tmp_path)
    # The job would outlast a rank whose check has failed.
    assert output.count("all moments are right") == 3 and "Traceback" not in output, output
    assert "elastic training cannot use power_sgd" in output


def parents_of_living_processes():
    parents = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            state, parent = path.read_text().rpartition(")")[2].split()[:2]
            if state != "Z":
                parents[int(path.parent.name)] = int(parent)
    return parents


def tree_of(root, parents):
    children = [pid for pid, parent in parents.items() if parent == root]
    return [root, *(pid for child in children for pid in tree_of(child, parents))]


@pytest.mark.usefixtures("plain_python")
def test_loaders_outlast_the_sigterm_of_a_whole_host_but_not_their_rank(tmp_path):
    # Each name gets a daemon of its own. Nothing may be left for the grace period's end to kill.
    (tmp_path / "hosts").write_text("127.0.0.1:2\nlocalhost:1")
    flags = "-np", "3", "--min-np", "1", "--grace-period", "200", *DISCOVERY
    script = TESTS / "scripts" / "elastic_loading.py"
    command = ["timeout", "-k", "1", "100", "halayrun", *flags, sys.executable, script]
    log = tmp_path / "output"

    def wait_for(find):
        while not (found := find()):
            assert job.poll() is None, log.read_text()
            time.sleep(0.05)
        return found

    def await_line(pattern):
        return wait_for(lambda: re.search(pattern, log.read_text()))

    def await_end(processes):
        wait_for(lambda: parents_of_living_processes().keys().isdisjoint(processes))

    with (
        open(log, "w") as output,
        subprocess.Popen(command, cwd=tmp_path, stdout=output, stderr=output) as job,
    ):
        try:
            killed, preempted = (
                int(await_line(rf"rank {n} is process (\d+)\.")[1]) for n in (1, 2)
            )
            parents = parents_of_living_processes()
            host = tree_of(parents[parents[preempted]], parents)
            assert killed not in host and len(host) >= 3 + 6
            for pid in host:
                os.kill(pid, signal.SIGTERM)
            (tmp_path / "signalled").touch()
            line = await_line(r"halayrun: (.*) Round 2 goes on")[1]
            assert line == "rank 2 (localhost) left on SIGTERM.", log.read_text()
            await_end(host)

            family = tree_of(killed, parents_of_living_processes())
            assert len(family) >= 1 + 3
            os.kill(killed, signal.SIGKILL)
            await_end(family)
        finally:
            (tmp_path / "signalled").touch()
            (tmp_path / "end").touch()
    assert job.returncode == 0 and "Traceback" not in log.read_text(), log.read_text()


@pytest.mark.usefixtures("plain_python")
def test_the_example_survives_a_kill():
    example = TESTS.parents[1] / "examples" / "elastic.py"
    command = ["halayrun", "-np", "2", "--min-np", "1", sys.executable, example, "--epochs", "20"]
    with subprocess.Popen(["timeout", "100", *command], stdout=subprocess.PIPE, text=True) as job:
        found = (re.search(r"process (\d+) is rank 0", line) for line in job.stdout)
        os.kill(int(next(filter(None, found))[1]), signal.SIGKILL)
        output = job.stdout.read()
    assert job.returncode == 0 and "is rank 0 of 1" in output, output
    assert float(re.search(r"epoch 20: accuracy (\S+)", output)[1]) > 0.95
