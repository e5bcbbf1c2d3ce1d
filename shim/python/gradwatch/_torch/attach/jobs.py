"""Finds what a script trains, and keeps a Watch for each.

A model is found at the first of these that shows it: its call, a backward pass, or its update.
"""

import contextlib
import gc
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from gradwatch._log import describe, warn
from gradwatch._torch import private
from gradwatch._torch.attach import models, options, peers, references
from gradwatch._torch.model import names
from gradwatch._torch.model.devices import distributed
from gradwatch._torch.model.tensors import any_gradient, made_from, parameters_of, parameters_of_all
from gradwatch._torch.trainers.options import check_options
from gradwatch._torch.trainers.plain_loop import CHANGED, PlainLoop, reducers

_MOST_WATCHES = 256  # In a process's life.
_FOR_PEERS = 300.0  # Seconds.
_SEARCHES = 20  # Backward passes whose graph is walked, at the start and after each new optimizer.


def say_attached(what: str) -> None:
    if not distributed() or dist.get_rank() == 0:
        warn(f"attached to {what}")


def _has_parameter(tensors: list[Tensor]) -> bool:
    return any(isinstance(each, nn.Parameter) for each in tensors)


def _is_dropped(loop: PlainLoop) -> bool:
    if not loop.steps or loop.session.exits.thread is not threading.current_thread():
        return False
    if not loop.optimizers and nn.Module in map(type, loop.session.options.models):
        return False  # That module is ours, around tensors that the script trains by hand.
    inside = (each for model in loop.session.options.models for each in model.modules())
    targets = [*{id(each): each for each in (*inside, *loop.optimizers)}.values()]
    return references.are_held_only_by(loop, targets)


