"""Which devices the kernels serve."""

from collections.abc import Callable

import torch


def why_not_served(device: torch.device) -> str | None:
    """None if the kernels can read tensors on `device`."""
    return None if device.type == "cpu" else f"there are no kernels for {device.type} devices"


def index_of(device: torch.device) -> int:
    """The device as the C++ side knows it."""
    return -1


def stream_finder(device: torch.device) -> Callable[[], int]:
    """A function that gives the calling thread's current stream."""
    return int
