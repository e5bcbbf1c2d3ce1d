"""The main job, started as a user starts it."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest

from harness import ROOT
from harness.accelerator import DEVICE, ON_GPU, needs_device
from harness.daemon import BINARY, gradwatch, strict_json
from harness.models import place

pytestmark = needs_device


@pytest.mark.long
def test_the_demo_traces_its_nan_and_then_resumes_and_finishes(monkeypatch, folder):
    if not ON_GPU:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("PATH", str(Path(BINARY).parent), prepend=":")
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    demo, data = ROOT / "examples/demo.py", folder / "data"
    job = [*launch, "--local-addr=127.0.0.1", demo, folder]
    done = subprocess.run(
        [sys.executable, demo.with_name("keep_going.py"), data, *job],
        capture_output=True,
        text=True,
        timeout=280,
    )
    print(done.stdout, done.stderr)
    assert done.returncode == 0 and f"training on {DEVICE}," in done.stderr
    logged = [line.split() for line in done.stdout.splitlines() if line[:4] == "step"]
    assert [int(words[1]) for words in logged] == [0, 50, 100, 150, 200, 250, 250, 300]
    assert float(logged[-1][3]) < 0.6 * float(logged[0][3])

    stopped, resumed = done.stderr.split("starting again, without offset=")
    (line,) = [n for n, text in enumerate(demo.read_text().split("\n"), 1) if "/ real.cum" in text]
    assert "CRITICAL overflow in tiny-gpt at step 250\n" in stopped
    assert f'rank 1 on {socket.gethostname()}, in the forward pass of module "tokens"' in stopped
    assert f"examples/demo.py:{line}; a rerun repeated it bit for bit" in stopped
    assert f"restart from step 249 or earlier: use {folder}/step-200.pt" in stopped
    assert "tiny-gpt: diverged" in stopped
    assert f"resuming from {folder}/step-200.pt" in resumed and "tiny-gpt: finished" in resumed
    assert gradwatch("checkpoint", "--data", data).stdout == f"{folder}/step-300.pt\n"

    incidents = strict_json(gradwatch("incidents", "--data", data, "--json").stdout)
    (overflow,) = [each for each in incidents if each["severity"] != "info"]
    assert place(overflow) == (250, 1, "forward", "tokens")
    origin = overflow["origin"]
    assert (origin["sample"], origin["operator"], origin["repeated"]) == (11, "aten.div", True)
