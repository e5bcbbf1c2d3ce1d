"""The ranks that vote."""

import contextlib
import dataclasses
import datetime
import itertools
import json
import threading
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradwatch import _core
from gradwatch._log import say_unwatched
from gradwatch._torch import private
from gradwatch._torch.model import devices
from gradwatch._torch.model.devices import distributed
from gradwatch._torch.vote import meeting, nccl
from gradwatch._torch.vote.channel import Channel
from gradwatch._torch.vote.identity import Identity

_LONGEST_DEFAULT_WAIT = 600.0
_FOR_STORE = 1.0  # Seconds, after a crash.


def has_nccl(group: Any) -> bool:
    """Whether the job's own collectives on GPUs use NCCL. None is the default group."""
    return distributed() and "nccl" in dist.get_backend_config(group)


def _timeout_of(group: Any, device: torch.device) -> datetime.timedelta:
    for candidate in (device, devices.CPU):
        try:
            timeout: datetime.timedelta = getattr(
                getattr(group, private.BACKEND)(candidate).options, private.TIMEOUT
            )
        except (AttributeError, RuntimeError):
            continue
        return timeout
    return datetime.timedelta(minutes=30)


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
        self.device = device if devices.is_gpu(device) else devices.CPU
        self.store: Any = None  # This group's own part of the job's.
        self._channel: Channel | None = None
        if distributed():
            group = group or dist.group.WORLD
            self.ranks = sorted(dist.get_process_group_ranks(group))
        if len(self.ranks) > 1:
            try:
                root = private.default_store()
            except AttributeError as error:  # Every rank lacks the same name.
                say_unwatched(error)
            else:
                self._connect(group, root, address, timeout)

    def _connect(self, group: Any, root: Any, address: str, timeout: float | None) -> None:
        position, size = self.ranks.index(self.rank), len(self.ranks)
        job_timeout = _timeout_of(group, self.device)
        wait = timeout or min(job_timeout.total_seconds(), _LONGEST_DEFAULT_WAIT)
        self.store = store = meeting.meet(root, self.ranks, position, wait)

        node = f"node/{meeting.digest((self.host, address))}"
        store.add(node, 1)
        if position == 0:
            store.set("identity", json.dumps(dataclasses.asdict(self.identity)))
        self.identity = Identity(**json.loads(store.get("identity")))

        channel = None
        wanted = devices.is_gpu(self.device) and not _core.disabled()
        if has_nccl(group) and meeting.all_say(store, size, "gpu", wanted):
            channel = nccl.connect(store, self.ranks, position, self.device, job_timeout)
        self._channel = channel = channel or Channel.over_gloo(store, position, size, job_timeout)
        # Sets the channel up now, not in a step, and shows that all have counted themselves.
        channel.await_peers(self.device)
        self.local_ranks = store.add(node, 0)
        # The store may live in one of the ranks, which must not leave before the others are done.
        channel.await_peers(self.device)

    def start_sum(self, tensor: Tensor) -> Any:
        """Begins to sum `tensor` over the ranks, in place. Returns the work to wait for."""
        if self._channel is None:
            raise RuntimeError("the vote's channel is closed")
        return self._channel.start_sum(tensor)

    def sum(self, tensor: Tensor) -> Tensor:
        """Sums `tensor` over the ranks, in place and in stream order."""
        if len(self.ranks) > 1:
            self.start_sum(tensor).wait()
        return tensor

    def gather(self, values: list[int]) -> list[list[int]]:
        """Every rank's list of 64-bit integers, in the order of `ranks`. Waits for the device."""
        if self.store is None:  # This rank has no peer, or has never met one.
            return [values] * len(self.ranks)
        position = self.ranks.index(self.rank)
        lengths = torch.zeros(len(self.ranks), dtype=torch.int64, device=self.device)
        lengths[position] = len(values)
        sizes = self.sum(lengths).tolist()
        starts = [0, *itertools.accumulate(sizes)]
        joined = lengths.new_zeros(max(starts[-1], 1))
        joined[starts[position] : starts[position + 1]] = lengths.new_tensor(values)
        everyone = self.sum(joined).tolist()
        return [everyone[start:end] for start, end in itertools.pairwise(starts)]

    def fails_first(self, secondary: bool) -> bool | None:
        """Whether this rank's node is the one to report a crash. None if the store does not answer.

        A rank with an exception of its own comes before all those whose collective has failed.
        """
        answer: list[bool] = []

        def ask() -> None:
            with contextlib.suppress(Exception):
                raised = self.store.add("raised", int(not secondary))
                follows = secondary and raised == 0 and self.store.add("followed", 1) == 1
                answer.append(follows if secondary else raised == 1)

        # The store's node may be the one that has gone, and then the call would wait for minutes.
        if self.local_ranks < len(self.ranks):
            with contextlib.suppress(RuntimeError):
                thread = threading.Thread(target=ask, daemon=True)
                thread.start()
                thread.join(_FOR_STORE)
        return answer[0] if answer else None

    def close(self) -> None:
        channel, self._channel = self._channel, None
        if channel is not None:
            channel.close()
