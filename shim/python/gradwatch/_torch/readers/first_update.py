"""Reads whether an attempt's first update replaces the weights, as stale master copies do."""

import torch
from torch import Tensor

from gradwatch._core import Kind
from gradwatch._torch.model import devices
from gradwatch._torch.model.tensors import unseen_by_job
from gradwatch._torch.model.witnesses import is_one_run, sample_of, spread
from gradwatch._torch.readers.reader import Reader

_STEPS_OF_SCALER = 32  # The steps that a loss scaler may skip before the first update.
_SAMPLES = 256


class FirstUpdate(Reader):
    what, sleeps = "the first update's changes", True

    def start(self) -> None:
        self._step = -1
        self._before: dict[int, Tensor] = {}  # These wait on the host.
        self._changes: dict[int, Tensor] | None = None  # In this step.
        self.job.wake(self, self.job.options.every[Kind.weight_change] > 0)

    def begin_step(self) -> None:
        self._step, self._changes = self._step + 1, None
        if self._step > (_STEPS_OF_SCALER if self.job.updates.guarded else 1):
            self._before = {}
            self.job.wake(self, False)

    def before_vote(self) -> None:
        if devices.capturing() or self.rank.room() < len(self.job.pieces):
            return
        if self._changes is None:
            self._changes = {}
            try:
                with unseen_by_job():
                    self._read(self._changes)
            except RuntimeError:  # A weight is away, or the memory is full.
                self.rank.count_lost(1)
        device = self.job.device
        changes = [each.to(device, non_blocking=True) for each in self._changes.values()]
        self.rank.stage(list(self._changes), [*changes])

    def _read(self, changes: dict[int, Tensor]) -> None:
        """Keeps only changes of sign. Clipping or normalizing the weights changes no sign."""
        trained = [each for each in self.job.reported if each[0].is_trained()]
        # A framework may have flattened its matrices.
        matrices = [each for each in trained if each[0].parameter.dim() > 1] or trained
        for piece, where in spread(matrices):
            if (value := piece.value()) is None or not is_one_run(value):
                continue
            key = self.rank.id_of(Kind.first_change, piece.name, where)
            now = sample_of(value, _SAMPLES)
            if key in self._before:
                before = self._before[key].to(now.device, non_blocking=True)
                change = torch.where(now * before < 0, now - before, 0)
                changes[key] = change.to(devices.CPU, non_blocking=True)
            self._before[key] = now.to(devices.CPU, non_blocking=True)
