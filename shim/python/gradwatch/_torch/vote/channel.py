"""The vote's own way to all-reduce: a bare backend that torch.distributed does not know of.

On the job's own group, a rank that left out a backward would vote into its peers' gradient
all-reduce and abort them.
"""

import ctypes
import datetime
import os
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_alive: "weakref.WeakSet[Channel]" = weakref.WeakSet()


def never_destroy(backend: object) -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(backend))


def _after_fork() -> None:
    # In a child, a backend's destructor would wait for ever for threads that were not forked.
    for channel in _alive:
        never_destroy(channel.backend)
        channel.backend = None


os.register_at_fork(after_in_child=_after_fork)


class Channel:
    def __init__(self, backend: Any) -> None:
        self.backend = backend
        self._last: Any = None
        _alive.add(self)

    @staticmethod
    def over_gloo(store: Any, position: int, size: int, timeout: datetime.timedelta) -> "Channel":
        return Channel(dist.ProcessGroupGloo(store, position, size, timeout))

    def start_sum(self, tensor: Tensor) -> Any:
        """Begins to sum `tensor` over the ranks, in place. Returns the work to wait for."""
        if self.backend is None:
            raise RuntimeError("the vote's channel is closed")
        self._last = self.backend.allreduce([tensor])
        return self._last

    def await_peers(self, device: torch.device) -> None:
        ballot = torch.zeros(1, device=device)
        self.start_sum(ballot).wait()
        ballot.item()

    def close(self) -> None:
        backend, last = self.backend, self._last
        self.backend = self._last = None
        if last is not None and not last.is_completed():
            never_destroy(backend)  # Destroying it would wait for peers, or abort their vote.
