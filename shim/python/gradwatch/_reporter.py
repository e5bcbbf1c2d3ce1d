"""The Python side of the C++ Collector, and the switch that turns collection off."""

import threading
from collections.abc import Callable

import torch
from torch import Tensor

from gradwatch import _core, _devices
from gradwatch._core import Kind, Outcome
from gradwatch._fallback import Scale
from gradwatch._group import VoteGroup
from gradwatch._layout import Placement
from gradwatch._log import describe, warn
from gradwatch._options import Options


class Reporter:
    """Hooks call it from any thread. While `on` is false it does nothing."""

    def __init__(self, options: Options, group: VoteGroup, device: torch.device) -> None:
        self.collector = _core.Collector(
            options.address,
            group.identity.job,
            group.identity.attempt,
            group.identity.key,
            group.rank,
            group.world_size,
            group.local_ranks,
            group.host,
            str(device),
            _devices.index_of(device),
            torch.get_num_threads(),
            options.narrow,
        )
        self.stream: Callable[[], int] = _devices.stream_finder(device)
        self.on = True
        self.error = ""
        self.own = Placement(group.rank)
        self._scratch = torch.zeros(_core.VOTE_SIZE, dtype=torch.float64, device=device)
        self._ids: dict[tuple[Kind, str], int] = {}
        self._lock = threading.Lock()

    def id_of(self, kind: Kind, name: str, placement: Placement | None = None) -> int:
        """Registers the tensor if it is new. By default it is this rank's alone."""
        if (kind, name) not in self._ids:
            where = placement or self.own
            with self._lock:
                if (kind, name) not in self._ids:
                    self._ids[kind, name] = self.collector.register(
                        name, kind, where.owner, where.copies, where.data_parallel, where.scattered
                    )
        return self._ids[kind, name]

    def observe(self, tensor_id: int, tensor: Tensor | None, scale: Scale = None) -> None:
        """Reads a transient tensor now. Never raises."""
        if self.on and tensor is not None:
            try:
                self.collector.observe(tensor_id, tensor, scale, self.stream())
            except Exception as error:
                self.fail(error)

    def fail(self, error: Exception) -> None:
        """Switches collection off for good."""
        if self.on:
            self.on = False
            self.error = describe(error)
            warn(
                f"rank {self.own.owner}: collection is off after an internal error ({self.error}). "
                "Training goes on, and this rank still votes."
            )

    def close(self, last: Outcome) -> None:
        self.on = False
        self.collector.close(last, self._scratch.data_ptr(), self.stream(), self.error)
