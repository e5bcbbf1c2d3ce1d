import re
import subprocess
import sys

import pytest
import torch

import gradwatch
from gradwatch import _core
from gradwatch._torch.model import devices
from harness.models import Model, batch, loss_of
from harness.oracle import total_norm


def doctor():
    return subprocess.check_output([sys.executable, "-m", "gradwatch.doctor"], text=True)


def test_the_doctor_reports_the_build_the_device_and_the_daemon(stopped_daemon):
    report = doctor()
    assert f"gradwatch {gradwatch.__version__}, {_core.cuda_build()}" in report
    assert re.search(r"cpu .* self-check passed, \d+ GB/s", report)
    assert f"no answer at {stopped_daemon.address}" in report
    daemon = stopped_daemon.start()
    assert f"answers at {daemon.address}" in doctor()
    assert daemon.metric("streams_refused_total") == 0


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a driver")
def test_with_no_driver_a_gpu_is_refused_by_name():
    problem = devices.why_not_served(torch.device("cuda", 0))
    assert "no NVIDIA driver" in problem or "without nvcc" in problem


def test_after_a_failed_self_check_the_fallback_takes_over_and_says_so(monkeypatch, caplog):
    monkeypatch.setattr(devices, "why_not_served", lambda device: "the self-check failed")
    model = Model()
    with gradwatch.Watch(model) as watch:
        loss_of(model, batch(0)).backward()
        norm = float(watch.step().grad_norm)
    assert norm == pytest.approx(total_norm(p.grad for p in model.parameters()))
    (line,) = caplog.messages
    assert "the self-check failed" in line and "PyTorch supplies the flag and the norm" in line
