"""The ranks that vote, and their own channel.

The channel is a bare backend that torch.distributed does not know of. On the job's own group, a
rank that left out a backward would vote into its peers' gradient all-reduce and abort them.
"""

import ctypes
import dataclasses
import datetime
import hashlib
import json
import os
import time
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradwatch import _core
from gradwatch._identity import Identity
from gradwatch._log import warn

_HINT_AFTER = 5.0
_LONGEST_DEFAULT_WAIT = 600.0
_ADVICE = (
    "Watch() is collective: create it on every rank, not under `if rank == 0:`, or pass "
    "group= with just the ranks that create it"
)

_open: "weakref.WeakSet[VoteGroup]" = weakref.WeakSet()


def _never_destroy(backend: object) -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(backend))


def _after_fork() -> None:
    # In a child, a backend's destructor would wait for ever for threads that were not forked.
    for group in _open:
        _never_destroy(group._backend)
        group._backend = None


os.register_at_fork(after_in_child=_after_fork)


def distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def _timeout_of(group: Any, device: torch.device) -> datetime.timedelta:
    for candidate in (device, torch.device("cpu")):
        try:
            timeout: datetime.timedelta = group._get_backend(candidate).options._timeout
        except (AttributeError, RuntimeError):
            continue
        return timeout
    return datetime.timedelta(minutes=30)


def _await_all(store: Any, size: int, timeout: float) -> int:
    """Waits for `size` ranks. Returns how many such meetings there have been before this one."""
    meeting: int = (store.add("arrivals", 1) - 1) // size
    started = time.monotonic()
    hinted = False
    while (arrived := store.add("arrivals", 0) - meeting * size) < size:
        waited = time.monotonic() - started
        progress = f"only {arrived} of {size} ranks have created a Watch"
        if waited > timeout:
            store.add("arrivals", -1)
            raise TimeoutError(f"gradwatch: {progress} after {timeout:g} s. {_ADVICE}.")
        if not hinted and waited > min(_HINT_AFTER, timeout / 2):
            warn(f"{progress}; waiting up to {timeout:g} s. {_ADVICE}.")
            hinted = True
        time.sleep(min(0.002 + waited / 10, 1.0))
    return meeting


class VoteGroup:
    """Making one is collective. Ranks are numbered as in the job's default group."""

    def __init__(
        self,
        group: Any,
        device: torch.device,
        job: str | None,
        address: str,
        timeout: float | None,
    ) -> None:
        self.rank = dist.get_rank() if distributed() else 0
        self.world_size = dist.get_world_size() if distributed() else 1
        self.ranks = [self.rank]
        self.host = _core.host_name()
        self.identity = Identity.new(job)
        self.local_ranks = 1
        # Where ballots live. Other kinds of device may lack float64, and gloo cannot reach them.
        self.device = device if device.type == "cuda" else torch.device("cpu")
        self._backend: Any = None
        self._last: Any = None
        if distributed():
            group = group or dist.group.WORLD
            self.ranks = sorted(dist.get_process_group_ranks(group))
        if len(self.ranks) > 1:
            self._connect(group, address, timeout)

    def _connect(self, group: Any, address: str, timeout: float | None) -> None:
        position, size = self.ranks.index(self.rank), len(self.ranks)
        job_timeout = _timeout_of(group, self.device)
        root = dist.distributed_c10d._get_default_store()
        store = dist.PrefixStore(f"gradwatch/{_digest(self.ranks)}", root)
        wait = timeout or min(job_timeout.total_seconds(), _LONGEST_DEFAULT_WAIT)
        store = dist.PrefixStore(str(_await_all(store, size, wait)), store)

        node = f"node/{_digest((self.host, address))}"
        store.add(node, 1)
        if position == 0:
            store.set("identity", json.dumps(dataclasses.asdict(self.identity)))
        self.identity = Identity(**json.loads(store.get("identity")))

        if self.device.type == "cuda" and "nccl" in dist.get_backend_config(group):
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = job_timeout
            options.config.min_ctas = options.config.max_ctas = 1  # Its buffers go by this.
            self._backend = dist.ProcessGroupNCCL(store, position, size, options)
        else:
            self._backend = dist.ProcessGroupGloo(store, position, size, job_timeout)
        _open.add(self)
        # Sets the channel up now, not in a step, and shows that all have counted themselves.
        self.sum(torch.zeros(1, device=self.device)).item()
        self.local_ranks = store.add(node, 0)
        # The store may live in one of the ranks, which must not leave before the others are done.
        self.sum(torch.zeros(1, device=self.device)).item()

    def start_sum(self, tensor: Tensor) -> Any:
        """Begins to sum `tensor` over the ranks, in place. Returns the work to wait for."""
        if self._backend is None:
            raise RuntimeError("the vote's channel is closed")
        self._last = self._backend.allreduce([tensor])
        return self._last

    def sum(self, tensor: Tensor) -> Tensor:
        """Sums `tensor` over the ranks, in place and in stream order."""
        if len(self.ranks) > 1:
            self.start_sum(tensor).wait()
        return tensor

    def gather(self, values: list[int]) -> list[list[int]]:
        """Every rank's list of 64-bit integers, in the order of `ranks`. Waits for the device."""
        position = self.ranks.index(self.rank)
        lengths = torch.zeros(len(self.ranks), dtype=torch.int64, device=self.device)
        lengths[position] = len(values)
        sizes = self.sum(lengths).tolist()
        rows = lengths.new_zeros(len(sizes), max(*sizes, 1))
        rows[position, : len(values)] = lengths.new_tensor(values)
        return [row[:size] for row, size in zip(self.sum(rows).tolist(), sizes, strict=True)]

    def close(self) -> None:
        backend, last = self._backend, self._last
        self._backend = self._last = None
        if last is not None and not last.is_completed():
            _never_destroy(backend)  # That would wait for peers, or abort their vote.
        elif backend is not None and self.device.type == "cuda":
            backend.shutdown()
