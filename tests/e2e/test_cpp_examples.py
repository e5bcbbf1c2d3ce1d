"""The C++ examples, built outside the tree against the installed package."""

import functools
import shutil

import pytest
import torch

import harness
from gradwatch import _core
from harness import ROOT, needs
from harness.models import place

pytestmark = needs("mpirun")
run = functools.partial(harness.run, timeout=250)

# Shared memory only, so that MPI opens no socket beyond loopback.
MPIRUN = [
    *("mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"),
    *("--mca", "btl", "self,vader", "--mca", "pml", "ob1", "--mca", "oob_tcp_if_include", "lo"),
]


def build(example, folder):
    prefix, source = folder / "prefix", folder / example
    run("cmake", "--install", ROOT / "build", "--prefix", prefix)
    shutil.copytree(ROOT / "examples" / example, source)
    run("cmake", "-S", source, "-B", source / "build", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", source / "build")
    return source / "build" / f"{example}_trainer"


def test_on_mpi_ranks_a_nan_gives_every_rank_the_flag_and_names_its_rank(daemon, folder):
    output = run(*MPIRUN, "-np", "3", build("mpi", folder), "2", "120")
    assert sorted(line for line in output.splitlines() if "skips" in line) == [
        f"rank {rank} skips step 120" for rank in range(3)
    ]
    (incident,) = daemon.incidents("critical")
    assert place(incident) == (120, 2, "forward", "hidden")
    rows = daemon.steps()
    assert [row["applied"] for row in rows] == [step != 120 for step in range(200)]
    assert rows[-1]["loss"] < rows[0]["loss"] / 10
    assert not any(row["partial"] for row in rows)

    (header,) = (folder / "prefix/include/gradwatch").iterdir()
    includes = [line for line in header.read_text().splitlines() if line.startswith("#include")]
    assert includes and not any("/" in line or ".h" in line for line in includes)


@pytest.mark.skipif("no CUDA" in _core.cuda_build(), reason="built without nvcc")
def test_the_nccl_example_builds_and_links(folder):
    assert "libnccl.so" in run("ldd", build("nccl", folder))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two GPUs")
def test_the_nccl_example_runs_on_gpus(daemon, folder):
    run(*MPIRUN, "-np", "2", build("nccl", folder), "1", "50")
    assert place(daemon.incidents("critical")[0]) == (50, 1, "backward", "weight")
