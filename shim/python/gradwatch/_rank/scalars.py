"""What goes to a tracker: a few scalars, and each incident as one more."""

import collections
import contextlib
import math
import re
import threading
from collections.abc import Callable

import torch
from torch import Tensor

from gradwatch import _core
from gradwatch._record import Record
from gradwatch._torch.vote import tally as tallies

Log = Callable[[dict[str, float], int], object]

# A tracker keeps one step's values for each of its rows. A running count shows those in between.
OVERFLOW_STEPS = "gradwatch/overflow_steps"

_MOST_KEY_CHARACTERS = 200  # MLflow takes 250, with a trainer's prefix.
_MOST_WAITING_STEPS = 1024


class StepRows:
    """The rows that wait for `log`. They are the sender thread's copies, so no device is touched.

    Any thread may use this class. When the queue is full, the oldest row goes, and its overflow
    stays counted.
    """

    def __init__(self, rank: _core.Rank) -> None:
        self._rank, self._lock, self._overflows = rank, threading.Lock(), 0
        self._rows = collections.deque[tuple[int, float | None, float | None, bool, int]](
            maxlen=_MOST_WAITING_STEPS
        )

    def fetch(self) -> None:
        """The Rank keeps 1,024 votes, so fetch more often than that. This never waits."""
        if self._lock.acquire(blocking=False):
            try:
                for vote in self._rank.take_votes():
                    self._overflows += vote[3]
                    self._rows.append((*vote, self._overflows))
            finally:
                self._lock.release()

    def take(self) -> list[tuple[int, dict[str, float]]]:
        self.fetch()
        rows = (self._rows.popleft() for _ in range(len(self._rows)))
        return [
            (step, of_vote(norm, loss, overflow) | {OVERFLOW_STEPS: float(count)})
            for step, norm, loss, overflow, count in rows
        ]


class OverflowCount:
    """For a trainer's own rows. The count stays on the device until a row asks for it."""

    def __init__(self, device: torch.device) -> None:
        self._count = torch.zeros((), dtype=torch.float64, device=device)
        self._taken = 0.0

    def add(self, tally: Tensor) -> None:
        with contextlib.suppress(torch.cuda.OutOfMemoryError):
            self._count.add_(tallies.is_nonfinite(tally))

    def take(self, if_risen: bool = False) -> dict[str, float]:
        """Waits for the device."""
        before, self._taken = self._taken, float(self._count)
        return {} if if_risen and self._taken == before else {OVERFLOW_STEPS: self._taken}


def of_vote(norm: float | None, loss: float | None, overflow: bool) -> dict[str, float]:
    """Trackers choke on NaN, so what is not finite is left out."""
    values = {"grad_norm": norm, "loss": loss, "overflow": float(overflow)}
    return {f"gradwatch/{k}": v for k, v in values.items() if v is not None and math.isfinite(v)}


def of_tally(tally: Tensor) -> dict[str, float]:
    """Waits for the device."""
    on_host = tally.cpu()
    return of_vote(
        float(tallies.norm(on_host)), tallies.loss(on_host), tallies.saw_nonfinite(on_host)
    )


def of_incidents(incidents: list[Record]) -> dict[str, float]:
    """Every tracker takes a number under a plain name. The number is the first step."""
    values = {}
    for each in incidents:
        rank = None if each.origin.rank is None else f"rank_{each.origin.rank}"
        parts = filter(None, (each.kind, f"step_{each.first_step}", rank, each.origin.tensor))
        path = "/".join(re.sub(r"[^A-Za-z0-9_.-]|^\.|\.$", "_", part) for part in parts)
        values[f"gradwatch/{each.severity}/{path}"[:_MOST_KEY_CHARACTERS]] = float(each.first_step)
    return values
