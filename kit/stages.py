"""What the kit checks, in the order in which it does so."""

import dataclasses
import sys

from kit import ROOT


@dataclasses.dataclass(frozen=True)
class Stage:
    name: str
    seconds: float  # The time limit: an estimate for an H100, with much to spare.
    checks: str
    command: list[str]
    # It measures neither time nor free memory, so it may run beside others of its kind.
    shares_gpu: bool = False


def _tests(name: str, seconds: float, checks: str, shares_gpu: bool = True) -> Stage:
    file = ROOT / f"tests/gpu/test_gpu_{name}.py"
    return Stage(name, seconds, checks, [sys.executable, "-m", "pytest", str(file)], shares_gpu)


def _benchmark(name: str, *arguments: str) -> list[str]:
    return [sys.executable, str(ROOT / f"benchmarks/gpu_{name}.py"), *arguments]


_DOCTOR = [sys.executable, "-m", "gradwatch.doctor"]

STAGES = [
    Stage("doctor", 45, "the build and each device's self-check", _DOCTOR),
    Stage("kernels", 90, "the GPU kernels' table of tests", [str(ROOT / "bin/gpu_kernels")]),
    _tests("demo", 180, "a NaN on two ranks is traced, and the job resumes and finishes"),
    _tests("watch", 90, "statistics, signals, streams and the off switch"),
    _tests("sanitizer", 180, "a step under compute-sanitizer's four tools"),
    _tests("extremes", 90, "1,000 equal steps, and over 2^32 elements"),
    _tests("graphs", 150, "CUDA graphs, and reduce-overhead"),
    _tests("ranks", 180, "the NCCL vote: DDP, FSDP2, a subgroup, a rank that raises"),
    Stage("cpu", 120, "the CPU kernels' table of tests", [str(ROOT / "bin/cpu_kernels")], True),
    Stage("gpt2", 60, "GPT-2 steps, watched against not", _benchmark("steps", "gpt2")),
    Stage("resnet", 75, "the same for ResNet-50", _benchmark("steps", "resnet")),
    Stage("bandwidth", 75, "tensors of each size and layout", _benchmark("tensors")),
    Stage("guard", 60, "a step with the Guard against the stock one", _benchmark("steps", "guard")),
    Stage("compiled", 150, "compiled GPT-2, watched against not", _benchmark("steps", "compiled")),
    _tests("memory", 90, "step 100 on a full GPU, and CPU offload", shares_gpu=False),
    Stage("two-gpus", 90, "the time of the vote, and GPT-2 under DDP", _benchmark("ranks")),
]
