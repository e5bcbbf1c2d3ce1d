"""Which device a rank works on, and whether the kernels serve it.

With vote/nccl.py, this holds most of the package's CUDA-only code.
"""

import functools
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from gradwatch import _core
from gradwatch._torch import private

CPU = torch.device("cpu")


def distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def home_of(tensors: Sequence[Tensor], job_has_nccl: bool) -> torch.device:
    """Where a rank with these parameters computes, and so where it observes and votes."""
    for tensor in tensors:
        if tensor.device != CPU:
            return tensor.device
    # The parameters may be offloaded. And a rank that has none must vote where its peers do.
    meshes = (getattr(tensor, "device_mesh", None) for tensor in tensors)
    for_gpu = any(mesh is not None and mesh.device_type == "cuda" for mesh in meshes)
    if torch.cuda.is_initialized() and (job_has_nccl or for_gpu or not tensors):
        return torch.device("cuda", torch.cuda.current_device())
    return CPU


def why_not_served(device: torch.device) -> str | None:
    """None if the kernels can read tensors on `device`. A GPU is checked on first use."""
    if device.type == "cpu":
        return None
    if not is_gpu(device) or torch.version.hip:
        return f"there are no kernels for this {device.type} device"
    if _core.cuda_self_check(index_of(device)):
        torch.cuda.empty_cache()  # PyTorch may hold all of the GPU's memory, and use little of it.
    return _core.cuda_self_check(index_of(device))


def index_of(device: torch.device) -> int:
    """The device as the C++ side knows it."""
    return device.index if device.type == "cuda" else -1


def stream_finder(device: torch.device) -> Callable[[], int]:
    """A function that gives the calling thread's current stream."""
    if device.type != "cuda":
        return int
    return functools.partial(private.raw_stream, device.index)


def use(device: torch.device) -> None:
    """For a new thread, whose current GPU would be the first."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


def wait_for(device: torch.device) -> None:
    """Waits for the calling thread's current stream."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def capturing() -> bool:
    """Whether a CUDA graph is being recorded, so that nothing may wait for the device."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def host_mirror(tensor: Tensor) -> Tensor:
    """Zeros like `tensor`, on the host, to which it can be copied without a wait."""
    return torch.zeros(tensor.shape, dtype=tensor.dtype, device=CPU, pin_memory=tensor.is_cuda)