class Jobs:
    def __init__(self) -> None:
        self.is_on = True  # For plain loops.
        self.has_own_watch = False
        self.is_attaching = False  # A Watch that is made now is not the script's own.
        self.in_schedule = False  # Of a pipeline, whose passes count as one.
        self.loops: list[PlainLoop] = []
        self.on_attach: Callable[[PlainLoop], object] = id
        self.on_update: Callable[[PlainLoop], object] = id
        self.scaler: Any = None
        self._waiting: list[weakref.ref[Optimizer]] = []
        self._bare: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # They hold no Parameter.
        self._idle: dict[PlainLoop, int] = {}  # Each one's steps at the latest new optimizer.
        self._strangers: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._watches, self._searches = 0, _SEARCHES
        self._is_alone = False  # Whether the other ranks have not come to some model.
        # The model that was called, for each optimizer to which they did not come.
        self._unmet: weakref.WeakKeyDictionary[Optimizer, list[nn.Module]] = (
            weakref.WeakKeyDictionary()
        )
        self._loss: Tensor | None = None  # Of a first step that no job has been found for.
        # Since the latest new optimizer. Before that, one may step only to make its state.
        self._has_passed = False
        self._said: set[str] = set()
        self._references = 0  # To the optimizers and the models, when they were last counted.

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
        self.close(KeyboardInterrupt())

    def close(self, error: BaseException | None) -> None:
        while self.loops:
            self.loops.pop().close(error)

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

    def say_not_watched(self, what: str, why: str = ". Write a Watch of your own for it") -> None:
        if what not in self._said:
            self._said.add(what)
            warn(f"{what} is not watched{why}")
        for loop in self.loops:
            loop.session.rank.note_unseen(what, "it has no Watch")

    def use_scaler(self, scaler: Any) -> None:
        self.scaler = scaler
        for loop in self.loops:
            loop.session.updates.scaler = scaler
            loop.session.updates.guarded = loop.is_scaled = True

    def loops_of(self, optimizer: object) -> list[PlainLoop]:
        return [loop for loop in self.loops if id(optimizer) in map(id, loop.optimizers)]

    def add_optimizer(self, optimizer: Optimizer) -> None:
        if not self.is_on:
            return
        ours, self._searches = set(map(id, parameters_of(optimizer))), _SEARCHES
        self._has_passed = False
        for loop in [each for each in self.loops if not (each.optimizers or each.steps)]:
            if distributed():  # That was a warm-up, and the model may have been wrapped since.
                self.loops.remove(loop)
                loop.watch.close()
        for loop in self.loops:
            held = (piece.parameter for piece in loop.session.pieces if not piece.is_lent)
            if not ours.isdisjoint(map(id, held)):
                return loop.add_optimizer(optimizer)
        if not _has_parameter(parameters_of(optimizer)):  # It may optimize an input.
            return self._bare.add(optimizer)
        self._waiting = [*(each for each in self._waiting if each()), weakref.ref(optimizer)]
        self._strangers.clear()
        self._idle = {loop: loop.steps for loop in self.loops if loop.steps > 0}

    def _waiting_for(self, ids: set[int]) -> list[Optimizer]:
        waiting = (one for each in self._waiting if (one := each()) is not None)
        return [one for one in waiting if not ids.isdisjoint(map(id, parameters_of(one)))]

    def _waiting_in(self, found: list[nn.Module]) -> list[Optimizer]:
        return self._waiting_for(set().union(*map(models.ids_in, found)))

    def find_in_call(self, module: nn.Module) -> None:
        # One rank alone may evaluate, or print a summary.
        if not self.is_waiting or not torch.is_grad_enabled() or self.in_schedule:
            return
        if type(module).__hash__ is not object.__hash__ or module in self._strangers:
            return
        self._strangers.add(module)
        self._waiting = [each for each in self._waiting if each()]
        if ours := self._waiting_in([module]):
            found = models.model_of(module, parameters_of_all(ours))
            # All ranks must call one that is wrapped or sharded.
            is_sure = any(reducers(names.tree(module))) or "group" in options.given()
            if self._all_ranks_come(type(module).__name__, is_sure):
                self._attach(found, self._waiting_in(found))
            else:
                self._strangers.update(module.modules())
                self._unmet.update(dict.fromkeys(ours, found))

    def find_in_graph(self, roots: object) -> None:
        """For a model whose call was not seen, or that has no optimizer."""
        has_optimizer = any(loop.optimizers for loop in self.loops)
        if not self._searches or self._is_alone or (has_optimizer and not self._waiting):
            return
        self._searches -= 1
        leaves = made_from(roots)
        ids, is_model = set(map(id, leaves)), _has_parameter(leaves)
        known = {id(piece.parameter) for loop in self.loops for piece in loop.session.pieces}
        optimizers = self._waiting_for(ids)
        bare = [each for each in self._bare if not ids.isdisjoint(map(id, parameters_of(each)))]
        if optimizers:
            wanted = parameters_of_all(optimizers)
        elif has_optimizer or not leaves:
            return
        elif is_model and not bare:
            wanted = [each for each in leaves if isinstance(each, nn.Parameter)]
        elif is_model or self._watches or self._waiting:
            return
        else:
            optimizers, wanted = bare, parameters_of_all(bare) or leaves
        if optimizers or known.isdisjoint(map(id, wanted)):
            found = models.holders_of(wanted)
            if self._all_ranks_come("backward"):
                self._attach(found, self._waiting_in(found) or optimizers)

    def find_in_stages(self, stages: list[nn.Module]) -> None:
        known = (each for loop in self.loops for each in loop.session.options.models)
        if id(stages[0]) in map(id, known) or self._is_alone:
            return
        if self._all_ranks_come("schedule", "group" in options.given()):
            self._attach(stages, self._waiting_in(stages), is_pipeline=True)

    def after_pass(self, loss: Tensor | None) -> None:
        self._has_passed = True
        if loss is not None and self._is_alone and self._waiting and not self.loops:
            self._loss = loss.detach().float() + (0 if self._loss is None else self._loss)

    def find_at_update(self, optimizer: Optimizer) -> None:
        for loop in self.loops_of(optimizer):
            if (rivals := loop.rivals_of(optimizer)) and self._all_ranks_come("turn"):
                found = [
                    models.smallest_holder(
                        loop.session.options.models[0], parameters_of_all(rivals)
                    )
                ]
                first_step = loop.lend(rivals)
                self._attach(found, rivals, others=loop.optimizers)
                for new in self.loops_of(optimizer):
                    new.join_step(*first_step)
                return self.find_at_update(optimizer)
        is_waiting = any(each() is optimizer for each in self._waiting)
        is_unwatched = self._has_passed and (is_waiting or optimizer in self._bare)
        if is_unwatched and any_gradient(parameters_of(optimizer)):
            self._find_late(optimizer, is_waiting)

    def _find_late(self, optimizer: Optimizer, is_waiting: bool) -> None:
        """One stage of a pipeline is called only after another, but all are updated together."""
        found = self._unmet.pop(optimizer, None)
        if is_waiting and self._is_alone and not self.loops and self._all_ranks_come("update"):
            found = found or models.holders_of(parameters_of(optimizer))
            self._attach(found, self._waiting_in(found))
            for loop in self.loops:
                loop.join_step(self._loss, CHANGED)
            return
        self._waiting = [each for each in self._waiting if each() is not optimizer]
        name = f"the {type(optimizer).__name__}"
        if not self.is_on or any(not loop.optimizers for loop in self.loops):
            return  # It has master copies, and the model's updates are seen as if made by hand.
        if not is_waiting:
            self.say_not_watched(f"{name} of tensors outside any module")
        elif self._is_alone:
            why = "the ranks did not all call its model in time. If they all do, raise `timeout`."
            self.say_not_watched(name, f", because {why}")
        else:
            self.say_not_watched(name, ", because no backward pass has reached its parameters.")

    def _all_ranks_come(self, place: str, is_sure: bool = False) -> bool:
        """Unless that `is_sure`, the model may be one rank's own affair."""
        if reason := peers.why_not_all_ranks():
            self.give_up(reason)
            return False
        patience = options.given().get("timeout", peers.PATIENCE)
        come = is_sure or peers.all_come_to(f"{self._watches}/{place}", patience)
        self._is_alone |= not come
        return come

    def _attach(self, found: list[nn.Module], optimizers: list[Optimizer], **how: Any) -> None:
        self._waiting = [each for each in self._waiting if each() not in (None, *optimizers)]
        self._bare -= set(optimizers)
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
            self.loops.append(new := PlainLoop(found, optimizers, **how, **chosen))
        # After the Watch's own hook, which must hear of the update.
        new.session.patches.around_optimizer_steps(lambda *_: None, self._after_update)
        for loop in self.loops:
            loop.session.loop.shares_passes = len(self.loops) > 1
            loop.session.tells_of_crash = loop is self.loops[0]
        if self.scaler is not None and (how or not self.loops[1:]):
            self.use_scaler(self.scaler)
        self.on_attach(new)
        kinds = " and ".join(type(each).__name__ for each in optimizers) or "no optimizer"
        say_attached(f'{name}, with {kinds}, as the job "{new.session.group.identity.job}"')

    def _retire_idle_loops(self) -> None:
        """As in a sweep, whose script may still hold the last trial's model."""
        idle, self._idle = self._idle, {}
        for loop in [loop for loop in self.loops if idle.get(loop) == loop.steps]:
            self.loops.remove(loop)
            loop.watch.close()
            self._waiting += map(weakref.ref, loop.optimizers)
        self.scaler = None if idle and not self.loops else self.scaler

    def release_dropped(self) -> None:
        """Ends the job of each model that the script no longer holds, and so frees its memory."""
        if self._references == (counted := self._count_references()):
            return
        self._references = counted
        count = len(self.loops)
        while loop := next(filter(_is_dropped, self.loops), None):
            self.loops.remove(loop)
            loop.watch.close()
        if len(self.loops) < count:
            self._idle = {each: self._idle[each] for each in self.loops if each in self._idle}
            self.scaler = self.scaler if self.loops else None
            gc.collect()

    def _count_references(self) -> int:
        held = (
            it for loop in self.loops for it in (*loop.optimizers, *loop.session.options.models)
        )
        return sum(map(sys.getrefcount, held))

    def _after_update(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        for loop in self.loops_of(optimizer) if private.graph_task_id() == -1 else ():
            if loop.optimizers[-1] is optimizer:
                self.on_update(loop)
                loop.exit_if_stopped()
