"""What goes to a tracker: a few scalars, and each incident as one more."""

import math
import re
from collections.abc import Callable

from torch import Tensor

from gradwatch._record import Record
from gradwatch._torch.vote import tally as tallies

Log = Callable[[dict[str, float], int], object]

_MOST_KEY_CHARACTERS = 200  # MLflow takes 250, with a trainer's prefix.


def of_vote(norm: float | None, loss: float | None, overflow: bool) -> dict[str, float]:
    """Trackers choke on NaN, so what is not finite is left out."""
    values = {"grad_norm": norm, "loss": loss, "overflow": float(overflow)}
    return {f"gradwatch/{k}": v for k, v in values.items() if v is not None and math.isfinite(v)}


def of_tally(tally: Tensor) -> dict[str, float]:
    """Waits for the device."""
    on_host = tally.cpu()
    return of_vote(
        float(tallies.norm(on_host)), tallies.loss(on_host), tallies.saw_nonfinite(on_host)
    )


def of_incidents(incidents: list[Record]) -> dict[str, float]:
    """Every tracker takes a number under a plain name. The number is the first step."""
    values = {}
    for each in incidents:
        rank = None if each.origin.rank is None else f"rank_{each.origin.rank}"
        parts = filter(None, (each.kind, f"step_{each.first_step}", rank, each.origin.tensor))
        path = "/".join(re.sub(r"[^A-Za-z0-9_.-]|^\.|\.$", "_", part) for part in parts)
        values[f"gradwatch/{each.severity}/{path}"[:_MOST_KEY_CHARACTERS]] = float(each.first_step)
    return values
