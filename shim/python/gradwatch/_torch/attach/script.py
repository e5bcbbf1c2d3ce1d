"""The plain loops of a script: a Watch for each model that its optimizers train."""

import collections
import contextlib
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from gradwatch._log import describe, warn
from gradwatch._torch import private
from gradwatch._torch.attach import models, options, peers
from gradwatch._torch.model import names
from gradwatch._torch.model.devices import distributed
from gradwatch._torch.model.tensors import any_gradient, parameters_of
from gradwatch._torch.patches import Call
from gradwatch._torch.trainers.options import check_options
from gradwatch._torch.trainers.plain_loop import PlainLoop, reducers

_MOST_WATCHES = 256  # In a process's life.
_FOR_PEERS = 300.0  # Seconds.
_MOST_UPDATES = 8  # With no backward pass between them. A wrapped optimizer counts each twice.


def say_attached(what: str) -> None:
    if not distributed() or dist.get_rank() == 0:
        warn(f"attached to {what}")


class Script:
    """Its methods run inside patches, whose errors go to `fail`."""

    def __init__(self) -> None:
        self.is_on = True  # For plain loops.
        self.has_own_watch = False
        self.is_attaching = False  # A Watch that is made now is not the script's own.
        self.loops: list[PlainLoop] = []
        self._waiting: list[weakref.ref[Optimizer]] = []
        self._idle: dict[PlainLoop, int] = {}  # Each one's steps at the latest new optimizer.
        self._strangers: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._scaled: tuple[Any, int, object] | None = None
        self._watches = 0
        self._is_alone = False  # Whether the other ranks have not come to some model.
        self._updates: collections.Counter[int] = collections.Counter()  # Since a backward pass.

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
            self.loops.pop().close(KeyboardInterrupt())

    def fail(self, error: Exception) -> None:
        if self.is_on:
            self.give_up(describe(error))

    def give_up(self, reason: str) -> None:
        warn(f"the job runs unwatched: {reason}")
        self.is_on = False
        for loop in self.loops:
            with contextlib.suppress(Exception):
                loop.session.rank.note_unwatched(f"attaching has failed ({reason})")
                loop.watch.close()  # The other ranks' votes then fail, and do not wait.
        self.loops = []

    def add_optimizer(self, optimizer: Optimizer) -> None:
        parameters = list(parameters_of(optimizer))
        if not self.is_on or not any(isinstance(each, nn.Parameter) for each in parameters):
            return  # It optimizes an input, as an attack does.
        ours = set(map(id, parameters))
        for loop in self.loops:
            if not ours.isdisjoint(id(piece.parameter) for piece in loop.session.pieces):
                others = [
                    one
                    for one in loop.session.updates.optimizers
                    if ours.isdisjoint(map(id, parameters_of(one)))
                ]
                loop.watch.set_optimizer([*others, optimizer])
                return
        self._waiting = [*(each for each in self._waiting if each()), weakref.ref(optimizer)]
        self._strangers.clear()
        self._idle = {loop: loop.steps for loop in self.loops if loop.steps > 0}

    def before_call(self, module: nn.Module) -> None:
        # One rank alone may evaluate, or print a summary.
        if not self.is_waiting or not torch.is_grad_enabled():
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
        if any(reducers(names.tree(module))) or "group" in given:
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
        if jobs := [each.session.group.identity.job for each in self.loops]:
            job = f"{jobs[0]}-{name}"  # Each of a GAN's models is a job of its own.
            chosen["job"] = f"{job}-{self._watches}" if job in jobs else job
        with self.attaching():
            check_options(chosen, no_rerun_under="--attach in a plain loop")
            self.loops.append(PlainLoop(found, optimizers, **chosen))
        # After the Watch's own hook, which must hear of the update.
        self.loops[-1].session.patches.around_optimizer_steps(lambda *_: None, self._may_stop)
        for loop in self.loops:
            loop.session.loop.shares_passes = len(self.loops) > 1
        job = self.loops[-1].session.group.identity.job
        kinds = " and ".join(type(each).__name__ for each in optimizers)
        say_attached(f'{name}, with {kinds}, as the job "{job}"')

    def _retire_idle_loops(self) -> None:
        """As in a sweep. A Watch would keep the last trial's model in memory."""
        idle, self._idle = self._idle, {}
        for loop in [loop for loop in self.loops if idle.get(loop) == loop.steps]:
            self.loops.remove(loop)
            loop.watch.close()
            self._waiting += map(weakref.ref, loop.session.updates.optimizers)

    def after_scaling(self, call: Call) -> None:
        scaler, loss = call.args[0], call.argument(1, "outputs")
        if self.loops and scaler.is_enabled():
            self._scaled = (
                scaler,
                id(call.result),
                loss.detach() if isinstance(loss, Tensor) else None,
            )
            for loop in self.loops:
                loop.session.updates.scaler = scaler
                loop.session.updates.guarded = loop.is_scaled = True

    def before_backward(self, call: Call) -> None:
        # Checkpointing nests backward passes.
        for loop in self.loops if private.graph_task_id() == -1 else ():
            loop.before_backward()

    def after_backward(self, call: Call) -> None:
        if not self.loops or private.graph_task_id() != -1:
            return
        roots, weights = call.argument(0, "tensors"), call.argument(1, "grad_tensors")
        loss: Any = roots if isinstance(roots, Tensor) and roots.numel() == 1 else None
        scaled, self._scaled = self._scaled, None
        if loss is not None and scaled is not None:
            scaler, result, original = scaled
            loss = original if id(loss) == result else loss.detach() / private.loss_scale(scaler)
        if loss is not None and isinstance(weights, Tensor):
            loss = loss.detach() * weights.detach()
        self._updates.clear()
        for loop in self.loops:
            loop.after_backward(loss)

    def _loops_of(self, optimizer: object) -> list[PlainLoop]:
        return [
            loop for loop in self.loops if id(optimizer) in map(id, loop.session.updates.optimizers)
        ]

    def before_use(self, optimizer: object) -> None:
        for loop in self._loops_of(optimizer):
            loop.session.loop.used()

    def before_update(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        if not self.is_on or private.graph_task_id() != -1:
            return
        self.before_use(optimizer)
        has_gradients = any_gradient(parameters_of(optimizer))  # If not, a closure may make them.
        self._updates[id(optimizer)] += has_gradients and bool(self._loops_of(optimizer))
        if self._updates[id(optimizer)] > _MOST_UPDATES:
            return self.give_up(
                "its optimizer goes on with no call of backward, as with a CUDA graph or "
                "autograd.grad (write a Watch of your own)"
            )
        if any(each() is optimizer for each in self._waiting) and has_gradients:
            self._waiting = [each for each in self._waiting if each() is not optimizer]
            why = (
                "the ranks did not all call its model in time. If they all do, raise `timeout`."
                if self._is_alone
                else "no call of a module with its parameters was seen. They may be master copies, "
                "or the call is compiled. Use gradwatch.Watch, "
                "or gradwatch.megatron.attach for Megatron."
            )
            warn(f"the {type(optimizer).__name__} is not watched, because {why}")

    def after_update(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        for loop in self._loops_of(optimizer) if private.graph_task_id() == -1 else ():
            loop.session.loop.used()  # A closure has run the backward pass.

    def _may_stop(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        for loop in self._loops_of(optimizer) if private.graph_task_id() == -1 else ():
            if loop.session.updates.optimizers[-1] is optimizer:
                loop.exit_if_stopped()

    def before_clearing(self, parameters: Iterable[Any]) -> None:
        if open_loops := [loop for loop in self.loops if loop.session.loop.is_open]:
            cleared = set(map(id, parameters))
            for loop in open_loops:
                if cleared.issuperset(map(id, loop.parameters)):
                    loop.session.loop.cleared()
