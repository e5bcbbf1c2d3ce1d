"""Runs every benchmark, each in a process of its own. Exits with 1 if any target was missed."""

import subprocess
import sys
from pathlib import Path

BENCHMARKS = [
    "cpu_kernels.py",
    "cpu_kernels.py --avx2",
    "layouts.py",
    "wire.py",
    "cuda_instructions.py",
    "gpu_steps.py",
    "gpu_tensors.py",
    "gpu_ranks.py",
    "gpu_audit.py",
    "host.py",
    "training.py",
    "attaching.py",
    "foresight.py",
    "spikes.py",
    "audit.py",
    "replay.py",
    "page.py",
    "restart.py",
    "resuming.py",
    "short_jobs.py",
    "writes.py",
    "many_nodes.py",
    "archive.py",
    "load.py",
]

if __name__ == "__main__":
    failed = False
    for benchmark in BENCHMARKS:
        print(benchmark, flush=True)
        command = [sys.executable, *benchmark.split()]
        failed |= subprocess.run(command, cwd=Path(__file__).parent).returncode != 0
    sys.exit(failed)
