"""The events of a script's own loop, given to each job that they concern."""

import collections
import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from gradwatch._torch import private
from gradwatch._torch.attach.jobs import Jobs
from gradwatch._torch.model.tensors import any_gradient, leaves, parameters_of
from gradwatch._torch.patches import Call

_MOST_UPDATES = 8  # With no backward pass between them. A wrapped optimizer counts each twice.
_FIRST_PASSES = 20


def _loss_of(roots: object, weights: object) -> Tensor | None:
    """The sum of the scalars among `roots`, each times its weight."""
    losses = [each for _, each in leaves(roots)]
    factors: Any = weights if isinstance(weights, (list, tuple)) else [weights] * len(losses)
    parts = [
        loss if factor is None else loss.detach() * factor.detach()
        for loss, factor in zip(losses, factors, strict=False)
        if loss.numel() == 1
    ]
    if len(parts) > 1:
        return functools.reduce(Tensor.add, map(Tensor.detach, parts))
    return parts[0] if parts else None


class Script:
    """Its methods run inside patches, whose errors go to the Jobs' `fail`."""

    def __init__(self, jobs: Jobs) -> None:
        self._jobs = jobs
        self._scaled: tuple[int, object] | None = None  # The id of a scaled loss, and the loss.
        self._updates: collections.Counter[int] = collections.Counter()  # Since a backward pass.
        self._passes = self._gradient_calls = 0

    def _is_outermost(self) -> bool:
        """Checkpointing nests backward passes."""
        return self._jobs.is_on and not self._jobs.in_schedule and private.graph_task_id() == -1

    def after_scaling(self, call: Call) -> None:
        scaler, loss = call.args[0], call.argument(1, "outputs")
        if self._jobs.is_on and scaler.is_enabled():
            self._scaled = id(call.result), loss.detach() if isinstance(loss, Tensor) else None
            self._jobs.use_scaler(scaler)

    def before_backward(self, call: Call) -> None:
        if self._is_outermost():
            self._jobs.find_in_graph(call.argument(0, "tensors"))
            for loop in self._jobs.loops:
                loop.before_backward()

    def after_backward(self, call: Call) -> None:
        if self._is_outermost():
            loss: Any = _loss_of(call.argument(0, "tensors"), call.argument(1, "grad_tensors"))
            scaled, self._scaled = self._scaled, None
            if loss is not None and scaled is not None:
                is_same, scaler = id(loss) == scaled[0], self._jobs.scaler
                loss = scaled[1] if is_same else loss.detach() / private.loss_scale(scaler)
            self.after_pass(loss)

    def after_pass(self, loss: Tensor | None, is_last: bool | None = None) -> None:
        self._updates.clear()
        self._jobs.after_pass(loss)
        for loop in self._jobs.loops:
            loop.after_backward(loss, is_last)
        self._passes += 1
        for loop in self._jobs.loops if self._passes == _FIRST_PASSES else ():
            if not (loop.steps or loop.optimizers):
                loop.session.say(
                    f"{_FIRST_PASSES} backward passes have led to no update that can be seen, and "
                    "nothing is reported until one does. If the model is trained, write a Watch"
                )

    def before_gradients(self, call: Call) -> None:
        """For `autograd.grad`, in a script that has made no optimizer."""
        self._gradient_calls += self._is_outermost() and not self._passes
        if self._gradient_calls == _FIRST_PASSES and self._jobs.is_on:
            self._gradient_calls += 1
            self._jobs.say_not_watched(
                "a loop that takes its gradients from autograd.grad, and has no optimizer,"
            )

    def before_use(self, optimizer: Any) -> None:
        self._jobs.find_at_update(optimizer)
        for loop in self._jobs.loops_of(optimizer):
            loop.session.loop.used()

    def before_update(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        if not self._is_outermost():
            return
        self.before_use(optimizer)
        if self._jobs.loops_of(optimizer):  # With no gradients, a closure may make them.
            self._updates[id(optimizer)] += any_gradient(parameters_of(optimizer))
        if self._updates[id(optimizer)] > _MOST_UPDATES:
            self._jobs.give_up(
                "its optimizer goes on with no call of backward, as with a CUDA graph or "
                "autograd.grad (write a Watch of your own)"
            )

    def after_update(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        for loop in self._jobs.loops_of(optimizer) if self._is_outermost() else ():
            loop.session.loop.used()  # A closure has run the backward pass.

    def before_clearing(self, parameters: Iterable[Any]) -> None:
        if open_loops := [loop for loop in self._jobs.loops if loop.session.loop.is_open]:
            cleared = set(map(id, parameters))
            for loop in open_loops:
                if cleared.issuperset(map(id, loop.parameters)):
                    loop.session.loop.cleared()

    @contextlib.contextmanager
    def muted(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for readers in (loop.session.readers for loop in self._jobs.loops):
                if readers is not None:
                    stack.enter_context(readers.muted())
            yield
