"""Reading timelines, and what halay-report says about them."""

import json
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
SCRIPT = ROOT / "tests/report/ddp_script.py"


def place_of(code):
    """What the timeline calls the one line of the script that has this code."""
    (number,) = (n for n, line in enumerate(SCRIPT.read_text().splitlines(), 1) if code in line)
    return f"{SCRIPT.name}:{number}"


class Report(dict):
    """The JSON, with the findings by their ids and the printed text on one line."""

    def __init__(self, *traces):
        super().__init__(json.loads(subprocess.check_output(["halay-report", "--json", *traces])))
        self.text = " ".join(subprocess.check_output(["halay-report", *traces], text=True).split())
        self.findings = {
            each["id"]: " ".join((each["title"], each["evidence"], each["fix"]))
            for each in self["findings"]
        }
        for foreign in "hvd.", "halay::", "DistributedOptimizer":
            assert foreign not in self.text, self.text

    def finds(self, name, *words):
        """Asserts that this is the only finding, and that it has the words."""
        assert set(self.findings) == {name}, self.text
        for each in words:
            assert each in self.findings[name]

    def finds_nothing(self):
        assert "No findings" in self.text, self.text
