"""`gradwatch.load`, and the filters of `export` under it."""

import html
import math
import subprocess
import sys

import pytest
import torch

import gradwatch
from harness.daemon import refusal
from harness.models import Model, at, break_backward, train

pytest.importorskip("pandas")


def store(job, bad_step=None):
    model = Model()
    optimizer = torch.optim.Adam(model.parameters())
    with gradwatch.Watch(model, optimizer, job=job) as watch:
        return train(
            model, optimizer, watch, 25, fault=at(bad_step, break_backward, model.blocks[1].up)
        )


def test_frames_incidents_and_the_report(daemon):
    store("007")
    results = store('-a "<b>', bad_step=22)
    run = gradwatch.load(daemon.data)
    steps = run.steps()
    assert list(steps.grad_norm) == pytest.approx([norm for _, norm in results])
    assert math.isnan(steps.loss[24]) and steps.overflow.sum() == 3
    assert (run.safe_step, run.incidents[0].origin.tensor) == (21, "blocks.1")
    assert "diverged" in repr(run) and "<b>" not in run._repr_html_()
    assert html.unescape(run._repr_html_().split('srcdoc="')[1]).startswith(
        daemon.run("report", f"--job={run.job}")
    )

    healthy = gradwatch.load(data=[str(daemon.data)], job="007")
    frame = healthy.tensors("activation", "blocks.[01]")
    assert set(zip(frame.job, frame.kind, frame.tensor, strict=True)) == {
        ("007", "activation", f"blocks.{block}") for block in (0, 1)
    }
    assert len(frame) == 50 and healthy.safe_step == 24 and healthy.incidents == []
    assert set(healthy.tensors("grad", "head", rank=0).tensor) == {"head.weight", "head.bias"}
    assert len(healthy.tensors("update", "head.bias")) == 1
    assert healthy.tensors("expert_load").rms.empty
    with pytest.raises(ValueError, match=r"near names: .*head"):
        healthy.tensors(glob="haed")


def test_export_filters_as_show_does(daemon):
    store("job")
    (row,) = daemon.steps("--step", "7", "--kind", "grad", "--rank", "0", "head.b*")
    assert (row["step"], row["rank"], row["tensor"]) == (7, 0, "head.bias")
    assert "no rank 3" in refusal("export", "--data", daemon.data, "--rank", "3")


def test_it_needs_no_pytorch(daemon):
    store("job")
    script = """
import sys
sys.modules["torch"] = None
import gradwatch
print(len(gradwatch.load(sys.argv[1]).steps()))
gradwatch.Watch
"""
    done = subprocess.run(
        [sys.executable, "-c", script, daemon.data], capture_output=True, text=True
    )
    assert done.stdout == "25\n" and "gradwatch.Watch needs PyTorch" in done.stderr
