"""What the kit checks, in two halves, the more telling first."""

import dataclasses
import sys

from kit import ROOT


@dataclasses.dataclass(frozen=True)
class Stage:
    name: str
    seconds: float  # The time limit: an estimate for an H100, with much to spare.
    checks: str
    command: list[str]
    # The stage measures neither time nor free memory, so it may run beside others of its kind.
    shares_gpu: bool = False


def _tests(name: str, seconds: float, checks: str, shares_gpu: bool = True) -> Stage:
    file = ROOT / f"tests/gpu/test_gpu_{name}.py"
    return Stage(name, seconds, checks, [sys.executable, "-m", "pytest", str(file)], shares_gpu)


def _benchmark(name: str, *arguments: str) -> list[str]:
    return [sys.executable, str(ROOT / f"benchmarks/gpu_{name}.py"), *arguments]


_DOCTOR = [sys.executable, "-m", "gradwatch.doctor"]

_FIRST = [
    Stage("doctor", 30, "the build and each device's self-check", _DOCTOR),
    Stage("kernels", 70, "the GPU kernels' table of tests", [str(ROOT / "bin/gpu_kernels")]),
    _tests("demo", 160, "a NaN on two ranks is traced, and the job resumes and finishes"),
    _tests("watch", 90, "statistics, signals, streams and the off switch"),
    _tests("jobs", 160, "--attach, the Trainer, log=, activation checkpointing and reruns"),
    _tests("graphs", 150, "CUDA graphs, and reduce-overhead"),
    _tests("ranks", 160, "the NCCL vote: DDP, FSDP2, a subgroup, a rank that raises"),
    Stage("gpt2", 60, "GPT-2 steps, watched against not", _benchmark("steps", "gpt2")),
    Stage("bandwidth", 70, "tensors of each size and layout", _benchmark("tensors")),
]
_SECOND = [
    Stage("resnet", 45, "ResNet-50 steps, watched against not", _benchmark("steps", "resnet")),
    Stage("guard", 30, "a step with the Guard against the stock one", _benchmark("steps", "guard")),
    Stage("audit", 35, "the audit's false alarms and its cost", _benchmark("audit")),
    _tests("memory", 45, "step 100 on a full GPU, and CPU offload", shares_gpu=False),
    _tests("sanitizer", 110, "a step under compute-sanitizer's four tools"),
    _tests("extremes", 90, "1,000 equal steps, and over 2^32 elements"),
    Stage("cpu", 110, "the CPU kernels' table of tests", [str(ROOT / "bin/cpu_kernels")], True),
    Stage("compiled", 90, "compiled GPT-2, watched against not", _benchmark("steps", "compiled")),
    Stage("two-gpus", 45, "the time of the vote, and GPT-2 under DDP", _benchmark("ranks")),
]

HALVES = {"first": _FIRST, "second": _SECOND}
STAGES = [*_FIRST, *_SECOND]
SECONDS_TO_IMPORT = 60
SECONDS_FOR_A_HALF = 460  # Eight minutes, less the time to stop a stage.
