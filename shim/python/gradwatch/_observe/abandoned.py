"""Tells the passes that count for a step from those that the loop abandoned.

A pass is abandoned if no gradient comes back to it, as after `if not loss.isfinite(): continue`, or
if its gradients are cleared with no update, as before a retry. It is left out of the step's record.
"""

import dataclasses
import gc
import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gradwatch._model import devices
from gradwatch._model.tensors import any_gradient, plain
from gradwatch._model.updates import Updates
from gradwatch._observe.reporter import Reporter

_MAX_PASSES = 4096  # Of one step. Further ones are pooled with the last.

# The daemon hears of abandoned passes in a row at multiples of this, if the last few were not
# finite. Looking waits for the device.
_REPORT_EVERY = 25
_LOOK_AT_LAST = 5
# Finite ones may be an evaluation with gradients on, so it takes more of them.
_FEWEST_FINITE = 100

_graph_task_id = torch._C._current_graph_task_id


@dataclasses.dataclass(slots=True)
class _Pass:
    first_row: int
    awaits_gradient: bool = False
    got_gradient: bool = False
    in_this_step: bool = True
    compiled: bool = False  # All of it is, so it has no ticket.


class Ticket:
    """A pass's gradient hooks hold it, so it is freed with the pass's graph."""

    __slots__ = ("_ledger", "_pass")

    def __init__(self, ledger: "Ledger", of: _Pass) -> None:
        self._ledger = ledger
        self._pass = of

    def redeem(self) -> None:
        """From a gradient hook."""
        if _graph_task_id() != self._ledger.backward_task:
            self._ledger.begin_backward()
        if not self._pass.got_gradient:
            self._pass.got_gradient = True
            self._ledger.note_backward()

    def __del__(self) -> None:
        if self._pass.in_this_step and not self._pass.got_gradient:
            self._ledger.note_abandoned()


def _has_bad_loss() -> bool:
    """The loop never hands over a dropped batch's loss, but it usually still holds it."""
    return any(
        type(each) is Tensor and each.grad_fn is not None and each.numel() == 1 and _is_bad(each)
        for each in gc.get_objects()
    )


def _is_bad(tensor: Tensor) -> bool:
    found = plain(tensor)
    if found is None or found[0].numel() == 0:
        return False
    values = found[0].float() if found[0].element_size() == 1 else found[0]
    return not values.amax() < torch.inf  # -Inf is a mask's.


