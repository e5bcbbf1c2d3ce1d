"""The vote's NCCL communicators, which last as long as the process.

Destroying one is a collective among a node's ranks. So a rank that raised could not exit, and with
a captured graph alive it would wait for ever. A later Watch reuses an earlier Watch's communicator.
"""

import contextlib
import datetime
import threading
import time
import uuid
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradwatch._core import on_error
from gradwatch._log import describe, warn
from gradwatch._torch import private
from gradwatch._torch.model import devices
from gradwatch._torch.patches import Patches
from gradwatch._torch.vote.channel import Channel, never_destroy
from gradwatch._torch.vote.meeting import all_say

_Key = tuple[tuple[int, ...], int, torch.device]  # The ranks, this one's position, its GPU.

_PATIENCE = 120.0  # Seconds, for all ranks to connect.

_idle: dict[_Key, "NcclChannel"] = {}


class NcclChannel(Channel):
    def __init__(self, backend: Any, key: _Key, name: str) -> None:
        never_destroy(backend)
        super().__init__(backend)
        self._key = key
        self._name = name
        self._sums = 0
        self._sound = True
        self._patches = Patches(lambda error: warn(f"NCCL was not aborted ({describe(error)})"))

    def follow_aborts(self) -> None:
        """A job that aborts all of its groups, to recover from a hang, means this one too."""
        if hasattr(dist.distributed_c10d, private.ABORT):
            self._patches.patch(
                dist.distributed_c10d,
                private.ABORT,
                lambda call: None if call.argument(0, "group") else self.abort(),
            )

    def abort(self) -> None:
        backend, self.backend = self.backend, None
        if backend is not None:
            backend.abort()

    @property
    def history(self) -> tuple[str, int] | None:
        """Ranks that have the same history are in step, and can go on using the channel."""
        return (self._name, self._sums) if self._sound and self.backend is not None else None

    def start_sum(self, tensor: Tensor) -> Any:
        sound, self._sound = self._sound, False
        work = super().start_sum(tensor)
        self._sound = sound
        self._sums += 1
        return work

    def close(self) -> None:
        self._patches.close()
        _idle[self._key] = self


def _new_backend(store: Any, key: _Key, name: str, timeout: datetime.timedelta) -> Any:
    ranks, position, device = key
    options: Any = dist.ProcessGroupNCCL.Options()
    setattr(options, private.TIMEOUT, timeout)
    options.config.min_ctas = options.config.max_ctas = 1  # NCCL sizes its buffers by this.
    # PyTorch's errors and its flight recorder give these.
    labels = {"group_name": name, "group_desc": "gradwatch", "global_ranks_in_group": list(ranks)}
    for label, value in labels.items():
        if hasattr(options, label):
            setattr(options, label, value)
    constructor: Any = dist.ProcessGroupNCCL
    try:
        # It connects at once, and with no device it would take GPU `position % count`.
        return constructor(store, position, len(ranks), options, device_id=device)
    except TypeError:
        # An older PyTorch connects at the first sum, on that tensor's device.
        return constructor(store, position, len(ranks), options)


def connect(
    store: Any, ranks: list[int], position: int, device: torch.device, timeout: datetime.timedelta
) -> Channel | None:
    """Collective. None, on all ranks, if any could not connect."""
    key, size = (tuple(ranks), position, device), len(ranks)
    channel = _idle.pop(key, None)
    if not all_say(store, size, "idle", channel and channel.history):
        if position == 0:
            store.set("name", f"gradwatch-{uuid.uuid4().hex}")
        made: list[NcclChannel] = []
        if problem := _set_up(store, key, timeout, made):
            warn(
                f"rank {ranks[position]}: NCCL could not connect gradwatch's all-reduce "
                f"({problem}). It uses Gloo instead, so each step waits for the GPU."
            )
        if not all_say(store, size, "connected", problem is None):
            for each in made:  # Its first sum may be spinning on the GPU.
                threading.Thread(target=_abort_quietly, args=[each], daemon=True).start()
            return None
        channel = made[0]
    assert channel is not None
    channel.follow_aborts()
    return channel


def _abort_quietly(channel: NcclChannel) -> None:
    with contextlib.suppress(Exception):
        channel.abort()


def _set_up(
    store: Any, key: _Key, timeout: datetime.timedelta, made: list[NcclChannel]
) -> str | None:
    """Returns what went wrong. Connects on a thread, as NCCL waits for ever for a failed rank."""
    name, errors = store.get("name").decode(), list[Exception]()
    own_store = dist.PrefixStore("nccl", store.clone() if hasattr(store, "clone") else store)

    def work() -> None:
        with on_error(errors.append):
            devices.use(key[2])
            made.append(NcclChannel(_new_backend(own_store, key, name, timeout), key, name))
            made[0].await_peers(key[2])

    thread = threading.Thread(target=work, name="gradwatch NCCL", daemon=True)
    thread.start()
    deadline = time.monotonic() + min(_PATIENCE, timeout.total_seconds())
    while thread.is_alive() and time.monotonic() < deadline and not store.check(["failed"]):
        thread.join(0.05)
    if not thread.is_alive() and not errors:
        return None
    store.set("failed", "")
    return describe(errors[0]) if errors else "another rank has failed, or has not answered"
