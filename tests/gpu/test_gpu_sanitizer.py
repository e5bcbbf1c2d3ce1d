"""Watched steps under each of compute-sanitizer's tools."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness import run
from harness.accelerator import DEVICE, ON_GPU, needs_device

pytestmark = needs_device
JOB = [sys.executable, Path(__file__).with_name("watched_step.py"), DEVICE]
TOOLKIT = os.environ.get("CUDA_HOME", "/usr/local/cuda")
SANITIZER = shutil.which("compute-sanitizer") or shutil.which(f"{TOOLKIT}/bin/compute-sanitizer")


def assert_both_steps_were_observed(daemon):
    assert len(daemon.tensors("activation", 1)) == 20
    assert len(daemon.steps("--updates")) == 12
    assert [incident["first_step"] for incident in daemon.overflows()] == [1]


def test_the_steps_with_no_tool(daemon):
    run(*JOB)
    assert_both_steps_were_observed(daemon)


@pytest.mark.skipif(not SANITIZER, reason="there is no compute-sanitizer")
@pytest.mark.skipif(not ON_GPU, reason="compute-sanitizer needs a GPU")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck", "initcheck"])
def test_the_steps_under(tool, daemon, monkeypatch):
    monkeypatch.setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")  # Or a read past a tensor is valid.
    # Only what kernels do is checked: libraries probe with calls that fail, and copy spare bytes.
    quiet = ["--report-api-errors", "no", "--check-api-memory-access", "no"]
    command = [SANITIZER, "--tool", tool, "--error-exitcode", "9", *quiet, *JOB]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if "Device not supported" in done.stdout:
        pytest.skip("compute-sanitizer does not support this device")
    assert done.returncode == 0, done.stdout
    assert_both_steps_were_observed(daemon)
