"""What goes to a tracker: a few scalars, and each incident as one more."""

import collections
import contextlib
import math
import re
import sys
import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor

from gradwatch._log import describe, warn
from gradwatch._record import Record
from gradwatch._vote import tally as tallies

Log = Callable[[dict[str, float], int], object]

_MOST_WAITING = 256
_MOST_KEY_CHARACTERS = 200  # MLflow takes 250, with a trainer's prefix.
_PATIENCE = 2.0  # Seconds, at the end.


def of_step(tally: Tensor) -> dict[str, float]:
    """Waits for the device. Trackers choke on NaN, so what is not finite is left out."""
    on_host = tally.cpu()
    values = {
        "grad_norm": float(tallies.norm(on_host)),
        "loss": tallies.loss(on_host),
        "overflow": float(tallies.saw_nonfinite(on_host)),
    }
    return {f"gradwatch/{name}": value for name, value in values.items() if math.isfinite(value)}


def of_incidents(incidents: list[Record]) -> dict[str, float]:
    """Every tracker takes a number under a plain name. The number is the first step."""
    values = {}
    for each in incidents:
        rank = None if each.origin.rank is None else f"rank_{each.origin.rank}"
        parts = filter(None, (each.kind, f"step_{each.first_step}", rank, each.origin.tensor))
        path = "/".join(re.sub(r"[^A-Za-z0-9_.-]|^\.|\.$", "_", part) for part in parts)
        values[f"gradwatch/{each.severity}/{path}"[:_MOST_KEY_CHARACTERS]] = float(each.first_step)
    return values


class Logger:
    """Calls the user's function on a thread, so that a slow tracker costs the job nothing."""

    def __init__(self, function: Log) -> None:
        self._function = function
        self._steps: collections.deque[tuple[Tensor, int]] = collections.deque(maxlen=_MOST_WAITING)
        self._incidents: collections.deque[Record] = collections.deque(maxlen=_MOST_WAITING)
        self._latest = 0
        self._mlflow_run: Any = None
        self._wake = threading.Event()
        self._ending = self._has_failed = False
        self._thread = threading.Thread(target=self._run, name="gradwatch log", daemon=True)
        self._thread.start()

    def add(self, tally: Tensor | None, step: int, incidents: list[Record]) -> None:
        if mlflow := sys.modules.get("mlflow.tracking.fluent"):
            self._mlflow_run = getattr(mlflow, "active_run", type(None))() or self._mlflow_run
        self._incidents.extend(incidents)
        if tally is not None:
            self._steps.append((tally, step))
        self._wake.set()

    def _run(self) -> None:
        while True:
            self._wake.wait()
            self._wake.clear()
            ending = self._ending
            while self._steps or self._incidents:
                try:
                    self._send()
                except BaseException as error:
                    if not self._has_failed:
                        self._has_failed = True
                        warn(f"log raised {describe(error)}. Training goes on.")
            if ending:
                return

    def _send(self) -> None:
        values = {}
        if self._steps:
            tally, self._latest = self._steps.popleft()
            values = of_step(tally)
        values |= of_incidents([self._incidents.popleft() for _ in range(len(self._incidents))])
        # MLflow keeps the open run for each thread, and would start another on this one.
        with contextlib.suppress(Exception):
            if self._mlflow_run is not None:
                sys.modules["mlflow.tracking.fluent"]._active_run_stack.set([self._mlflow_run])
        self._function(values, self._latest)

    def close(self) -> None:
        self._ending = True
        self._wake.set()
        if self._thread is not threading.current_thread():
            self._thread.join(_PATIENCE)
        self._steps.clear()
