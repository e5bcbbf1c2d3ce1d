"""Notices weights that are swapped in through `.data`, such as an EMA for its last save."""

from collections.abc import Sequence

from torch import Tensor

from gradwatch._torch.model.pieces import Piece
from gradwatch._torch.model.tensors import unseen_by_job
from gradwatch._torch.model.witnesses import is_one_run, sample_of

_ELEMENTS = 16


def _sample(value: Tensor | None) -> Tensor | None:
    with unseen_by_job():
        return sample_of(value, _ELEMENTS) if value is not None and is_one_run(value) else None


class Swaps:
    """It keeps a few elements of one weight as each update left them, and waits only at a save."""

    def __init__(self) -> None:
        self._piece: Piece | None = None
        self._updated: Tensor | None = None
        # A flag on the device. A loop may edit its weights after every update, as to clip them.
        self._always_edits: Tensor | None = None

    def after_update(self, pieces: Sequence[Piece]) -> None:
        self._piece = next((each for each in reversed(pieces) if each.is_trained()), None)
        self._updated = _sample(self._value())

    def before_backward(self) -> None:
        if self._always_edits is None:
            self._always_edits = self._is_edited()

    def has_swapped(self) -> bool:
        return not self._always_edits and bool(self._is_edited())

    def _value(self) -> Tensor | None:
        return None if self._piece is None else self._piece.value()

    def _is_edited(self) -> Tensor | None:
        """A cast to another type is no edit."""
        value = self._value()
        if self._updated is None or value is None or (now := _sample(value)) is None:
            return None
        with unseen_by_job():
            return (self._updated.to(value.dtype).float() != now.to(self._updated.device)).any()
