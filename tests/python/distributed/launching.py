"""Starts commands as a user would, on this host and on two test hosts."""

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

HOSTS_SCRIPT = Path(__file__).resolve().parents[3] / "benchmarks" / "hosts"
SCRIPTS = Path(__file__).resolve().parent / "scripts"
NOTICE = "halay: torch.distributed runs on Halay"

# $0 is the script for the hosts. It ends with its input, and so does all that runs on the hosts.
SET_UP = """
for place in /run /dev/shm; do mount -t tmpfs -o mode=755 none $place; done
printf '%s\\n' '127.0.0.1 localhost' '10.77.0.1 testhost1' '10.77.0.2 testhost2' >/run/hosts
mount --bind /run/hosts /etc/hosts
"$0" up 2
echo ready
read -r _
"""
SLURM = """
ClusterName=test
SlurmctldHost=testhost1
AuthType=auth/none
CredType=cred/none
SlurmUser=root
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd.%n.pid
StateSaveLocation=/run/slurm-state
SlurmdSpoolDir=/run/slurm-%n
TmpFS=/run/slurm-%n
NodeName=testhost1 CPUs=2
NodeName=testhost2 CPUs=1
PartitionName=all Nodes=ALL Default=YES
"""


def run(command, folder, limit=120, status=0, **variables):
    """Returns both outputs as one text."""
    launchers = "RANK", "WORLD_SIZE", "LOCAL_", "MASTER_", "SLURM_", "TORCHELASTIC_"
    env = {name: value for name, value in os.environ.items() if not name.startswith(launchers)}
    env |= {"OMP_NUM_THREADS": "1", "OMPI_MCA_mpi_yield_when_idle": "1"}
    env |= {name: str(value) for name, value in variables.items()}
    log = folder / "output"
    with open(log, "w") as output:
        process = subprocess.Popen(
            list(map(str, command)),
            cwd=folder,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    for ending in signal.SIGTERM, signal.SIGKILL:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(limit if ending == signal.SIGTERM else 5)
            break
        os.killpg(process.pid, ending)
        status = "an end in time"
    assert process.wait() == status, log.read_text()
    return log.read_text()


def require(has, what):
    if not has:
        (pytest.fail if os.environ.get("HALAY_TEST_NEEDS_HOSTS") else pytest.skip)(f"needs {what}")


class Hosts:
    """testhost1 and testhost2, with mounts and processes of their own."""

    def __init__(self, folder):
        if os.geteuid() != 0:
            pytest.skip("needs root, to make network namespaces")
        unshare = ["unshare", "--mount", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
        require(
            shutil.which("ip") and subprocess.call([*unshare, "true"]) == 0,
            "iproute2 and the right to make namespaces",
        )
        self.folder, self.servers = folder, []
        self.keeper = subprocess.Popen(
            [*unshare, "sh", "-ec", SET_UP, HOSTS_SCRIPT],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self.keeper.stdout.readline() == b"ready\n"

    def close(self):
        self.keeper.communicate(timeout=30)
        for server in self.servers:
            server.wait(30)

    def on(self, host, command, folder):
        """A command that runs `command` in a folder on host 1 or 2."""
        spaces = f"/proc/{self.keeper.pid}/ns"
        enter = ["nsenter", f"--mount={spaces}/mnt", f"--pid={spaces}/pid_for_children"]
        words = ["env", "-C", folder, f"SLURM_CONF={self.folder}/slurm.conf", *command]
        return [*enter, str(HOSTS_SCRIPT), f"10.77.0.{host}", "exec " + shlex.join(map(str, words))]

    def start_slurm(self):
        if self.servers:
            return
        require(
            os.path.exists("/usr/sbin/slurmctld") and os.path.exists("/usr/sbin/slurmd"),
            "Debian's slurmctld, slurmd and slurm-client",
        )
        (self.folder / "slurm.conf").write_text(SLURM)
        (self.folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        self.serve(1, "slurmctld")
        self.await_nodes("2 unk")
        for host in 1, 2:
            self.serve(host, "slurmd")
        self.await_nodes("2 idle")

    def serve(self, host, program):
        with open(self.folder / f"{program}.{host}.log", "w") as log:
            command = self.on(host, [f"/usr/sbin/{program}", "-D"], self.folder)
            self.servers.append(subprocess.Popen(command, stdout=log, stderr=log))

    def await_nodes(self, state):
        deadline = time.monotonic() + 60
        command = self.on(1, ["sinfo", "-ho", "%D %t"], self.folder)
        while (
            state
            not in (
                found := subprocess.run(command, capture_output=True, text=True, timeout=60)
            ).stdout
        ):
            assert time.monotonic() < deadline, found
            time.sleep(0.1)
