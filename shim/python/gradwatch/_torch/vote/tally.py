"""Reading the tally, which is the sum of all ranks' ballots."""

import math

from torch import Tensor

from gradwatch import _core


def overflow(tally: Tensor) -> Tensor:
    return tally[_core.BAD_GRADIENT] > 0


def stop(tally: Tensor, on_overflow: bool) -> Tensor:
    return (tally[_core.STOP] > 0) | overflow(tally) if on_overflow else tally[_core.STOP] > 0


def norm(tally: Tensor) -> Tensor:
    """Infinite on an overflow, and NaN if some rank could not be measured."""
    value = tally[_core.SQUARED_NORM].sqrt().masked_fill(tally[_core.UNMEASURED] > 0, math.nan)
    return value.masked_fill(overflow(tally), math.inf)


def trusted_norm(tally: Tensor, all_replicated: bool) -> Tensor:
    """The norm for the Guard. Infinite if no update may be made from these gradients."""
    voters, unmeasured = tally[_core.VOTERS], tally[_core.UNMEASURED]
    value = (tally[_core.SQUARED_NORM] * (voters / (voters - unmeasured))).sqrt()
    # Under Join some ranks are unmeasured; where every rank holds everything, the rest suffice.
    enough = unmeasured < voters if all_replicated else unmeasured == 0
    return value.masked_fill(~enough | overflow(tally), math.inf)


def is_nonfinite(tally: Tensor) -> Tensor:
    return tally[_core.BAD_GRADIENT].logical_or(tally[_core.BAD_LOSS])


# The rest wait for the device, unless the tally is on the host.


def blind_ranks(tally: Tensor, all_replicated: bool) -> tuple[int, int] | None:
    """The unmeasured ranks and the voters, if too few were measured for `trusted_norm`."""
    entries = tally.tolist()
    voters, unmeasured = int(entries[_core.VOTERS]), int(entries[_core.UNMEASURED])
    blind = unmeasured > 0 and (unmeasured == voters or not all_replicated)
    return (unmeasured, voters) if blind else None


def saw_nonfinite(tally: Tensor) -> bool:
    entries = tally.tolist()
    return bool(entries[_core.BAD_GRADIENT] + entries[_core.BAD_LOSS] > 0)


def calls_for_weights(tally: Tensor) -> bool:
    """Whether the step is bad, or some rank has declared a checkpoint before it."""
    entries = tally.tolist()
    return bool(entries[_core.BAD_GRADIENT] + entries[_core.BAD_LOSS] + entries[_core.SAVED] > 0)


def loss(tally: Tensor) -> float:
    """The mean over the ranks that gave one. NaN if none did, or if one was not finite."""
    entries = tally.tolist()
    known = entries[_core.WITH_LOSS] > 0 and entries[_core.BAD_LOSS] == 0
    return float(entries[_core.LOSS_SUM] / entries[_core.WITH_LOSS]) if known else math.nan


def saw_bad_loss(tally: Tensor) -> bool:
    return bool(tally[_core.BAD_LOSS] > 0)


def anyone_stepped(tally: Tensor) -> bool:
    return bool(tally[_core.UNMEASURED] < tally[_core.VOTERS])
