"""Infers from how the loss is made whether it has an adversary, or a target that moves.

A second optimizer alone proves neither. Now and then, for a few steps, this reader hears every call
of a module.
"""

import sys
import weakref

import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution
from torch.optim import Optimizer

from gradwatch._core import Objective
from gradwatch._torch import private
from gradwatch._torch.model import names
from gradwatch._torch.model.tensors import made_from, parameters_of
from gradwatch._torch.model.witnesses import head_of
from gradwatch._torch.patches import Call, Patches
from gradwatch._torch.readers.reader import Reader

_FIRST_LOOK, _SECOND_LOOK = 1, 256  # Steps. The gaps then double.
_STEPS_IN_LOOK = 12
_HABIT = 2  # Steps of one look.
_MOST_MODULES = 4096  # That a look keeps track of.
_NEAREST_NODES = 64  # Of the graph behind an input.
_TWINS_EVERY = 10
_ENVIRONMENTS = ("gym", "gymnasium", "dm_env", "pettingzoo", "envpool", "torchrl")


def _has_environment() -> bool:
    return any(each in sys.modules for each in _ENVIRONMENTS)


def _form(module: nn.Module) -> object:
    shapes = (each.shape for each in module.parameters() if not nn.parameter.is_lazy(each))
    return type(module), *shapes


def _mark(module: nn.Module) -> object:
    """A value that changes when the weights do. On a GPU it misses a change through `.data`."""
    *_, last = module.parameters()
    return private.version(last), head_of(last) if last.is_cpu else None


class _Use:
    """The steps of one look in which a module was called in each way."""

    def __init__(self, module: nn.Module) -> None:
        self.module = weakref.ref(module)
        self.on_data: set[int] = set()
        self.without_gradients: set[int] = set()
        self.on_outputs: set[int] = set()
        self.makers: set[int] = set()  # The ids of the weights that made those outputs.


class Objectives(Reader):
    what = "the signs of an adversary"

    def start(self) -> None:
        self._step, self._next_look = 0, _FIRST_LOOK
        self._listening = Patches(self.fail)
        self.patches.on_close(self._listening.close)
        self._uses: dict[int, _Use] = {}
        self._calls: list[bool] = []  # For each call under way, whether it began with gradients.
        self._twins: list[tuple[weakref.ref[nn.Module], object]] = []
        # The optimizers that stepped after each of the last backward passes. Networks that are
        # trained in turn alternate. Optimizers that share a loss do not.
        self._rounds: list[set[int]] = [set(), set(), set()]

    def _infer(self, objective: Objective) -> None:
        if self.job.objective is not Objective.moving:
            self.job.objective = objective

    def before_backward(self) -> None:
        first, second, last = self._rounds
        if last and last == second:
            last.clear()
        elif last:
            if last == first and last.isdisjoint(second):
                self._infer(Objective.likely_other)
            self._rounds = [second, last, set()]

    def after_update(self, optimizer: Optimizer) -> None:
        if private.graph_task_id() == -1:
            self._rounds[-1].add(id(optimizer))

    def after_vote(self, tally: Tensor) -> None:
        self._step += 1
        for twin, mark in self._twins if self._step % _TWINS_EVERY == 0 else ():
            if (found := twin()) is not None and _mark(found) != mark:
                self._infer(Objective.moving)
                self._twins = []
        if self._step == self._next_look:
            self._begin_look()
        elif self._step == self._next_look + _STEPS_IN_LOOK:
            self._listening.close()
            self._judge()
            self._uses, self._next_look = {}, max(2 * self._next_look, _SECOND_LOOK)

    def _begin_look(self) -> None:
        job = self.job
        if job.options.objective is not Objective.unknown or job.objective is Objective.moving:
            return
        if not private.graphs_compiled():  # A patch would make compiled graphs recompile.
            self._listening.patch(Distribution, "__init__", self._hear_distribution)
            self._listening.patch(nn.Module, "__call__", self._hear_call)
        elif _has_environment() or (
            job.optimizers() and len(job.updates.seen) > len(job.optimizers())
        ):
            self._infer(Objective.likely_other)  # The other optimizer's network may be a judge.

    def _hear_distribution(self, call: Call) -> None:
        """With an RL environment, any distribution suggests a policy; without, only Categorical."""
        if torch.is_grad_enabled() and _has_environment():
            self._infer(Objective.moving)
        elif torch.is_grad_enabled() and isinstance(call.args[0], Categorical):
            self._infer(Objective.likely_other)

    def _hear_call(self, call: Call) -> None:
        module, calls, has_gradients = call.args[0], self._calls, torch.is_grad_enabled()
        is_outermost = not calls or (calls[-1] and not has_gradients)
        calls.append(has_gradients)
        call.contexts.callback(calls.pop)
        if not is_outermost or private.graph_task_id() != -1 or len(self._uses) >= _MOST_MODULES:
            return
        if next(module.parameters(), None) is None:
            return
        use = self._uses.get(id(module)) or self._uses.setdefault(id(module), _Use(module))
        if not has_gradients:
            use.without_gradients.add(self._step)
        elif makers := made_from((call.args[1:], call.kwargs), _NEAREST_NODES):
            use.on_outputs.add(self._step)
            use.makers |= {id(each) for each in makers if isinstance(each, nn.Parameter)}
        else:
            use.on_data.add(self._step)

    def _judge(self) -> None:
        held = {id(p): id(each) for each in self.job.updates.seen for p in parameters_of(each)}
        ours = {id(piece.parameter) for piece in self.job.pieces if piece.parameter.requires_grad}
        for use in self._uses.values():
            if (module := use.module()) is None:
                continue
            own = set(map(id, module.parameters()))
            trainers = {held[each] for each in own & held.keys()}
            others = {each for each in use.makers & held.keys() if held[each] not in trainers}
            # A judge is trained on data, and also takes what another optimizer's network has made.
            is_judge = min(len(use.on_data), len(use.on_outputs)) >= _HABIT and trainers and others
            if is_judge and ours & (own | others):
                self._infer(Objective.moving)
            if len(use.without_gradients) > _STEPS_IN_LOOK // 2:
                self._judge_target(module, is_trained=bool(trainers))

    def _judge_target(self, module: nn.Module, is_trained: bool) -> None:
        """Most steps call this module without gradients: a target, or a teacher that is fixed."""
        if _has_environment():
            return self._infer(Objective.moving)
        own, form = names.modules_of(self.job.find_roots()), _form(module)
        if not is_trained and any(
            each is not module and type(each) is type(module) and _form(each) == form
            for each in own
        ):
            self._twins = [*self._twins[-_HABIT:], (weakref.ref(module), _mark(module))]
            if not next(module.parameters()).is_cpu:
                self._infer(Objective.likely_other)