class Ledger:
    def __init__(self, reporter: Reporter, updates: Updates) -> None:
        self._reporter = reporter
        self._updates = updates
        self._witnesses: Sequence[Tensor] = ()
        self._before_backward: Callable[[], None] | None = None
        self._passes: list[_Pass] = []
        self._ticket: Ticket | None = None
        self._discarded = False
        self.backward_task = -1  # Autograd's id of the latest backward pass.
        self.paused = False
        self.saw_backward = False  # In this step.
        self._backward_since = False  # The latest pass began.
        # `updates.steps_seen`, when the last backward pass left gradients behind.
        self._left_gradients_at: int | None = None

        self._in_a_row = 0
        self._guessing = False  # At whether those were abandoned.
        self._longest = 0  # Of the runs that ended in a step after all.
        self._reported = 0
        self._bad_loss = False
        self._next_search = 0
        self.inspecting = False
        self._first_bad: str | None = None  # In the latest pass.
        self._bad_in_a_row = 0

    def watch_gradients_of(self, parameters: Sequence[Tensor]) -> None:
        self._witnesses = parameters

    def call_before_backward(self, action: Callable[[], None]) -> None:
        self._before_backward = action

    @property
    def has_pass(self) -> bool:
        return bool(self._passes)

    @property
    def awaits_gradient(self) -> bool:
        return bool(self._passes) and self._passes[-1].awaits_gradient

    def begin_pass(self, compiled: bool = False) -> None:
        self._ticket = None
        self._guessing = bool(self._passes) and self._passes[-1].compiled
        if self._guessing and not self._backward_since:
            self.note_abandoned()  # Or it is still to get its gradient.
        collector = self._reporter.collector
        if self._backward_since:
            self._backward_since = False
            if self.gradients_were_cleared():
                for backward in (False, True):
                    collector.discard(0, collector.rows(), backward)
                self._forget_passes()
                self._discarded = True
                self._in_a_row += bool(self._updates.optimizers) and not self.paused
            else:
                self._end_run()
        if self._in_a_row:
            self._follow_run()
        if len(self._passes) < _MAX_PASSES:
            self._passes.append(
                _Pass(collector.rows(), awaits_gradient=compiled, compiled=compiled)
            )
        else:
            self._passes[-1] = _Pass(self._passes[-1].first_row)

    def ticket(self) -> Ticket | None:
        """For a gradient hook of the current pass."""
        if self._ticket is None and self._passes:
            self._passes[-1].awaits_gradient = True
            self._ticket = Ticket(self, self._passes[-1])
        return self._ticket

    def note_compiled_gradient(self) -> None:
        """One of the compiled passes has got its gradient. It is taken to be the latest."""
        self.begin_backward()
        for each in reversed(self._passes):
            if each.compiled and not each.got_gradient:
                each.got_gradient = True
                return self.note_backward()

    def note_abandoned(self) -> None:
        self._in_a_row += not self.paused

    def begin_backward(self) -> None:
        """One forward pass may have several, as a GAN's has."""
        self.backward_task = _graph_task_id()
        if self._before_backward is not None:
            self._before_backward()

    def note_backward(self) -> None:
        self.saw_backward = self._backward_since = True
        if self._witnesses and _graph_task_id() != -1:
            torch.autograd.Variable._execution_engine.queue_callback(self._after_backward)

    def _after_backward(self) -> None:
        # An optimizer that takes the gradients as they come, as LOMO does, leaves only the last.
        needed = min(2, len(self._witnesses))
        left = itertools.islice((p for p in self._witnesses if p.grad is not None), needed)
        self._left_gradients_at = self._updates.steps_seen if len(list(left)) == needed else None

    def gradients_were_cleared(self) -> bool:
        """Whether the last backward pass's gradients have gone, with no optimizer step since."""
        return self._left_gradients_at == self._updates.steps_seen and not any_gradient(
            self._witnesses
        )

    def inspect(self, name: str, tensor: Tensor) -> None:
        """Call it for each value of a forward pass, while `inspecting`."""
        if self._first_bad is None and _is_bad(tensor):
            self._first_bad = name

    def _follow_run(self) -> None:
        origin, self._first_bad = self._first_bad, None
        self._bad_in_a_row = self._bad_in_a_row + 1 if origin else 0
        due = self._in_a_row % _REPORT_EVERY >= _REPORT_EVERY - _LOOK_AT_LAST - 1
        self.inspecting = (due or origin is not None) and not devices.capturing()
        passes = self._in_a_row - self._in_a_row % _REPORT_EVERY
        if passes <= self._reported:
            return
        unusual = passes >= 2 * self._longest
        if self._bad_in_a_row < _LOOK_AT_LAST:
            if unusual and passes >= self._next_search and not devices.capturing():
                self._bad_loss, self._next_search = _has_bad_loss(), 2 * passes
            origin = "loss" if self._bad_loss else None
        if origin or (unusual and passes >= _FEWEST_FINITE and not self._guessing):
            self._reported = passes
            self._reporter.collector.set_abandoned(passes, origin or "")

    def _end_run(self) -> None:
        if self._reported:
            self._reporter.collector.set_abandoned(0, "")
        self._longest = max(self._longest, self._in_a_row)
        self._in_a_row = self._reported = self._bad_in_a_row = self._next_search = 0
        self.inspecting, self._bad_loss, self._first_bad = False, False, None

    def _forget_passes(self) -> None:
        for each in self._passes:
            each.in_this_step = False
        self._passes, self._ticket, self._left_gradients_at = [], None, None

    def discard_abandoned(self, ending: bool = False) -> bool:
        """Whether this step had any. If the job is `ending`, its last pass is kept."""
        collector, passes = self._reporter.collector, self._passes
        if len(passes) > 1 and (ending or self.saw_backward):
            ends = [each.first_row for each in passes[1:]]
            ends += [] if ending else [collector.rows()]
            for each, end in zip(passes, ends, strict=False):
                if each.awaits_gradient and not each.got_gradient:
                    collector.discard(each.first_row, end)
                    self._discarded = True
        return self._discarded

    def begin_step(self) -> None:
        self._forget_passes()
        self._end_run()
        self._discarded = self.saw_backward = self._backward_since = False

    def close(self) -> None:
        self._forget_passes()
        self._witnesses, self._before_backward = (), None
