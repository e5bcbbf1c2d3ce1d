"""Where a step ends, what became of it, and which of its passes count. It has no PyTorch in it.

A pass is dropped if no gradient comes back to it, as after `if not loss.isfinite(): continue`, or
if its gradients are cleared with no update, as before a retry. It is left out of the step's record.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

from gradwatch._core import Outcome

_MAX_PASSES = 4096  # Of one step. Further passes are pooled with the last.
_HABIT = 2  # Updates in a row, each after gradients that were thrown away.


class Rows(Protocol):
    """The step's observations, in their order."""

    def rows(self) -> int: ...

    def discard(self, first: int, end: int, backward: bool) -> None: ...


@dataclasses.dataclass(slots=True, eq=False)
class Pass:
    first_row: int
    compiled: bool = False  # The whole pass is compiled, so nothing tells when its graph is freed.
    awaits_gradient: bool = False
    got_gradient: bool = False
    in_this_step: bool = True


class Loop:
    """Each method is an event of the training loop.

    A loop that calls `watch.step` ends its own steps. Any other loop has `ends_step`, which is
    called at the first use of a step's gradients, or when they are given up. `ends_step` involves
    no other rank.
    """

    def __init__(self, rows: Rows, alone: bool) -> None:
        self._rows = rows
        self.ends_step: Callable[[], object] | None = None
        # For updates that are not heard: the outcome of one that has come since the backward pass.
        self.find_update: Callable[[], Outcome | None] | None = None
        self.is_late = False  # The step is being ended after its update.
        self.sees_updates = False  # Whether updates are heard, so that silence means a skip.
        self.shares_passes = False  # Whether another model's passes leave gradients in this one.
        self.paused = False
        self.passes: list[Pass] = []
        self.loss: Any = None  # The sum of the micro-batches' parts so far.
        self.reading: Any = None  # The latest vote on this step's gradients.
        self.is_apart = False  # The other ranks had no part in `reading`.
        self.is_open = False  # Whether a use of the gradients would now end the step.
        self.saw_backward = False  # In this step.
        self.holds_gradients = False  # The last backward pass left some, and no update has come.
        self.updated_in_backward = False
        self.is_updating = False
        self.outcome = Outcome.unknown  # Of the step that has ended last.
        self.updates = 0  # Of any optimizer in the process.
        self.dropped_in_a_row = 0
        self.guesses = False  # Whether `dropped_in_a_row` is a guess, as with compiled passes.
        self._backward_since_forward = self._has_dropped = self._has_closure = self._skips = False
        self._clearings = 0  # Of unused gradients, since the last update.
        # Ranks must count steps alike, so only a lone rank assumes the habit from the start.
        self._habit = _HABIT if alone else 0

    def forward(self, compiled: bool = False) -> None:
        """A training pass begins."""
        if self.is_open:
            self.catch_up()
        self.guesses = bool(self.passes) and self.passes[-1].compiled
        if self._backward_since_forward:
            self._backward_since_forward, self.dropped_in_a_row = False, 0
        elif self.guesses:  # The last pass was dropped, or is still to get its gradient.
            self.dropped_in_a_row += not self.paused
        first_row = (
            self.passes.pop().first_row if len(self.passes) == _MAX_PASSES else self._rows.rows()
        )
        self.passes.append(Pass(first_row, compiled, awaits_gradient=compiled))

    def freed(self, of: Pass) -> None:
        """The pass's graph has gone."""
        self.dropped_in_a_row += of.in_this_step and not of.got_gradient and not self.paused

    def gradient(self, of: Pass) -> None:
        of.got_gradient = self.saw_backward = self._backward_since_forward = True

    def backward_ended(self, left_gradients: bool) -> None:
        self.holds_gradients = left_gradients

    def add_loss(self, part: Any) -> None:
        self.loss = part if self.loss is None else self.loss + part

    def used(self) -> None:
        """The gradients are about to be applied, or a loss scaler is about to judge them."""
        if self.is_open and self.ends_step is not None:
            self.is_open = False
            self.ends_step()

    def catch_up(self) -> None:
        """Ends the step, if its update has come and gone."""
        outcome = self.find_update() if self.is_open and self.find_update else None
        if outcome is not None:
            self.is_late = self.sees_updates = True
            try:
                self.used()
            finally:
                self.is_late = False
            self.any_update()
            self.end_update(outcome)

    def cleared(self) -> None:
        """Gradients that were not used have gone, or are about to.

        Clearing counts as a skipped step, unless it is how this loop works: in a closure, in a GAN,
        or before every update, as with sharpness-aware minimization. Clearing is also no step if no
        vote has seen the gradients, since the other ranks would not count it, or if the model is
        never updated.
        """
        self.catch_up()
        if not (self.is_open or self.holds_gradients):
            return
        trains = self.sees_updates or self.find_update is None
        if self.is_open and self.reading is not None and trains and not self.is_apart:
            is_routine = self._habit >= _HABIT and self._clearings == 0
            self._clearings += 1
            if self.passes and not (is_routine or self.is_updating or self.shares_passes):
                return self.used()
        done = max((i + 1 for i, each in enumerate(self.passes) if each.got_gradient), default=0)
        later = self.passes[done:]  # A loop may clear between its forward and its backward pass.
        self._rows.discard(0, later[0].first_row if later else self._rows.rows(), False)
        self._rows.discard(0, self._rows.rows(), True)
        del self.passes[done:]
        self._forget()
        self.passes, self._has_dropped = later, True
        self.dropped_in_a_row += self.sees_updates and not self.paused

    def begin_update(self, has_closure: bool) -> None:
        """One of the model's optimizers begins its step."""
        self.is_updating, self._has_closure = True, has_closure

    def end_update(self, outcome: Outcome) -> None:
        """`outcome` is `skipped` for an optimizer that had nothing to apply."""
        if self.outcome != Outcome.applied and outcome != Outcome.skipped and not self._skips:
            self.outcome = outcome
            self._habit, self._clearings = self._habit + 1 if self._clearings else 0, 0
        self.is_updating = False

    def any_update(self) -> None:
        """Some optimizer has stepped, which may have taken the gradients with it."""
        self.updates += 1
        self.holds_gradients = False

    def skip(self) -> None:
        """The optimizer will be called for the step that has ended, with no gradients."""
        self.outcome, self._skips = Outcome.skipped, True

    def leave_out_dropped(self, ending: bool = False) -> bool:
        """Returns whether this step has dropped a pass. An `ending` job keeps its last pass."""
        if len(self.passes) > 1 and (ending or self.saw_backward):
            ends = [each.first_row for each in self.passes[1:]] + [self._rows.rows()] * (not ending)
            for each, end in zip(self.passes, ends, strict=False):
                if each.awaits_gradient and not each.got_gradient:
                    self._rows.discard(each.first_row, end, False)
                    self._has_dropped = True
        return self._has_dropped

    def end_step(self) -> Outcome:
        """Returns what became of the step before."""
        # A closure may run many times for one update, and before or after the vote.
        expected = (
            Outcome.skipped if self.sees_updates and not self._has_closure else Outcome.unknown
        )
        previous, self.outcome = (
            self.outcome,
            Outcome.applied if self.updated_in_backward else expected,
        )
        self._forget()
        self._has_closure &= self.is_updating
        self.updated_in_backward = self.saw_backward = self._has_dropped = self._skips = False
        self.dropped_in_a_row = 0
        return previous

    def _forget(self) -> None:
        for each in self.passes:
            each.in_this_step = False
        self.passes, self.loss, self.reading = [], None, None
        self.is_open = self.holds_gradients = self._backward_since_forward = False
