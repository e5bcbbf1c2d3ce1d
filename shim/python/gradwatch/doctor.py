"""`python -m gradwatch.doctor`: whether gradwatch can work here, and how fast.

It exits with 1 if a device fails its check. A daemon that is not running is only reported.
"""

import argparse
import math
import sys
import time

import torch

import gradwatch
from gradwatch import _core
from gradwatch._torch.model import devices

_ROUNDS = 5


def _self_check(device: torch.device) -> str | None:
    """What is wrong, if anything."""
    if problem := devices.why_not_served(device):
        return problem
    values = torch.linspace(-1, 3, 100_001, device=device)
    norm = float(values[1:].cpu().double().norm())
    values[0] = math.nan
    (summary,) = gradwatch.summarize(values)
    assert summary is not None
    exact = (summary.nan, summary.first_nonfinite, summary.abs_argmax) == (1, 0, 100_000)
    return None if exact and math.isclose(summary.norm, norm, rel_tol=1e-5) else "wrong statistics"


def _gigabytes_per_second(device: torch.device) -> float:
    # Far larger than any cache, and on a GPU long enough to hide the call's set-up.
    size = (
        1 << 28 if device.type == "cpu" else min(1 << 33, torch.cuda.mem_get_info(device)[0] // 4)
    )
    values = torch.empty(size // 4, device=device).normal_()
    best = math.inf
    for _ in range(_ROUNDS):
        start = time.perf_counter()
        gradwatch.summarize(values)
        best = min(best, time.perf_counter() - start)
    return size / best / 1e9


def _say(topic: str, text: str) -> None:
    print(f"{topic:<8} {text}", flush=True)


def main() -> int:
    argparse.ArgumentParser(prog="python -m gradwatch.doctor", description=__doc__).parse_args()
    _say("build", f"gradwatch {gradwatch.__version__}, {_core.cuda_build()}")
    _say("pytorch", torch.__version__)
    found = {torch.device("cpu"): f"{_core.cpu_target()}, threads: {torch.get_num_threads()}"}
    for index in range(torch.cuda.device_count()):
        found[torch.device("cuda", index)] = torch.cuda.get_device_name(index)

    healthy = True
    for device, name in found.items():
        if problem := _self_check(device):
            healthy = False
            _say(
                str(device),
                f"{name}: self-check FAILED ({problem}); nothing will be observed on it",
            )
        else:
            speed = _gigabytes_per_second(device)
            _say(str(device), f"{name}: self-check passed, {speed:.0f} GB/s")
    if len(found) == 1:
        _say("cuda", "PyTorch sees no GPU")

    try:
        address = _core.resolve_address(None)
    except ValueError as error:
        _say("daemon", str(error))
        return 1
    problem = _core.ping(address)
    advice = f"no answer at {address} ({problem}); start `gradwatch serve`, or use `gradwatch run`"
    _say("daemon", advice if problem else f"answers at {address}")
    return 0 if healthy else 1


if __name__ == "__main__":
    sys.exit(main())
