"""The package's GPU branches, on a device that is not the CPU. Each test needs its own process."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

from harness import ROOT

END_TO_END = ["origin", "abandoned", "branches", "following", "statistics", "signals", "rerun"]
# The stand-in has no convolution and no running statistics, and some tests mix in CPU tensors.
UNFIT = "batchnorm or not_given or transformers or flan or mask or raises or captured or flex"
BALLOTS = 8 * 512  # Bytes. The allocator's least block, as on a GPU.


def python(*arguments):
    done = subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | {"PYTHONPATH": f"{ROOT}/tests"},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-9000:] + done.stderr[-3000:]
    return done.stdout


def test_the_default_path_never_waits_for_the_device_or_raises_its_peak_memory(daemon):
    results = json.loads(python(Path(__file__).with_name("costs.py")))
    bare, curious, rerun = (results.pop(how) for how in ("bare", "curious", "rerun"))
    assert len(curious["waits"]) == len(bare["waits"]) + 123  # So a wait would be seen.
    for how, result in results.items():
        assert [each for each in result["waits"] if "/gradwatch/" in each[1]] == [], how
        assert len(result["waits"]) == len(bare["waits"]), how
        assert result["peak"] <= bare["peak"] + BALLOTS < 1.01 * bare["peak"], how
        assert len(daemon.steps("--job", "job" if how == "attached" else how)) == 125
    assert rerun["peak"] <= 1.02 * bare["peak"]


def test_the_end_to_end_tests_of_one_rank():
    files = [f"tests/e2e/test_{name}.py" for name in END_TO_END]
    flags = ["-q", "-p", "harness.stand_in", "--numprocesses=0", "--tb=short"]
    said = python("-m", "pytest", "-p", "no:cacheprovider", *flags, "-k", f"not ({UNFIT})", *files)
    assert int(re.search(r"(\d+) passed", said)[1]) > 50
