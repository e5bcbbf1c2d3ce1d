"""`make test-kit`: the built GPU kit, rehearsed on what a GPU node has and no more.

The file's name keeps it out of `make test`.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from harness import ROOT, run
from harness.mounts import hiding_what_the_wheel_bundles, with_mounts
from kit.stages import STAGES

pytestmark = pytest.mark.timeout(3600)

# As `ip link set lo up`, which not every machine has.
LOOPBACK_UP = (
    "import fcntl, socket, struct; "
    'fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))'
)


@pytest.fixture(scope="module")
def python():
    """Of a new environment, or of the one that KIT_ENV names."""
    with tempfile.TemporaryDirectory() as new:
        python = Path(os.environ.get("KIT_ENV") or new, "bin/python").absolute()
        if python.is_relative_to(new):
            run(run(ROOT / "scripts/find-python", "3.12").strip(), "-m", "venv", new)
            frameworks = "lightning", "transformers", "accelerate"
            run(python, "-m", "pip", "install", "torch==2.11.*", "pytest", *frameworks)
        yield python


@pytest.fixture
def on_a_node(python, folder):
    """Runs Python beside a read-only copy of the kit, with no network, gRPC or built checkout."""
    kit = shutil.copytree(ROOT / "dist/gpu-kit", folder / "gpu-kit")
    script = [
        f"{sys.executable} -c '{LOOPBACK_UP}'",
        f"mount --bind --read-only {kit} {kit}",
        hiding_what_the_wheel_bundles(),
        *(f"mount -t tmpfs none {ROOT / name}" for name in ("build", "shim", "tests", "kit")),
    ]
    prefix = with_mounts("; ".join(script), "--net")

    def start(*arguments, path="/usr/bin:/bin", **options):
        command = [*prefix, "env", "-i", f"PATH={path}", f"HOME={folder}", python, *arguments]
        return subprocess.run(command, cwd=folder, text=True, **options)

    return start


def rehearse(on_a_node, output, *stages, **options):
    shutil.rmtree(output, ignore_errors=True)
    done = on_a_node("gpu-kit/run", "--rehearse", "--output", output, *stages, **options)
    assert done.returncode == 0, f"the logs are in {output}"
    assert {each.name for each in output.iterdir()} == {"results.json", "logs.tar.gz"}
    report = json.loads((output / "results.json").read_text())
    return report, {stage["name"]: stage for stage in report["stages"]}


def test_the_node_has_no_network_and_no_grpc(on_a_node):
    interfaces = "import socket; print(socket.if_nameindex())"
    assert on_a_node("-c", interfaces, capture_output=True).stdout == "[(1, 'lo')]\n"
    load = ["-c", "import ctypes; ctypes.CDLL('libgrpc++.so')"]
    run(sys.executable, *load)
    assert "OSError" in on_a_node(*load, capture_output=True).stderr


def test_the_whole_rehearsal(on_a_node):
    report, stages = rehearse(on_a_node, ROOT / "dist/rehearsal")
    machine = report["machine"]
    assert machine["python"].startswith("3.12.") and machine["pytorch"].startswith("2.11.")
    assert "12.8" in machine["gradwatch_cuda"]
    assert machine["gradwatch_path"].endswith("/site/gradwatch")

    assert list(stages) == [stage.name for stage in STAGES]
    assert "passed" not in [stage["status"] for stage in stages.values()]
    assert stages["demo"]["status"] == "rehearsed"
    reasons = {why for stage in stages.values() for why in stage["skipped"].values()}
    assert all("GPU" in why or why.startswith("ran on the CPU") for why in reasons), reasons

    figures = [figure for stage in stages.values() for figure in stage["figures"]]
    targets = {(figure["target"], figure["met"]) for figure in figures if figure["target"]}
    wanted = ["at least 85", "at least 60", "at most 10", "at most 2", "at most 1"]
    assert targets == {(target, None) for target in wanted}


def test_it_needs_no_compiler(on_a_node, folder):
    _, stages = rehearse(on_a_node, folder / "output", "demo", "compiled", path="/nowhere")
    assert stages["demo"]["status"] == "rehearsed"
    assert stages["compiled"]["skipped"] == {"GPT-2 compiled": "torch.compile needs g++"}


def test_it_refuses_to_run_with_no_gpu(on_a_node, folder):
    done = on_a_node("gpu-kit/run", "--output", folder / "output", "doctor", capture_output=True)
    if done.returncode == 0 and "driver" in done.stdout:
        pytest.skip("there is a GPU")
    assert done.returncode == 1
    assert "sees no GPU" in done.stderr
    assert not (folder / "output/results.json").exists()
