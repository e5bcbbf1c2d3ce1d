"""What the optimizers and the loss scaler say about a step. None of it waits for the device."""

import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import OptState
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from gradwatch._core import MAX_RATES, Outcome
from gradwatch._model.pieces import Piece
from gradwatch._model.tensors import Scale, any_gradient, parameters_of

_listeners: set["Updates"] = set()
_after_steps: set[Callable[[Optimizer], None]] = set()


@functools.cache
def _hook_all_optimizers() -> None:
    """For good: removing such a hook while an optimizer runs them would raise in the job."""

    def before(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        for updates in () if torch.compiler.is_compiling() else tuple(_listeners):
            updates.before_any_step(optimizer, args, kwargs)

    def after(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling():
            return
        for updates in tuple(_listeners):
            updates.after_any_step(optimizer, args, kwargs)
        for action in tuple(_after_steps):
            action(optimizer)

    register_optimizer_step_pre_hook(before)
    register_optimizer_step_post_hook(after)


def after_every_step(action: Callable[[Optimizer], None]) -> Callable[[], None]:
    """Of any optimizer in the process. Returns what undoes that."""
    _hook_all_optimizers()
    _after_steps.add(action)
    return functools.partial(_after_steps.discard, action)


def rate_of(group: dict[str, Any]) -> float | None:
    """None if it has none, or if reading it would wait for the device."""
    rate = group.get("lr")
    return None if rate is None or (isinstance(rate, Tensor) and not rate.is_cpu) else float(rate)


def _in_backward() -> bool:
    return not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1


class Updates:
    """Adapters subclass it, for frameworks that scale and step in their own way."""

    def __init__(
        self, optimizers: Sequence[torch.optim.Optimizer], scaler: Any, guarded: bool = False
    ) -> None:
        self.optimizers = optimizers
        self.scaler = scaler
        self._guarded = guarded or scaler is not None
        self._outcome = Outcome.unknown
        self._skipping = False
        self._handles: list[Any] = []
        self._on_step_in_backward: Callable[[Optimizer], None] | None = None
        self.steps_seen = 0  # Of any optimizer in the process.
        self.stepped_in_backward = False  # Since the last vote.
        self._inside = False  # The step of one of `optimizers`.
        self._has_closure = False
        self._had_gradients: set[int] = set()  # The ids of the optimizers that did, at the vote.
        self._emptied = False  # The one that is stepping has none now, so it changes nothing.
        # One that is not of `optimizers`, and has taken over their parameters.
        self._successor: Callable[[], Optimizer | None] = type(None)
        self._shares: weakref.WeakKeyDictionary[Optimizer, bool] = weakref.WeakKeyDictionary()

    @property
    def guarded(self) -> bool:
        """Whether something skips the update of a step that overflows."""
        return self._guarded

    def note_guard(self) -> None:
        self._guarded = True

    def note_outcome(self, outcome: Outcome) -> None:
        """For a caller that knows better than the optimizers' hooks."""
        self._outcome = outcome

    def note_skip(self) -> None:
        """The optimizer will be called in this step, with no gradients."""
        self._outcome, self._skipping = Outcome.skipped, True

    @property
    def applied(self) -> bool:
        """Whether the step that has been voted on has since changed the weights."""
        return self._outcome == Outcome.applied

    def attach(self, on_step_in_backward: Callable[[Optimizer], None] | None = None) -> None:
        """With `on_step_in_backward`, it also listens to optimizers that it was not given."""
        self.close()
        self._on_step_in_backward = on_step_in_backward
        self._successor = type(None)
        self._shares.clear()
        # A wrapper may have no hooks. The optimizer inside it then counts as a successor.
        self._handles = [
            optimizer.register_step_post_hook(self._after_step)
            for optimizer in self.optimizers
            if hasattr(optimizer, "_optimizer_step_post_hooks")
        ]
        if on_step_in_backward is not None:
            _hook_all_optimizers()
            _listeners.add(self)

    def active(self) -> Sequence[Optimizer]:
        successor = self._successor()
        return self.optimizers if successor is None else [successor, *self.optimizers]

    def before_any_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if _in_backward():
            if self._on_step_in_backward is not None:
                self._on_step_in_backward(optimizer)
        elif any(optimizer is given for given in self.optimizers):
            self._inside = True
            self._successor = type(None)
            self._has_closure = any(map(callable, (*args[1:], kwargs.get("closure"))))
            self._emptied = id(optimizer) in self._had_gradients and not (
                self._has_closure or any_gradient(parameters_of(optimizer))
            )

    def after_any_step(self, optimizer: Optimizer, args: object, kwargs: Any) -> None:
        self.steps_seen += 1
        if _in_backward():
            return
        if any(optimizer is given for given in self.optimizers):
            self._inside = self._emptied = False
        elif not self._inside and self._shares_parameters(optimizer):
            self._successor = weakref.ref(optimizer)
            self._after_step(optimizer, args, kwargs)

    def _shares_parameters(self, optimizer: Optimizer) -> bool:
        if optimizer not in self._shares:
            given = {id(parameter) for each in self.optimizers for parameter in parameters_of(each)}
            self._shares[optimizer] = not given.isdisjoint(map(id, parameters_of(optimizer)))
        return self._shares[optimizer]

    def _after_step(self, optimizer: Optimizer, args: object, kwargs: Any) -> None:
        # A fused optimizer is always called, and is handed the flag that makes it do nothing, or
        # the scaler that has it.
        decides = getattr(optimizer, "found_inf", kwargs.get("grad_scaler")) is not None
        if self._outcome != Outcome.applied and not (
            self._emptied or self._skipping or _in_backward()
        ):
            self._outcome = Outcome.applied_unless_overflow if decides else Outcome.applied

    def take_outcome(self) -> Outcome:
        """What became of the last step; from here on, that of the next."""
        outcome = self._outcome
        if self.stepped_in_backward:
            self._outcome = Outcome.applied
        elif (self._handles or self in _listeners) and self.optimizers and not self._has_closure:
            self._outcome = Outcome.skipped
        else:  # A closure may run many times for one update, and before or after the vote.
            self._outcome = Outcome.unknown
        self.stepped_in_backward = self._skipping = False
        self._has_closure &= self._inside
        if self in _listeners:
            self._had_gradients = {
                id(each) for each in self.optimizers if any_gradient(parameters_of(each))
            }
        return outcome

    def loss_scale(self) -> Scale:
        """What gradients carry during backward."""
        return None if self.scaler is None else self.scaler._scale

    def gradient_scales(self, pieces: Sequence[Piece]) -> Scale | list[Scale]:
        """What the gradients carry now: one scale for all, or one for each piece."""
        scale = self.loss_scale()
        if self.scaler is None:
            return scale
        states = self.scaler._per_optimizer_states
        unscaled = {
            id(parameter)
            for optimizer in self.active()
            if id(optimizer) in states and states[id(optimizer)]["stage"] is not OptState.READY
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
        """Each group's. NaN where it is not known."""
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

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles = []
        self._on_step_in_backward = None
        _listeners.discard(self)
