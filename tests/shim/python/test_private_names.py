"""A PyTorch that lacks one of the private names that gradwatch uses."""

import math
import os
import subprocess
import sys
from pathlib import Path

import pytest

from harness import ROOT, printed_objects


@pytest.mark.parametrize("how", ["watched", "attached"])
def test_the_job_trains_as_it_would_and_at_most_one_line_is_said(daemon, how):
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("without_names.py"), how],
        env=os.environ | {"PYTHONPATH": f"{ROOT}/tests"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    results = dict(each for line in printed_objects(done.stdout) for each in line.items())
    assert {name: each["error"] for name, each in results.items() if "error" in each} == {}
    bare, whole = results.pop(""), results.pop("none")
    lines = {}
    for name, result in results.items():
        assert result["weights"] == bare["weights"], name
        lines[name] = [line for line in result["said"] if "attached to" not in line]
        for norm, true in zip(result["norms"], whole["norms"], strict=True):
            assert norm == pytest.approx(true) or (math.isnan(norm) and lines[name]), name
    assert not (chatty := {name: said for name, said in lines.items() if len(said) > 1}), str(
        chatty
    )
    assert len(results) > 30 and sum(map(len, lines.values())) > 10
