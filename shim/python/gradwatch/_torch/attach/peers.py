"""Finds out, without hanging, whether the other ranks will make a Watch too."""

import time
from typing import Any

import torch.distributed as dist

from gradwatch._torch import private
from gradwatch._torch.model.devices import distributed
from gradwatch._torch.vote.meeting import comes

PATIENCE = 10.0  # Seconds.


def _store() -> Any:
    return dist.PrefixStore("gradwatch/attached", private.default_store())


def mark_rank() -> None:
    """Tells the other ranks that this one will come to the vote."""
    _store().set(str(dist.get_rank()), "")


def why_not_all_ranks() -> str | None:
    if not distributed():
        return None
    mark_rank()
    store, deadline = _store(), time.monotonic() + PATIENCE
    for rank in range(dist.get_world_size()):
        if not comes(store, str(rank), deadline - time.monotonic()):
            return f"rank {rank} was not started with --attach or GRADWATCH_ATTACH=1"
    return None


def all_come_to(place: str, patience: float) -> bool:
    """All ranks get the same answer. The first to lose patience gives it for those to come."""
    if not distributed():
        return True
    store = _store()
    is_last = store.add(f"{place}/arrivals", 1) == dist.get_world_size()
    if not is_last:
        comes(store, place, patience)
    return bool(store.compare_set(place, "", "yes" if is_last else "no") == b"yes")
