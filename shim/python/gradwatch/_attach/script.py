"""The plain loops of a script: a Watch for each model that its optimizers train."""

import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from gradwatch._adapter import AdaptedWatch, check_options
from gradwatch._attach import models, options, peers
from gradwatch._log import describe, warn
from gradwatch._loop import Loop
from gradwatch._model import names
from gradwatch._model.devices import distributed
from gradwatch._model.tensors import parameters_of

_Method = TypeVar("_Method", bound=Callable[..., None])

_MOST_WATCHES = 256  # In a process's life.
_FOR_PEERS = 300.0  # Seconds.
_MOST_UPDATES = 8  # With no backward pass between them. A wrapped optimizer counts each twice.


def _guarded(method: _Method) -> _Method:
    """No error of ours reaches the script."""

    @functools.wraps(method)
    def guarded(self: "Script", *args: Any) -> None:
        if self.is_on:
            try:
                method(self, *args)
            except Exception as error:
                self.give_up(describe(error))

    return guarded  # type: ignore[return-value]


def say_attached(what: str) -> None:
    if not distributed() or dist.get_rank() == 0:
        warn(f"attached to {what}")


class Script:
    def __init__(self) -> None:
        self.is_on = True  # For plain loops.
        self.has_own_watch = False
        self.is_attaching = False  # A Watch that is made now is not the script's own.
        self.loops: list[Loop] = []
        self._waiting: list[weakref.ref[Optimizer]] = []
        self._idle: dict[Loop, int] = {}  # Each one's steps at the latest new optimizer.
        self._strangers: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._scaled: tuple[Any, int, object] | None = None
        self._watches = 0
        self._is_alone = False  # Whether the other ranks have not come to some model.
        self._jobs: dict[Loop, str] = {}

    @property
    def is_waiting(self) -> bool:
        """For an optimizer's model to be called."""
        return self.is_on and bool(self._waiting)

    @contextlib.contextmanager
    def attaching(self) -> Iterator[None]:
        was, self.is_attaching = self.is_attaching, True
        try:
            yield
        finally:
            self.is_attaching = was

    def step_aside(self) -> None:
        self.is_on = False
        while self.loops:
            self.loops.pop().watch._close(KeyboardInterrupt())

    def give_up(self, reason: str) -> None:
        warn(f"the job runs unwatched: {reason}")
        self.is_on = False
        for loop in self.loops:
            with contextlib.suppress(Exception):
                loop.watch._session.note_unwatched(f"attaching has failed ({reason})")
                loop.watch.close()  # The other ranks' votes then fail, and do not wait.
        self.loops = []

    @_guarded
    def add_optimizer(self, optimizer: Optimizer) -> None:
        parameters = list(parameters_of(optimizer))
        if not any(isinstance(each, nn.Parameter) for each in parameters):
            return  # It optimizes an input, as an attack does.
        ours = set(map(id, parameters))
        for loop in self.loops:
            if not ours.isdisjoint(id(piece.parameter) for piece in loop.watch._session.pieces):
                others = [
                    one for one in loop.optimizers if ours.isdisjoint(map(id, parameters_of(one)))
                ]
                loop.set_optimizers([*others, optimizer])
                return
        self._waiting = [*(each for each in self._waiting if each()), weakref.ref(optimizer)]
        self._strangers.clear()
        self._idle = {loop: loop.steps for loop in self.loops if loop.steps > 0}

    @_guarded
    def before_call(self, module: nn.Module) -> None:
        if not torch.is_grad_enabled():  # One rank alone may evaluate, or print a summary.
            return
        if type(module).__hash__ is not object.__hash__ or module in self._strangers:
            return
        waiting = [one for each in self._waiting if (one := each()) is not None]
        inside = models.ids_in(module)
        ours = [one for one in waiting if not inside.isdisjoint(map(id, parameters_of(one)))]
        self._strangers.add(module)
        if ours:
            found = models.model_of(module, [each for one in ours for each in parameters_of(one)])
            inside = set().union(*map(models.ids_in, found))
            ours = [one for one in waiting if not inside.isdisjoint(map(id, parameters_of(one)))]
        if ours and not self._all_ranks_call(module):
            return
        self._waiting = [weakref.ref(one) for one in waiting if one not in ours]
        if ours:
            self._attach(found, ours)

    def _all_ranks_call(self, module: nn.Module) -> bool:
        """They must if it is wrapped or sharded. Otherwise it may be one rank's own affair."""
        if reason := peers.why_not_all_ranks():
            self.give_up(reason)
            return False
        given = options.given()
        if models.is_collective(module) or "group" in given:
            return True
        place = f"{self._watches}/{type(module).__name__}"
        if peers.all_come_to(place, given.get("timeout", peers.PATIENCE)):
            return True
        self._strangers.update(module.modules())
        self._is_alone = True
        return False

    def _attach(self, found: list[nn.Module], optimizers: list[Optimizer]) -> None:
        self._retire_idle_loops()
        self._watches += 1
        if self._watches > _MOST_WATCHES:
            return self.give_up(f"it trains more than {_MOST_WATCHES} models")
        chosen: dict[str, Any] = {"timeout": _FOR_PEERS} | options.read()
        name = type(names.tree(found[0]).layers[-1]).__name__
        if self.loops:  # Each of a GAN's models is a job of its own.
            job = f"{self.loops[0].watch._session.group.identity.job}-{name}"
            chosen["job"] = f"{job}-{self._watches}" if job in self._jobs.values() else job
        with self.attaching():
            check_options(chosen, no_rerun_under="--attach in a plain loop")
            watch = AdaptedWatch(found, optimizers, **chosen)
        self.loops.append(loop := Loop(watch, optimizers))
        self._jobs[loop] = job = watch._session.group.identity.job
        kinds = " and ".join(type(each).__name__ for each in optimizers)
        say_attached(f'{name}, with {kinds}, as the job "{job}"')

    def _retire_idle_loops(self) -> None:
        """As in a sweep. A Watch would keep the last trial's model in memory."""
        idle, self._idle = self._idle, {}
        for loop in [loop for loop in self.loops if idle.get(loop) == loop.steps]:
            self.loops.remove(loop)
            del self._jobs[loop]
            loop.watch.close()
            self._waiting += map(weakref.ref, loop.optimizers)

    @_guarded
    def after_scaling(self, scaler: Any, loss: object, scaled: object) -> None:
        self._scaled = scaler, id(scaled), loss.detach() if isinstance(loss, Tensor) else None
        for loop in self.loops:
            updates = loop.watch._session.updates
            updates.scaler = scaler
            loop.watch._response.note_scaler()

    def backward(self, run: Callable[[], None], roots: object, weights: object) -> None:
        before: dict[Loop, tuple[list[int] | None, bool]] = {}
        self._before_backward(before)
        run()
        self._after_backward(roots, weights, before)

    @_guarded
    def _before_backward(self, before: dict[Loop, tuple[list[int] | None, bool]]) -> None:
        """With several models, only its gradients tell whose pass it is."""
        for loop in self.loops:
            versions = loop.versions() if len(self.loops) > 1 else None
            before[loop] = versions, loop.holds_clipped_gradients
            if versions == []:
                loop.forget()

    @_guarded
    def _after_backward(
        self, roots: object, weights: object, before: dict[Loop, tuple[list[int] | None, bool]]
    ) -> None:
        scaled, self._scaled = self._scaled, None
        loss: Any = roots if isinstance(roots, Tensor) and roots.numel() == 1 else None
        if loss is not None and scaled is not None:
            scaler, result, original = scaled
            loss = original if id(loss) == result else loss.detach() / scaler._scale
        if loss is not None and isinstance(weights, Tensor):
            loss = loss.detach() * weights.detach()
        for loop, (versions, was_clipped) in before.items():
            if loop.watch._session.updates.stepped_in_backward:
                loop.after_backward(loss)
                loop.end_step()
                loop.watch._exit_if_stopped()
            elif versions is None or loop.versions() != versions:
                if was_clipped:
                    return self.give_up(
                        "it clips between the backward passes of one update, so neither its steps "
                        "nor its norm can be told (clip once, after the last of them)"
                    )
                loop.after_backward(loss)

    @contextlib.contextmanager
    def clipping(self, parameters: list[Any], limit: object) -> Iterator[None]:
        """With no limit it only measures, which one rank may do alone. So that ends no step."""
        if isinstance(limit, float) and limit == math.inf:
            with contextlib.ExitStack() as stack:
                for loop in self.loops:
                    stack.enter_context(loop.measured())
                yield
        else:
            self.before_use(parameters)
            yield
            for loop in self.loops:
                if loop.has(parameters):
                    loop.note_clipping()

    @_guarded
    def before_use(self, parameters: Iterable[Any]) -> None:
        parameters = list(parameters)
        for loop in self.loops:
            if loop.is_open and loop.has(parameters):
                loop.end_step()

    @_guarded
    def before_update(self, optimizer: Optimizer) -> None:
        self.before_use(parameters_of(optimizer))
        if any(
            optimizer in loop.optimizers and loop.count_update(optimizer) > _MOST_UPDATES
            for loop in self.loops
        ):
            return self.give_up(
                "its optimizer goes on with no call of backward, as with a CUDA graph or "
                "autograd.grad (write a Watch of your own)"
            )
        if any(each() is optimizer for each in self._waiting) and not self._is_closure_due(
            optimizer
        ):
            self._waiting = [each for each in self._waiting if each() is not optimizer]
            why = (
                "the ranks did not all call its model in time. If they all do, raise `timeout`."
                if self._is_alone
                else "no module with its parameters has been called outside a compiled function. "
                "Use gradwatch.Watch, or gradwatch.megatron.attach for Megatron."
            )
            warn(f"the {type(optimizer).__name__} is not watched, because {why}")

    @staticmethod
    def _is_closure_due(optimizer: Optimizer) -> bool:
        """It has no gradients yet, so its closure may still call the model."""
        return all(each.grad is None for each in parameters_of(optimizer))

    def after_update(self, optimizer: Optimizer) -> None:
        self.before_use(parameters_of(optimizer))  # A closure has run the backward pass.
        for loop in self.loops:
            if loop.optimizers[-1] is optimizer:
                loop.watch._exit_if_stopped()

    @_guarded
    def before_clearing(self, parameters: Iterable[Any]) -> None:
        if open_loops := [loop for loop in self.loops if loop.is_open]:
            parameters = list(parameters)
            for loop in open_loops:
                if loop.is_within(parameters):
                    loop.drop()
