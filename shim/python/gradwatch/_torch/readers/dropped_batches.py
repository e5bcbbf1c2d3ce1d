"""Tells the daemon when the loop drops one batch after another, and where their NaN begins."""

import gc
import math

from torch import Tensor

from gradwatch._torch.model import devices
from gradwatch._torch.model.tensors import extremes, plain
from gradwatch._torch.readers.reader import Reader

# The daemon hears of dropped passes in a row at multiples of this, if the last few were not finite.
# Looking waits for the device.
_REPORT_EVERY = 25
_LOOK_AT_LAST = 5
# Finite passes may be an evaluation with gradients on, so more of them are needed for a report.
_FEWEST_FINITE = 100


def _has_bad_loss() -> bool:
    """The loop never hands over a dropped batch's loss, but it usually still holds it."""
    return any(
        type(each) is Tensor and each.grad_fn is not None and each.numel() == 1 and _is_bad(each)
        for each in gc.get_objects()
    )


def _is_bad(tensor: Tensor) -> bool:
    found = plain(tensor)
    return found is not None and not extremes(found[0])[1] < math.inf  # -Inf is a mask's.


class DroppedBatches(Reader):
    what = "dropped batches"

    def start(self) -> None:
        self._in_a_row = self._reported = self._bad_in_a_row = self._next_search = 0
        self._longest = 0  # Of the runs that ended in a step after all.
        self._bad_loss = False
        self._first_bad: str | None = None  # In the latest pass.

    def begin_step(self) -> None:
        if self._in_a_row:
            if self._reported:
                self.rank.set_abandoned(0, "")
            longest = max(self._longest, self._in_a_row)
            self.start()
            self._longest = longest
            if self.job.hooks is not None:
                self.job.hooks.inspecting = False

    def inspect(self, name: str, tensor: Tensor) -> None:
        """For each value of a forward pass, while the hooks are `inspecting`."""
        if self._first_bad is None and _is_bad(tensor):
            self._first_bad = name

    def begin_pass(self) -> None:
        if not self.job.loop.dropped_in_a_row:
            return self.begin_step()
        self._in_a_row = self.job.loop.dropped_in_a_row
        origin, self._first_bad = self._first_bad, None
        self._bad_in_a_row = self._bad_in_a_row + 1 if origin else 0
        due = self._in_a_row % _REPORT_EVERY >= _REPORT_EVERY - _LOOK_AT_LAST - 1
        self.job.hooks.inspecting = (due or origin is not None) and not devices.capturing()
        passes = self._in_a_row - self._in_a_row % _REPORT_EVERY
        if passes <= self._reported:
            return
        unusual = passes >= 2 * self._longest
        if self._bad_in_a_row < _LOOK_AT_LAST:
            if unusual and passes >= self._next_search and not devices.capturing():
                self._bad_loss, self._next_search = _has_bad_loss(), 2 * passes
            origin = "loss" if self._bad_loss else None
        if origin or (unusual and passes >= _FEWEST_FINITE and not self.job.loop.guesses):
            self._reported = passes
            self.rank.set_abandoned(passes, origin or "")
