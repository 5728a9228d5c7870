import subprocess
import sys
import textwrap

import pytest


@pytest.fixture
def plain_python(monkeypatch):
    """The ranks destroy their objects at exit as a user's do. See site/sitecustomize.py."""
    monkeypatch.setenv("HALAY_TEST_PLAIN_PYTHON", "1")


@pytest.fixture
def run(tmp_path):
    """Runs a script on some ranks, with both of its outputs as one text."""

    def run(ranks, script, *arguments, flags=()):
        path = tmp_path / "script.py"
        path.write_text(textwrap.dedent(script))
        command = ["halayrun", *flags, "-np", str(ranks), sys.executable, str(path)]
        command += map(str, arguments)
        return subprocess.run(
            command,
            cwd=tmp_path,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=200,
        )

    return run
