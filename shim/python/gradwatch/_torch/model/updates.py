"""What the optimizers and the loss scaler say about a step. None of it waits for the device."""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from gradwatch._core import MAX_RATES
from gradwatch._torch import private
from gradwatch._torch.model.pieces import Piece
from gradwatch._torch.model.tensors import Scale, parameters_of


def is_scaled(scaler: Any, optimizer: Optimizer) -> bool:
    """Whether the scaler has yet to unscale the optimizer's gradients."""
    state = private.scaler_states(scaler).get(id(optimizer))
    return state is None or bool(state["stage"].name == "READY")


def rate_of(group: dict[str, Any]) -> float | None:
    """None if it has none, or if reading it would wait for the device."""
    rate = group.get("lr")
    return None if rate is None or (isinstance(rate, Tensor) and not rate.is_cpu) else float(rate)


class Updates:
    """Adapters subclass it, for frameworks that scale and step in their own way."""

    def __init__(self, optimizers: Sequence[Optimizer], scaler: Any, guarded: bool = False) -> None:
        self.optimizers = optimizers
        self.scaler = scaler
        self.guarded = guarded or scaler is not None  # Something skips a step that overflows.
        self.seen: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # All that have stepped.
        self.wraps_another = False  # Another optimizer steps inside these, as on master copies.
        # An optimizer that is not among `optimizers`, and has taken over their parameters.
        self.successor: Callable[[], Optimizer | None] | None = None

    def active(self) -> Sequence[Optimizer]:
        successor = self.successor and self.successor()
        return self.optimizers if successor is None else [successor, *self.optimizers]

    def loss_scale(self) -> Scale:
        """What gradients carry during backward."""
        return None if self.scaler is None else private.loss_scale(self.scaler)

    def gradient_scales(self, pieces: Sequence[Piece]) -> Scale | list[Scale]:
        """What the gradients carry now: one scale for all, or one for each piece."""
        scale = self.loss_scale()
        if self.scaler is None:
            return scale
        unscaled = {
            id(parameter)
            for optimizer in self.active()
            if not is_scaled(self.scaler, optimizer)
            for parameter in parameters_of(optimizer)
        }
        if not unscaled:
            return scale
        return [None if id(piece.parameter) in unscaled else scale for piece in pieces]

    def groups(self) -> Sequence[dict[str, Any]]:
        """The optimizers' parameter groups."""
        return [group for optimizer in self.active() for group in optimizer.param_groups]

    def learning_rate(self) -> float | None:
        return next(map(rate_of, self.groups()), None)

    def rates(self) -> list[float]:
        """Each group's learning rate, or NaN where the rate is not known."""
        found = map(rate_of, self.groups()[:MAX_RATES])
        return [math.nan if rate is None else rate for rate in found]

    def all_rates_zero(self) -> bool:
        return {rate_of(group) for group in self.groups()} == {0}

    def state_of(self, parameter: Tensor) -> dict[str, Tensor]:
        """The optimizers' floating-point state for one parameter, without step counters."""
        state: dict[str, Any] = {}
        for optimizer in reversed(self.active()):
            # ZeroRedundancyOptimizer keeps its shard's state in an optimizer of its own.
            state |= getattr(optimizer, "optim", optimizer).state.get(parameter, {})
        return self.floating(state)

    @staticmethod
    def floating(state: dict[str, Any]) -> dict[str, Tensor]:
        return {
            key: value
            for key, value in state.items()
            if isinstance(value, Tensor) and value.is_floating_point() and key != "step"
        }
