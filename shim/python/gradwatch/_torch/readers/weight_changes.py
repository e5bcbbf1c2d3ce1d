"""Now and then, reads what one step has really done to a fixed sample of each weight.

It needs no code for each optimizer, and it sees what rounding has left of an update.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from gradwatch._core import Kind
from gradwatch._torch import private
from gradwatch._torch.model import devices
from gradwatch._torch.model.pieces import Piece
from gradwatch._torch.model.witnesses import SAMPLES, is_one_run, spread, stride_of_sample
from gradwatch._torch.readers.reader import Reader

_MOST_WEIGHTS = 1024  # So a copy of all samples has 4 MiB at most.


class _Group(NamedTuple):
    """Weights whose samples can be the rows of one matrix."""

    ids: list[int]
    pieces: list[Piece]
    strides: list[tuple[int]]


def _on_host(tensors: list[Tensor]) -> list[Tensor]:
    """Copies with no wait, so only the device may read the copies, by a later copy back."""
    return [each.to(devices.CPU, non_blocking=True) for each in tensors]


class WeightChanges(Reader):
    """Samples at two votes in a row. Whatever updates the weights comes between those votes."""

    what = "the changes of weights"

    def start(self) -> None:
        self._every, self._step = self.job.options.every[Kind.weight_change], 0
        self._groups: dict[tuple[torch.device, torch.dtype, int], _Group] = {}
        # A matrix for each group. They wait on the host, so as not to raise the device's peak.
        self._before: list[Tensor] = []  # At the last step's vote.
        self._earlier: list[Tensor] = []  # At the last reading.
        self._changes: list[Tensor] | None = None  # In this step.

    def place(self) -> None:
        self._groups, self._before, self._earlier = {}, [], []
        trained = [each for each in self.job.reported if self._every and each[0].is_trained()]
        for piece, where in spread(trained, _MOST_WEIGHTS):
            if (value := piece.value()) is not None and is_one_run(value):
                key = value.device, value.dtype, min(value.numel(), SAMPLES)
                group = self._groups.setdefault(key, _Group([], [], []))
                group.ids.append(self.rank.id_of(Kind.weight_change, piece.name, where))
                group.pieces.append(piece)
                group.strides.append((stride_of_sample(value.numel()),))
            elif value is not None and value.numel():
                why = f'"{piece.name}" does not store plain values'
                self.rank.note_unseen("the change of some weights", why)

    def after_vote(self, tally: Tensor) -> None:
        self._step, self._changes = self._step + 1, None

    def before_vote(self) -> None:
        if not self._groups or (self._step + 1) % self._every > 1:
            return
        try:
            with torch.no_grad(), private.without_dispatch_modes(), private.without_autocast():
                if self._changes is None and not devices.capturing():
                    self._changes = self._read()
                self._stage()
        except (RuntimeError, AttributeError):  # A weight is away, or the memory is full.
            self._changes, self._before = [], []
            self.rank.count_lost(1)

    def _stage(self) -> None:
        for (key, group), rows in zip(self._groups.items(), self._changes or (), strict=False):
            if self.rank.room() >= len(rows):
                self.rank.stage(group.ids, list(rows.to(key[0], non_blocking=True).unbind()))

    def _sample(self) -> list[Tensor]:
        """No view is kept, since a framework may free or replace what it points to."""
        return [
            torch.stack(
                [
                    piece.value().as_strided((count,), stride)  # type: ignore[union-attr]
                    for piece, stride in zip(group.pieces, group.strides, strict=True)
                ]
            )
            for (_, _, count), group in self._groups.items()
        ]

    def _read(self) -> list[Tensor]:
        samples, changes = self._sample(), []
        kept = _on_host(samples)
        if self._step % self._every == 0:
            changes = list(map(self._compare, samples, self._before, self._earlier or self._before))
            self._earlier = kept
        self._before = kept if (self._step + 1) % self._every == 0 else []
        return _on_host(changes)

    def _compare(self, now: Tensor, before: Tensor, earlier: Tensor) -> Tensor:
        """A step may be skipped, and some optimizers step only now and then."""
        before = before.to(now.device, non_blocking=True)
        earlier = earlier.to(now.device, non_blocking=True)
        now = now.to(torch.promote_types(now.dtype, torch.float32))
        change = now - before
        change = change.where(change.any(1, keepdim=True), (now - earlier) / self._every)
        size = torch.maximum(now.abs(), before.abs()).square().mean(1, keepdim=True).sqrt()
        return change / size.clamp(min=1e-30)
