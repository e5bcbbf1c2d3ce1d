"""The whole shim on the CUDA back end's real code, with a double of the CUDA runtime."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest

from harness import ROOT
from harness.models import place
from harness.oracle import EVERY_SIGNAL, assert_updates

MODULES = list(ROOT.glob("build/double/_core*.so"))
pytestmark = pytest.mark.skipif(not MODULES, reason="built without nvcc")


def on_double(job, size, folder):
    """Each rank's result, and what gradwatch said on it."""
    command = [sys.executable, Path(__file__).with_name("on_double.py"), MODULES[0], job]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    path = f"{ROOT}/tests:{ROOT}/examples:{ROOT}/shim/python"
    options["env"] = os.environ | {"PYTHONPATH": path}
    ranks = [
        subprocess.Popen([*command, str(r), str(size), folder], **options) for r in range(size)
    ]
    try:
        outputs = [rank.communicate(timeout=200) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0] * size, outputs
    return [
        (
            json.loads(out.splitlines()[-1]),
            [line for line in err.splitlines() if line.startswith("gradwatch:")],
        )
        for out, err in outputs
    ]


def test_a_nan_under_ddp_is_traced_by_the_cuda_kernels(daemon, folder):
    for (results, calls), said in on_double("nan", 2, folder):
        assert [flag for flag, _ in results] == [False, False, True]
        assert math.isfinite(results[0][1]) and calls["launches"] > 0 and said == []
    assert [place(each) for each in daemon.overflows()] == [(2, 1, "backward", "blocks.2")]


def test_a_gpt2_step_under_ddp_takes_at_most_60_launches(folder):
    for counts, said in on_double("gpt2", 2, folder):
        print(counts)
        assert all("daemon" in line for line in said)
        # At the least, each of 16 modules' outputs and their gradients.
        first, plain, update, sampled = (each["launches"] for each in counts)
        assert 32 < plain <= first <= 60
        assert update == math.ceil(148 / 32)
        # Each block's attention and the leftover gradients, but not the second step's batch.
        assert sampled == plain + 12 + 1 - 1
        assert all(step["allocations"] == step["syncs"] == 0 for step in counts)


def test_the_cuda_kernel_reads_the_update_and_no_signal_waits_or_allocates(daemon, folder):
    (((expected, calls), said),) = on_double("signals", 1, folder)
    assert calls["allocations"] == calls["syncs"] == 0 and said == []
    assert_updates(daemon, 1, expected)
    assert all(daemon.tensors(kind, 1) for kind in EVERY_SIGNAL.keys() - {"update"})


def test_an_8b_model_allocates_nothing_from_the_watch_to_step_200(folder):
    (((elements, calls), said),) = on_double("llama_8b", 1, folder)
    assert elements > 8e9 and all("daemon" in line for line in said)
    assert calls["launches"] >= 3 * 201
    assert calls["allocations"] == calls["syncs"] == 0


@pytest.mark.parametrize(
    ("job", "cause"),
    [("full", "is full"), ("sticky", "earlier work has left the GPU in error")],
)
def test_a_gpu_that_fails_costs_one_line_and_the_norm_stays_right(daemon, folder, job, cause):
    ((norm_is_right, (line,)),) = on_double(job, 1, folder)
    assert norm_is_right and cause in line and "internal error" not in line
