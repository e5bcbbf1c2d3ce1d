"""Job-wide gradient statistics on the host, for adapters that feed a framework's own logger."""

import dataclasses
import math

import torch

from gradwatch._fallback import scale_of_each
from gradwatch._session import Session
from gradwatch._summary import summarize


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


def gradient_totals(session: Session) -> dict[str, Totals]:
    """By parameter, each element counted once. Collective: all ranks must list the same names."""
    pieces = session.pieces
    gradients = [piece.grad() for piece in pieces]
    each = scale_of_each(session.updates.gradient_scales(pieces), len(pieces))
    rows = torch.zeros(len(pieces), 4, dtype=torch.float64, device="cpu")
    for scale in {id(scale): scale for scale in each}.values():
        chosen = [g if own is scale else None for g, own in zip(gradients, each, strict=True)]
        summaries = summarize(chosen, scale=1 if scale is None else float(scale))
        for row, s, placement in zip(
            rows.numpy(), summaries, session.placements or (), strict=True
        ):
            if s is not None:
                row[:] = s.count, s.near_zero, s.mean * s.count, s.norm * s.norm
                row /= placement.copies
    summed = session.group.sum(rows.to(session.group.device)).tolist()
    return {piece.name: Totals(*row) for piece, row in zip(pieces, summed, strict=True)}
