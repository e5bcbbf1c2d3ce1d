"""Which devices the kernels serve. All of the package's CUDA-only code is here or in _group."""

import functools
from collections.abc import Callable

import torch

from gradwatch import _core


def why_not_served(device: torch.device) -> str | None:
    """None if the kernels can read tensors on `device`. A GPU is checked on first use."""
    if device.type == "cpu":
        return None
    if device.type != "cuda" or torch.version.hip:
        return f"there are no kernels for this {device.type} device"
    return _core.cuda_self_check(index_of(device))


def index_of(device: torch.device) -> int:
    """The device as the C++ side knows it."""
    return device.index if device.type == "cuda" else -1


def stream_finder(device: torch.device) -> Callable[[], int]:
    """A function that gives the calling thread's current stream."""
    if device.type != "cuda":
        return lambda: 0
    return functools.partial(torch._C._cuda_getCurrentRawStream, device.index)
