"""Ranks finding each other through the job's store, before they have a channel."""

import atexit
import contextlib
import hashlib
import os
import time
import uuid
from typing import Any

import torch.distributed as dist

from gradwatch._log import warn
from gradwatch._torch import private

_HINT_AFTER = 5.0
_ADVICE = (
    "Watch() is collective: create it on every rank, not under `if rank == 0:`, or pass "
    "group= with just the ranks that create it"
)


def digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def _gone() -> str:
    """The key of a rank that has exited before any meeting. A store outlives an elastic restart."""
    return f"gradwatch/gone/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"


def _say_gone(process: int) -> None:
    with contextlib.suppress(Exception):
        if os.getpid() == process:
            private.default_store().set(_gone(), str(dist.get_rank()))


def promise_to_come() -> None:
    """If this rank exits before its first meeting, the others then stop waiting."""
    atexit.unregister(_say_gone)
    atexit.register(_say_gone, os.getpid())


def meet(root: Any, ranks: list[int], position: int, timeout: float) -> Any:
    """Waits for all of `ranks`. Returns a part of the store that is this meeting's alone.

    The store may be left over from an earlier start of the job. So the first rank names each
    meeting anew, and opens it once the others have signed in under that name.
    """
    store, size = dist.PrefixStore(f"gradwatch/{digest(ranks)}", root), len(ranks)
    name = latest = None  # The meeting that this rank is in, and the last that it has heard of.
    if position == 0:
        name = uuid.uuid4().hex
        store.set("meeting", name)
    started = time.monotonic()
    hinted = False
    while True:
        if position > 0 and store.check(["meeting"]):
            earlier, latest = latest, store.get("meeting").decode()
            if latest != earlier:  # A meeting that is already full is an old one.
                name = latest if store.add(f"{latest}/arrivals", 1) < size else None
        arrived = 1 + (store.add(f"{name}/arrivals", 0) if name else 0)
        if position == 0 and arrived == size:
            store.set(f"{name}/open", "")
        if name and store.check([f"{name}/open"]):
            atexit.unregister(_say_gone)
            return dist.PrefixStore(name, store)
        if root.check([_gone()]) and (gone := int(root.get(_gone()))) in ranks:
            raise RuntimeError(f"rank {gone} has exited")

        waited = time.monotonic() - started
        progress = (
            f"only {min(arrived, size - 1)} of {size} ranks are known to have created a Watch"
        )
        if waited > timeout:
            if position > 0 and name:
                store.add(f"{name}/arrivals", -1)
            raise TimeoutError(f"gradwatch: {progress} after {timeout:g} s. {_ADVICE}.")
        if not hinted and waited > min(_HINT_AFTER, timeout / 2):
            warn(f"{progress}; waiting up to {timeout:g} s. {_ADVICE}.")
            hinted = True
        time.sleep(min(0.002 + waited / 10, 1.0))


def comes(store: Any, key: str, patience: float) -> bool:
    """Whether the key is set within so many seconds."""
    deadline = time.monotonic() + patience
    while not store.check([key]):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True


def all_say(store: Any, size: int, question: str, answer: object) -> bool:
    """Whether all `size` ranks give one and the same answer, which is true. Collective."""
    tally = f"{question}/{digest(answer)}"
    store.add(tally, 1)
    if store.add(question, 1) == size:
        store.set(f"{question}/answered", "")
    store.wait([f"{question}/answered"])
    return bool(store.add(tally, 0) == size and answer)
