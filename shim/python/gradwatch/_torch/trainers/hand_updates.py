"""Notices the updates of a loop that has no optimizer, by looking at a few of its weights."""

from collections.abc import Sequence

from torch import Tensor

from gradwatch._core import Outcome
from gradwatch._torch import private
from gradwatch._torch.model.tensors import local
from gradwatch._torch.model.witnesses import head_of, spread

_UPDATES_TO_TRUST = 10


class HandUpdates:
    """PyTorch counts the changes of a tensor, but not those through `.data`. Then the values must
    tell, which waits for the device, until it is plain that every backward pass has its update."""

    def __init__(self) -> None:
        self._weights: list[Tensor] = []
        self._versions: list[int] = []
        self._heads: list[str | None] | None = None
        self._is_counted = self._accumulates = False
        self._updates = 0
        self._passes = self._passes_before = 0  # Of this step, and of the last.

    def before_backward(self, weights: Sequence[Tensor], is_first: bool) -> None:
        self._passes += 1
        if not is_first:
            return
        self._passes, self._passes_before = 1, self._passes - 1
        self._weights = spread(weights)
        self._versions = list(map(private.version, self._weights))
        is_plain = self._updates >= _UPDATES_TO_TRUST and not self._accumulates
        self._heads = None if self._is_counted or is_plain else self._look()

    def _look(self) -> list[str | None]:
        # The first row of an embedding may never change.
        ends = (each if each.dim() == 0 else each[-1:] for each in map(local, self._weights))
        return list(map(head_of, [*self._weights, *ends]))

    def find(self) -> Outcome | None:
        if self._versions != list(map(private.version, self._weights)):
            self._is_counted = True
            return Outcome.applied
        if self._heads is None:
            return None if self._is_counted else Outcome.unknown
        if self._heads == self._look():
            self._accumulates = True
            is_ruined = "nan" in str(self._heads)  # No update changes a NaN.
            return Outcome.unknown if is_ruined and self._passes >= self._passes_before else None
        self._updates += 1
        return Outcome.applied
