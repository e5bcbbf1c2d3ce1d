"""What a rank does with its steps and incidents: the user's functions, notes and captures."""

import collections
import contextlib
import json
import sys
from typing import Any

import torch

from gradwatch import _core
from gradwatch._core import on_error
from gradwatch._log import SayOnce, describe, warn
from gradwatch._options import Options
from gradwatch._rank import scalars
from gradwatch._rank.worker import Worker
from gradwatch._record import Record
from gradwatch._torch.model import devices
from gradwatch._torch.rerun.batches import Batches
from gradwatch._torch.rerun.capture import Captures

_MOST_WAITING = 256  # Incidents.
_MOST_COMPLAINTS = 3
_STEPS_BETWEEN_FETCHES = 256
_PATIENCE = 5.0  # Seconds, for `on_incident`.
_LOG_PATIENCE = 2.0  # Seconds, at the end.


def parse(incident: str | bytes) -> Record:
    record: Record = json.loads(incident, object_hook=Record)
    return record


class Actions:
    """Nothing in here raises into the job."""

    def __init__(
        self,
        options: Options,
        rank: _core.Rank,
        number: int,
        leads: bool,
        device: torch.device,
        say: SayOnce,
    ) -> None:
        self.batches = Batches(device)
        self._options, self._rank, self._device, self._say = options, rank, device, say
        self._captures = options.capture and Captures(options.capture, number, say)
        self._unlogged: collections.deque[Record] = collections.deque(maxlen=_MOST_WAITING)
        self._untold: collections.deque[Record] = collections.deque(maxlen=_MOST_WAITING)
        self._uncaptured: collections.deque[Record] = collections.deque(maxlen=_MOST_WAITING)
        self._steps = self._logged_step = self._complaints = 0
        self._is_replayed = False  # By a CUDA graph, so that Python sees no more steps.
        self._mlflow_run: Any = None
        self._rows = scalars.StepRows(rank)
        self._caller = options.on_incident and Worker("on_incident", self._tell)
        self.logger = Worker("gradwatch log", self._log) if options.log and leads else None

    def enter_pass(self, args: object, kwargs: object) -> None:
        try:
            if self.batches.enter((args, kwargs)) and self._captures:
                self._captures.add_inputs(args, kwargs)
        except Exception as error:  # noqa: BLE001
            self._say.failure("the model's inputs cannot be followed", error)

    def note(self, values: dict[str, Any]) -> None:
        with on_error(lambda error: self._say.failure("a note cannot be made into text", error)):
            if self._captures and self._rank.on:
                self._captures.add_notes(values)
            for name, value in values.items() if self._rank.on else ():
                self._rank.add_note(name, *_items_of(value))

    def end_step(self, number: int | None) -> int:
        """Returns a digest of the RNG state that the step began with, or 0."""
        self._steps += 1
        if self._device != devices.CPU and devices.capturing():
            self._is_replayed = True
            if self._captures:
                self._captures.complain("a CUDA graph replays the steps")
        if self.logger and self._steps % _STEPS_BETWEEN_FETCHES == 0:  # In case `log` is stuck.
            self._rows.fetch()
        if self.logger and (mlflow := sys.modules.get("mlflow.tracking.fluent")):
            self._mlflow_run = hasattr(mlflow, "active_run") and (
                mlflow.active_run() or self._mlflow_run
            )
        try:
            step = self.batches.end_step()
            if self._captures:
                self._captures.end_step(self._steps - 1 if number is None else number, step)
            return step.passes[0].random.digest() if step.passes else 0
        except Exception as error:  # noqa: BLE001
            self._say.failure("the RNG state cannot be read", error)
            return 0

    def _sort_mail(self) -> None:
        for incident in map(parse, self._rank.take_fresh()):
            self._unlogged.append(incident)
            self._untold += [incident] if self._caller else []
            self._uncaptured += [incident] if self._captures else []

    def take_unlogged(self) -> list[Record]:
        """The incidents that no tracker has had."""
        self._sort_mail()
        return self._take_unlogged()

    def _take_unlogged(self) -> list[Record]:
        return [self._unlogged.popleft() for _ in range(len(self._unlogged))]

    def act(self) -> None:
        self._sort_mail()
        while self._captures and self._uncaptured:
            with on_error(lambda error: self._say.failure("the batch cannot be captured", error)):
                self._captures.write(self._uncaptured.popleft(), self._rank.step_offset())
        caller = self._caller
        if caller and self._untold and not caller.is_behind and not caller.finish(_PATIENCE):
            self._complain(f"has not returned in {_PATIENCE:g} s")

    def _tell(self) -> None:
        """Calls `on_incident` while the step waits, or at any time under a replayed CUDA graph."""
        if self._is_replayed:
            self._rank.read_mail()
            self._sort_mail()
        while self._untold and (self._is_replayed or (self._caller and self._caller.is_behind)):
            try:
                devices.use(self._device)
                self._options.on_incident(self._untold.popleft())  # type: ignore[misc]
            except BaseException as error:  # noqa: BLE001
                self._complain(f"raised {describe(error)}")

    def _complain(self, what: str) -> None:
        self._complaints += 1
        if self._complaints <= _MOST_COMPLAINTS:
            warn(f"on_incident {what}. Training goes on; to end it, use stop_on.")

    def _log(self) -> None:
        """This thread never touches the device."""
        if self._is_replayed:
            self._rank.read_mail()
            self._sort_mail()
        rows = self._rows.take()
        if incidents := scalars.of_incidents(self._take_unlogged()):
            rows = rows or [(self._logged_step, {})]
            rows[-1][1].update(incidents)
        for self._logged_step, values in rows:
            # MLflow keeps the open run for each thread, and would start another on this one.
            with contextlib.suppress(Exception):
                if self._mlflow_run:
                    sys.modules["mlflow.tracking.fluent"]._active_run_stack.set([self._mlflow_run])  # noqa: SLF001
            try:
                self._options.log(values, self._logged_step)  # type: ignore[misc]
            except BaseException as error:  # noqa: BLE001
                self._say(f"log raised {describe(error)}. Training goes on.", "log")

    def before_goodbye(self) -> None:
        """Waits for the daemon, so that a job which ends at a bad step hears of the incident."""
        options = self._options
        listens = options.stop_on or options.on_incident or options.capture or options.log
        self._rank.read_mail(bool(listens) and self._steps > 0)

    def close(self) -> None:
        caller = self._caller
        was_behind = bool(caller and caller.is_behind)
        self.act()
        if caller:  # A call that has just been waited for is not waited for again.
            caller.finish(_PATIENCE if was_behind else 0, last=True)
        if self.logger:
            self.logger.finish(_LOG_PATIENCE, last=True)
        if self._captures:
            self._captures.close()


def _items_of(value: Any) -> tuple[list[object], int | None]:
    """A note's items, and how many there are if it is a list."""
    if getattr(value, "ndim", 0) > 1:  # A batch for `capture`, which would not fit.
        return [f"<{' x '.join(map(str, value.shape))}>"], None
    if getattr(value, "ndim", 0) == 1 or isinstance(value, (list, tuple, range)):
        items = value[: _core.MAX_NOTE_ITEMS]
        return items.tolist() if hasattr(items, "tolist") else list(items), len(value)
    return [value.tolist() if hasattr(value, "tolist") else value], None
