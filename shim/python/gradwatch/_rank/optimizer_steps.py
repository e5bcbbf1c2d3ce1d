"""The one listener to optimizers' steps. It tells the Loop and the readers."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from gradwatch._core import Outcome
from gradwatch._torch import private
from gradwatch._torch.loop import Loop
from gradwatch._torch.model.tensors import any_gradient, parameters_of
from gradwatch._torch.model.updates import Updates
from gradwatch._torch.patches import Patches


class OptimizerSteps:
    """`in_backward` gets each optimizer that is about to step inside a backward pass."""

    def __init__(
        self,
        updates: Updates,
        loop: Loop,
        tell: Callable[..., None],
        in_backward: Callable[[Optimizer], None],
        patches: Patches,
    ) -> None:
        self._updates, self._loop, self._tell, self._in_backward = updates, loop, tell, in_backward
        self._had_gradients: set[int] = set()  # The ids of optimizers with gradients at the vote.
        self._shares: weakref.WeakKeyDictionary[Optimizer, bool] = weakref.WeakKeyDictionary()
        self._emptied = False  # The optimizer that is stepping has lost its gradients.
        self._traced = False
        self._on_given = Patches(patches.fail)
        patches.on_close(self._on_given.close)
        patches.around_optimizer_steps(self._before, self._after)
        self.follow()

    def follow(self) -> None:
        """Called whenever the Watch has been given other optimizers."""
        self._on_given.close()
        self._updates.successor = None
        self._shares.clear()
        self._loop.sees_updates = bool(self._updates.optimizers)
        for optimizer in self._updates.optimizers:
            # A wrapper may have no hooks. The optimizer inside it then counts as a successor.
            if hasattr(optimizer, private.STEP_HOOKS):
                self._on_given.keep(optimizer.register_step_post_hook(self._after_traced))

    def _after_traced(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        """The compiler repeats this assignment at each run of a compiled step."""
        if torch.compiler.is_compiling():
            self._traced = True

    def take_compiled_update(self) -> Outcome | None:
        traced, self._traced = self._traced, False
        return Outcome.applied if traced else None

    def at_step_end(self) -> None:
        if self._traced:
            self._traced = False
            self._loop.end_update(Outcome.applied)
        optimizers = self._updates.optimizers
        self._had_gradients = {id(each) for each in optimizers if any_gradient(parameters_of(each))}

    def _is_given(self, optimizer: Optimizer) -> bool:
        return id(optimizer) in map(id, self._updates.optimizers)

    def _before(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if private.graph_task_id() != -1:
            self._in_backward(optimizer)
        elif self._is_given(optimizer):
            has_closure = any(map(callable, (*args[1:], kwargs.get("closure"))))
            self._updates.successor = None
            self._emptied = id(optimizer) in self._had_gradients and not (
                has_closure or any_gradient(parameters_of(optimizer))
            )
            self._loop.begin_update(has_closure)
            self._tell("before_update", optimizer)

    def _after(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        loop, is_given = self._loop, self._is_given(optimizer)
        loop.any_update()
        self._updates.seen.add(optimizer)
        if loop.is_updating and not is_given:
            self._updates.wraps_another |= not self._takes_over(optimizer)
        if private.graph_task_id() == -1 and (
            is_given or (not loop.is_updating and self._takes_over(optimizer))
        ):
            self._updates.successor = None if is_given else weakref.ref(optimizer)
            # A fused optimizer is always called, and is handed the flag that makes it do nothing,
            # or the scaler that has it.
            decides = getattr(optimizer, "found_inf", kwargs.get("grad_scaler")) is not None
            applied = Outcome.applied_unless_overflow if decides else Outcome.applied
            loop.end_update(Outcome.skipped if is_given and self._emptied else applied)
        self._tell("after_update", optimizer)

    def _takes_over(self, optimizer: Optimizer) -> bool:
        if optimizer not in self._shares:
            given = {id(p) for each in self._updates.optimizers for p in parameters_of(each)}
            self._shares[optimizer] = not given.isdisjoint(map(id, parameters_of(optimizer)))
        return self._shares[optimizer]
