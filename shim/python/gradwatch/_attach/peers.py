"""Finds out, without hanging, whether the other ranks will make a Watch too."""

import time
from typing import Any

import torch.distributed as dist

from gradwatch._model.devices import distributed

PATIENCE = 10.0  # Seconds.


def _store() -> Any:
    return dist.PrefixStore("gradwatch/attached", dist.distributed_c10d._get_default_store())


def _comes(store: Any, key: str, deadline: float) -> bool:
    while not store.check([key]):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True


def mark_rank() -> None:
    """Tells the other ranks that this one will come to the vote."""
    _store().set(str(dist.get_rank()), "")


def why_not_all_ranks() -> str | None:
    if not distributed():
        return None
    mark_rank()
    store, deadline = _store(), time.monotonic() + PATIENCE
    for rank in range(dist.get_world_size()):
        if not _comes(store, str(rank), deadline):
            return f"rank {rank} was not started with --attach or GRADWATCH_ATTACH=1"
    return None


def all_come_to(place: str, patience: float) -> bool:
    """All ranks get the same answer. The first to lose patience gives it for those to come."""
    if not distributed():
        return True
    store = _store()
    is_last = store.add(f"{place}/arrivals", 1) == dist.get_world_size()
    if not is_last:
        _comes(store, place, time.monotonic() + patience)
    return bool(store.compare_set(place, "", "yes" if is_last else "no") == b"yes")
