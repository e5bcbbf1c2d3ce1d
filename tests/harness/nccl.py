"""A stand-in for PyTorch's NCCL backend, which sums over gloo and keeps NCCL's contracts.

GPU n is played by the device `cpu:n`.
"""

import threading
import types

import torch
import torch.distributed as dist

from gradwatch._torch.model import devices

GPUS = 4
made = []  # What each backend of this process was given, and the GPU that it bound.


class Lazy:
    """As up to PyTorch 2.11: it takes no device, and connects at its first sum."""

    class Options:
        __slots__ = ("_timeout", "config", "global_ranks_in_group", "group_name")

        def __init__(self):
            self.config = types.SimpleNamespace()
            self.global_ranks_in_group, self.group_name = [], ""

    def __init__(self, store, rank, size, options):
        self._store, self._size = store, size
        self._gloo = dist.ProcessGroupGloo(store, rank, size, options._timeout)
        self.record = {"gpu": None, "ranks": options.global_ranks_in_group, "sums": 0}
        self.record["name"] = options.group_name
        made.append(self.record)

    def allreduce(self, tensors):
        self.record["sums"] += 1
        return self._gloo.allreduce(tensors)

    def abort(self):
        self.record["aborted"] = True

    def shutdown(self):
        """It returns once all ranks have called it."""
        if self._store.add("shutdowns", 1) == self._size:
            self._store.set("all shut down", "")
        self._store.wait(["all shut down"])

    __del__ = shutdown


class Eager(Lazy):
    """As later: it connects at once, on GPU `rank % count` unless it is given one."""

    def __init__(self, store, rank, size, options, device_id=None):
        super().__init__(store, rank, size, options)
        self.record["gpu"] = rank % GPUS if device_id is None else device_id.index


class Broken(Lazy):
    def __init__(self, *arguments, **options):
        raise RuntimeError("NCCL error: unhandled system error")

    def __del__(self):
        pass


class BrokenOnOne(Broken):
    """The others then wait for ever."""

    def __init__(self, store, rank, *arguments, **options):
        if rank != 1:
            threading.Event().wait()
        super().__init__()


def install(backend, gpu):
    """Makes this process a rank of an NCCL job, on that GPU. It is not undone."""
    dist.ProcessGroupNCCL = backend
    dist.get_backend_config = lambda group: "cuda:nccl"
    devices.is_gpu = lambda device: device.index is not None
    devices.home_of = lambda tensors, job_has_nccl: torch.device("cpu", gpu)
