"""The tutorial's commands print what it says that they print."""

import re
import shlex
import subprocess
import sys

from harness import ROOT
from harness.daemon import BINARY

# Ids, attempts, hosts, addresses and measured values differ from run to run.
VARYING = r"(?<=explain )\w{6}(?= --data)|(?<=  id       )\w+|\d{8}-\d{6}-\w+|(?<=rank 0 on )[^,]+|http://\S+"
TIMES = r"(?<=  when     ).*"
VALUES = r"\d*\.\d+(e-\d+)?|\d+(?= bad steps)"


def pattern_of(text):
    text = re.sub(VALUES, "0", re.sub(f"{VARYING}|{TIMES}", "*", text, flags=re.MULTILINE))
    return [line.split() for line in text.splitlines()]


def test_each_command_and_its_output(folder, monkeypatch):
    monkeypatch.delenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", raising=False)  # PyTorch warns of it.
    monkeypatch.delenv("GRADWATCH_JOB")
    (folder / "examples").symlink_to(ROOT / "examples")
    page = (ROOT / "docs/tutorial.md").read_text()
    sessions = re.findall(r"```console\n\$ gradwatch (.*?)\n(.*?)```", page, re.DOTALL)
    assert len(sessions) == 4
    for command, shown in sessions:
        words = [sys.executable if word == "python" else word for word in shlex.split(command)]
        if words[0] == "run":
            words.insert(1, "--http=127.0.0.1:0")
        output = subprocess.check_output(
            [BINARY, *words], cwd=folder, stderr=subprocess.STDOUT, text=True
        )
        output = output.replace(str(folder), "...")
        # The job and the daemon print side by side.
        assert sorted(pattern_of(output)) == sorted(pattern_of(shown))
