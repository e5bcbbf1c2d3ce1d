"""One rank's traffic with the daemon beside the steps, and what it does about it."""

import collections
import os
from typing import Any

import torch

from gradwatch import _core
from gradwatch._act import notes, scalars
from gradwatch._act.batches import Batches
from gradwatch._act.capture import Captures
from gradwatch._act.inbox import Callback, Inbox
from gradwatch._act.rerun import Rerun, outcome_of
from gradwatch._act.rotation import Rotation
from gradwatch._log import describe, warn
from gradwatch._options import Options
from gradwatch._record import Record

_PATIENCE_MS = 1000  # For the daemon, where an answer is needed. A dead one costs nothing.
_MOST_UNLOGGED = 256


class Actions:
    """Nothing in here raises into the job."""

    def __init__(self, options: Options, rank: int, leads: bool, device: torch.device) -> None:
        self.inbox = Inbox(options.stop_on)
        self.batches = Batches(device)
        self.rotation = Rotation()
        self._rank = rank
        self._callback = options.on_incident and Callback(options.on_incident, device)
        self._captures = options.capture and Captures(options.capture, rank)
        self._logger = scalars.Logger(options.log) if options.log and leads else None
        self._listens = bool(
            options.stop_on or options.on_incident or options.capture or options.log
        )
        self._unlogged: collections.deque[Record] = collections.deque(maxlen=_MOST_UNLOGGED)
        self._collector: _core.Collector | None = None
        self._mailbox: _core.Mailbox | None = None
        self._fresh: list[Record] = []
        self._notes = 0  # In this step.
        self._steps = 0
        self._step: int | None = None  # The latest one's number.
        self._step_offset = 0  # What the daemon adds to it, if the job gives no numbers.
        self._said: set[str] = set()

    @property
    def logs(self) -> bool:
        return self._logger is not None

    def connect(self, collector: _core.Collector) -> None:
        self._collector, self._mailbox = collector, collector.mailbox()

    def _fail(self, what: str, error: Exception) -> None:
        if what not in self._said:
            self._said.add(what)
            warn(f"rank {self._rank}: {what} ({describe(error)}). Training goes on.")

    def enter_pass(self, args: object, kwargs: object) -> None:
        try:
            if self.batches.enter((args, kwargs)) and self._captures:
                self._captures.add_inputs(args, kwargs)
        except Exception as error:
            self._fail("the model's inputs cannot be followed", error)

    def note(self, values: dict[str, Any]) -> None:
        if self.batches.replaying or self._collector is None:
            return
        try:
            if self._captures:
                self._captures.add_notes(values)
            for name, value in values.items():
                self._notes += 1
                if self._notes <= notes.MOST_NOTES:
                    self._collector.add_note(name, *notes.texts_of(value))
        except Exception as error:
            self._fail("a note cannot be made into text", error)

    def end_step(self, number: int | None) -> None:
        """Just before the step is sent."""
        self._step = self._steps if number is None else number
        self._steps += 1
        self._notes = 0
        try:
            step = self.batches.end_step()
            if self._collector is not None and step.passes:
                self._collector.set_random(step.passes[0].random.digest())
            if self._captures:
                self._captures.end_step(self._step, step)
        except Exception as error:
            self._fail("the RNG state cannot be read", error)

    @property
    def latest_step(self) -> int | None:
        return self._step

    def post_move(self, old: str, new: str) -> None:
        self.rotation.move(old, new)
        if self._mailbox is not None:
            self._mailbox.post_move(os.fsencode(old), os.fsencode(new))

    def post_rerun(self, rerun: Rerun | None) -> None:
        """Of the latest step. None says that one has begun."""
        if self._mailbox is not None:
            found = rerun or Rerun()
            self._mailbox.post_rerun(
                self._steps - 1,
                outcome_of(rerun) if rerun else _core.RerunOutcome.pending,
                found.operator or "",
                found.only_read,
                found.module or "",
                found.source or "",
                found.rank or 0,
            )

    def read_mail(self, wait: bool = False) -> None:
        """With `wait`, the daemon gets a moment to judge all steps so far."""
        if self._mailbox is None:
            return
        if wait:
            self._mailbox.await_judgement(self._steps, _PATIENCE_MS)
            if keep := self._mailbox.take_keep():
                self.rotation.hear(*keep)
        try:
            if mail := self._mailbox.take_news():
                self._step_offset = self._mailbox.step_offset()
                fresh = self.inbox.read(mail)
                self._unlogged += fresh
                self._fresh += fresh if self._callback or self._captures else []
        except Exception as error:
            self._fail("the daemon's word on an incident cannot be read", error)

    def take_unlogged(self) -> list[Record]:
        """The incidents that no tracker has had."""
        return [self._unlogged.popleft() for _ in range(len(self._unlogged))]

    def act(self, tally: torch.Tensor | None = None) -> None:
        if self._logger:
            self._logger.add(tally, self._step or 0, self.take_unlogged())
        if not self._fresh:
            return
        fresh, self._fresh = self._fresh, []
        for incident in fresh:
            try:
                if self._captures:
                    self._captures.write(incident, self._step_offset)
            except Exception as error:
                self._fail("the batch cannot be captured", error)
        if self._callback:
            self._callback.call(fresh)

    def before_goodbye(self) -> None:
        """So that a job which ends at a bad step still hears of it."""
        self.read_mail(wait=self._listens and self._steps > 0)

    def close(self) -> None:
        self.read_mail()
        self._collector = self._mailbox = None
        self.act()
        if self._logger:
            self._logger.close()
            self._logger = None
        if self._captures:
            self._captures.close()
