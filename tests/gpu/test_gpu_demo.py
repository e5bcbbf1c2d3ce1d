"""The main job, started as a user starts it."""

import sys

from harness import ROOT
from harness.accelerator import DEVICE, ON_GPU, needs_device
from harness.daemon import gradwatch, strict_json
from harness.models import place

pytestmark = needs_device


def test_the_demo_learns_and_its_nan_is_traced(monkeypatch, folder):
    if not ON_GPU:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    job = [*launch, "--local-addr=127.0.0.1", ROOT / "examples/demo.py", folder]
    done = gradwatch("run", "--http=127.0.0.1:0", "--", *job)
    print(done.stdout, done.stderr)
    assert f"training on {DEVICE}," in done.stderr
    losses = [float(line.split()[3]) for line in done.stdout.splitlines() if line[:4] == "step"]
    assert losses[5] < 0.6 * losses[0]
    assert "CRITICAL overflow in tiny-gpt at step 250\n" in done.stderr
    assert f"restart from step 249 or earlier: use {folder}/step-200.pt" in done.stderr
    incidents = strict_json(gradwatch("incidents", "--json").stdout)
    (overflow,) = [each for each in incidents if each["kind"] == "overflow"]
    assert place(overflow) == (250, 1, "forward", "tokens")
    origin = overflow["origin"]
    assert (origin["sample"], origin["operator"], origin["repeated"]) == (11, "aten.div", True)
