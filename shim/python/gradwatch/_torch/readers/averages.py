"""Now and then, reads whether a 16-bit average of the weights still moves.

An average is a buffer, or a parameter that nothing trains. It has a trained weight's shape, and the
end of its name or its place in a list. A teacher model's weights look the same, but nothing writes
to a teacher.
"""

import dataclasses
import functools
import itertools
import operator
import re
from collections.abc import Callable

import torch
from torch import Tensor

from gradwatch._core import Kind
from gradwatch._torch import private
from gradwatch._torch.model import devices, names
from gradwatch._torch.model.pieces import Piece
from gradwatch._torch.model.tensors import parameters_of_all, unseen_by_job
from gradwatch._torch.model.witnesses import is_one_run, sample_of, spread
from gradwatch._torch.readers.reader import Reader

_EVERY = 100
_MOST_AVERAGES = 32
_SAMPLES = 256
_FEWEST_WRITES = 5  # Between two readings.
_NARROW = (torch.bfloat16, torch.float16)


@dataclasses.dataclass
class _Average:
    name: str
    value: Callable[[], Tensor | None]
    weight: Piece
    earlier: Tensor | None = None  # Its sample, on the host.
    version: int = 0


def _is_untrained(piece: Piece, held: set[int]) -> bool:
    """A missing gradient is not enough: idle experts and weights optimized elsewhere have none."""
    is_left_out = piece.shows_own_grad and piece.grad() is None and id(piece.parameter) not in held
    return is_left_out or not piece.parameter.requires_grad


def _backwards(name: str) -> str:
    return re.sub(r"[\W_]", "", name)[::-1]


def _twin_of(name: str, shape: torch.Size, trained: list[Piece]) -> Piece | None:
    def shared(piece: Piece) -> int:
        same = map(operator.eq, _backwards(name), _backwards(piece.name))
        return sum(itertools.takewhile(bool, same))

    alike = [each for each in trained if getattr(each.value(), "shape", None) == shape]
    if (place := name.rpartition(".")[2]).isdecimal():
        return next((each for each in trained[int(place) :][:1] if each in alike), None)
    twin = max(alike, key=shared, default=None)
    return twin if twin and shared(twin) >= len(_backwards(twin.name.rpartition(".")[2])) else None


class Averages(Reader):
    what, sleeps = "averages of the weights", True

    def start(self) -> None:
        self._averages: list[_Average] | None = None

    def place(self) -> None:
        self.start()

    def every_tenth_step(self, number: int) -> None:
        if number % _EVERY == 0 and self._averages != [] and self.job.is_placed:
            self.job.wake(self, self.job.options.every[Kind.weight_change] > 0)

    def before_vote(self) -> None:
        self.job.wake(self, False)
        if self._averages is None:
            self._averages = self._find()
        try:
            with unseen_by_job():
                for each in () if devices.capturing() else self._averages:
                    self._read(each)
        except RuntimeError:  # A weight is away, or the memory is full.
            self.rank.count_lost(1)

    def _find(self) -> list[_Average]:
        job = self.job
        held = set(map(id, parameters_of_all(job.optimizers())))
        idle = [(p.name, p.value) for p, _ in job.reported if _is_untrained(p, held)]
        idle += [
            (name, functools.partial(private.buffer_table(each.layers[-1]).get, key))
            for root in job.find_roots()
            for each in root.walk()
            for key in private.buffer_table(each.layers[-1])
            if job.options.reports(name := names.join(each.name, key))
        ]
        narrow = [
            (name, find, value.shape)
            for name, find in idle
            if (value := find()) is not None and is_one_run(value) and value.dtype in _NARROW
        ]
        trained = [each for each in job.pieces if each.is_trained() and each.grad() is not None]
        return [
            _Average(name, find, twin)
            for name, find, shape in spread(narrow, _MOST_AVERAGES)
            if (twin := _twin_of(name, shape, trained))
        ]

    def _read(self, average: _Average) -> None:
        value, weight = average.value(), average.weight.value()
        if value is None or weight is None or not (is_one_run(value) and is_one_run(weight)):
            return
        if value.stride() != weight.stride() or value.shape != weight.shape:
            return
        now, version = sample_of(value, _SAMPLES), private.version(value)
        if average.earlier is not None:
            still = now == average.earlier.to(now.device, non_blocking=True)
            gap = sample_of(weight, _SAMPLES).to(now.device, non_blocking=True) - now
            stuck = still & (gap.abs() > 4 * torch.finfo(value.dtype).eps * now.abs())
            if version - average.version < _FEWEST_WRITES:  # `.data` writes bump no version.
                stuck &= ~still.all()
            self.rank.observe(self.rank.id_of(Kind.stuck_average, average.name), stuck.float())
        average.earlier, average.version = now.to(devices.CPU, non_blocking=True), version
