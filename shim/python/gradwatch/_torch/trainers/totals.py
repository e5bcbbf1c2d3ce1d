"""Job-wide gradient statistics on the host, for adapters that feed a framework's own logger."""

import dataclasses
import math

import torch
from torch import Tensor

from gradwatch._rank.session import Session
from gradwatch._torch.model.tensors import Scale, stored_values
from gradwatch._torch.readers.gradients import Sums
from gradwatch._torch.vote.fallback import scale_of_each

_NEAR_ZERO = 1e-6  # The kernels'.


@dataclasses.dataclass(frozen=True)
class Totals:
    count: float = 0
    near_zero: float = 0
    sum: float = 0
    squares: float = 0

    def __add__(self, other: "Totals") -> "Totals":
        return Totals(
            *(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True))
        )

    @property
    def norm(self) -> float:
        return math.sqrt(self.squares)

    @property
    def mean(self) -> float:
        return self.sum / max(self.count, 1)

    @property
    def std(self) -> float:
        return math.sqrt(max(self.squares / max(self.count, 1) - self.mean * self.mean, 0))

    @property
    def sparsity(self) -> float:
        return self.near_zero / max(self.count, 1)


def _by_pytorch(gradient: Tensor | None, scale: Scale) -> Sums:
    """For a gradient that the kernels have not read."""
    if gradient is None:
        return 0, 0, 0, 0
    values, unstored = stored_values(gradient)
    values = values.float() / float(1 if scale is None else scale)
    near_zero = int((values.abs() < _NEAR_ZERO).sum()) + unstored
    return values.numel() + unstored, near_zero, float(values.sum()), float(values.square().sum())


def totals_of(session: Session) -> dict[str, Totals]:
    """By parameter, as the last vote read them. Collective: ranks must list the same names."""
    pieces = session.pieces
    known = session.gradient_sums or [None] * len(pieces)
    scales = scale_of_each(session.updates.gradient_scales(pieces), len(pieces))
    rows = [
        [value / placement.copies for value in sums or _by_pytorch(piece.grad(), scale)]
        for piece, placement, sums, scale in zip(
            pieces, session.placements or (), known, scales, strict=True
        )
    ]
    if len(session.group.ranks) > 1:
        mine = torch.tensor(rows, dtype=torch.float64, device=session.group.device)
        rows = session.group.sum(mine).tolist()
    return {piece.name: Totals(*row) for piece, row in zip(pieces, rows, strict=True)}
