"""Observes the optimizers: what keeps them from moving a weight, and now and then their update."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradwatch._core import SHED, Kind
from gradwatch._model.layout import Placement
from gradwatch._model.pieces import Piece
from gradwatch._model.tensors import lies_ready, local, parameters_of
from gradwatch._model.updates import Updates, rate_of
from gradwatch._observe.reporter import Reporter

_REVIEW_EVERY = 10
# In an optimizer's state, these hold what a 16-bit weight cannot.
_REMAINDERS = ("master", "kahan", "compensation", "shift")
_PLAIN = (Tensor, nn.Parameter)

Obstacles = tuple[list[int], list[int], list[int]]  # As in ingest.proto.


def _is_dense(tensor: Tensor) -> bool:
    return type(tensor) in _PLAIN and tensor.layout is torch.strided and tensor.is_contiguous()


def _in_one_order(tensors: Sequence[Tensor], part: slice | None) -> list[Tensor] | None:
    """Views whose elements match one for one in memory, or None if that would take a copy."""
    first = tensors[0]
    if part is None and all(_is_dense(each) and each.shape == first.shape for each in tensors):
        return list(tensors)
    tensors = [local(tensor) for tensor in tensors]
    first = tensors[0]
    if not all(lies_ready(each) and each.shape == first.shape for each in tensors):
        return None
    tensors = [each.detach() for each in tensors]
    if not first.is_contiguous():
        order = sorted(range(first.dim()), key=first.stride, reverse=True)
        tensors = [each.permute(order) for each in tensors]
    if not all(each.is_contiguous() for each in tensors):
        return None
    return tensors if part is None else [each.view(-1)[part] for each in tensors]


def _number(value: Any) -> Tensor | float:
    """Without a wait: the kernels read a float32 that is on the device."""
    if isinstance(value, Tensor) and not value.is_cpu:
        return local(value).float()
    return float(value)


def _adam_settings(group: dict[str, Any]) -> tuple[Any, ...] | None:
    betas, epsilon, rate = group.get("betas"), group.get("eps"), group.get("lr")
    if betas is None or rate is None or not isinstance(epsilon, (int, float)):
        return None
    if len(betas) != 2 or any(isinstance(beta, Tensor) and not beta.is_cpu for beta in betas):
        return None
    # Apex's and Transformers' Adam can leave the correction out.
    corrects = group.get("bias_correction", group.get("correct_bias", True))
    beta1, beta2 = map(float, betas) if corrects else (0.0, 0.0)
    return beta1, beta2, epsilon, _number(rate)


class _Turns:
    """Tells networks that are trained in turn, as in a GAN, from optimizers that share a loss."""

    def __init__(self) -> None:
        self._rounds: list[set[int]] = [set(), set(), set()]  # A backward pass begins each.
        self.seen = False

    def note_step(self, optimizer: Optimizer) -> None:
        self._rounds[-1].add(id(optimizer))

    def note_backward(self) -> None:
        first, second, last = self._rounds
        if last and last == second:
            last.clear()
        elif last:
            self.seen |= last == first and last.isdisjoint(second)
            self._rounds = [second, last, set()]


class Optimizers:
    """It hears of every optimizer in the process, since the Watch may have been given none."""

    def __init__(
        self, reporter: Reporter, updates: Updates, reports: Callable[[str], bool]
    ) -> None:
        self._reporter = reporter
        self._reports = reports
        self._updates = updates
        self._placed: list[tuple[Piece, Placement, int]] = []  # With the id of the gradient.
        # By the id of what an optimizer updates: the pieces in it, each with its run of elements.
        self._masters: dict[int, list[tuple[Piece, Placement, slice | None]]] = {}
        self._seen: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._busy: set[int] = set()  # The ids of those that have stepped since the last review.
        self._turns = _Turns()
        self._trains_another = False
        self._steps = 0
        self._due = False
        self._versions: dict[int, int] = {}  # Of the weights that no optimizer held, by id.
        self.silent: set[int] = set()  # Each stands for a class of optimizer that cannot be read.

    @property
    def has_rival(self) -> bool:
        """Whether two networks are trained against each other, as in a GAN or an actor-critic."""
        return self._trains_another or self._turns.seen

    def place(self, placed: Sequence[tuple[Piece, Placement]]) -> None:
        id_of = self._reporter.id_of
        self._placed = [(p, where, id_of(Kind.grad, p.name, where)) for p, where in placed]
        self._masters = {}
        for piece, where in placed:
            if (found := piece.optimized()) is not None:
                self._masters.setdefault(id(found[0]), []).append((piece, where, found[1]))

    def begin_step(self) -> None:
        self._steps += 1
        self._due = self._reporter.collector.sends(Kind.update)

    def before_backward(self) -> None:
        self._turns.note_backward()

    def after_step(self, optimizer: Optimizer) -> None:
        """Never raises."""
        try:
            if id(optimizer) not in self._busy:
                self._seen.add(optimizer)
                self._busy.add(id(optimizer))
            # One that steps in the backward pass is a step ahead, and has often lost its gradient.
            in_backward = torch._C._current_graph_task_id() != -1
            if not in_backward:
                self._turns.note_step(optimizer)
            if self._due and self._reporter.on and self._is_ours(optimizer):
                self._measure(optimizer, [] if in_backward else list(self._readings(optimizer)))
        except Exception as error:
            self._reporter.fail(error)

    def _is_ours(self, optimizer: Optimizer) -> bool:
        return any(id(p) in self._masters for g in optimizer.param_groups for p in g["params"])

    def ours(self) -> list[Optimizer]:
        """Those that hold any of the model's weights."""
        return list(filter(self._is_ours, {*self._seen, *self._updates.active()}))

    def _id_of(self, optimizer: Optimizer) -> int:
        return self._reporter.id_of(Kind.update, type(optimizer).__name__)

    def _measure(self, optimizer: Optimizer, readings: list[tuple[Any, ...]]) -> None:
        if readings:
            self._reporter.collector.observe_updates(readings, self._reporter.stream())
            if self.silent:
                self.silent.discard(self._id_of(optimizer))
        elif not hasattr(optimizer, "optim"):  # ZeroRedundancyOptimizer's own has been measured.
            self.silent.add(self._id_of(optimizer))

    def _readings(self, optimizer: Optimizer) -> Iterator[tuple[Any, ...]]:
        masters = self._masters
        for group in optimizer.param_groups:
            if (settings := _adam_settings(group)) is None:
                continue
            for master in group["params"]:
                state = optimizer.state.get(master, {}) if id(master) in masters else {}
                variance = state.get("max_exp_avg_sq", state.get("exp_avg_sq"))
                arrays: list[Any] = [master, master.grad, state.get("exp_avg"), variance]
                steps = state.get("step", group.get("step"))
                if steps is None or not all(isinstance(each, Tensor) for each in arrays):
                    continue
                for piece, where, part in masters[id(master)]:
                    if not self._reports(piece.name):
                        continue
                    update_id = self._reporter.id_of(Kind.update, piece.name, where)
                    if (views := _in_one_order(arrays, part)) is None:
                        self._reporter.skip(update_id, "its optimizer's state has another form")
                    elif views[0].numel() > 0:
                        yield update_id, views, *settings, _number(steps)

    def obstacles(self) -> Obstacles | None:
        """At the vote, in the steps in which it looks."""
        if self._steps == 0 or self._steps % _REVIEW_EVERY:
            return None
        ours = self.ours()
        self._review(ours)
        holders = _holders(ours)
        trained = [each for each in self._placed if each[0].parameter.requires_grad]
        idle = self._updates.all_rates_zero()
        unheld: dict[int, int] = {}
        zero_rate, indirect = [], []
        for piece, _, grad_id in trained:
            if grad_id == SHED:
                continue
            if id(piece.parameter) not in self._masters:
                indirect.append(grad_id)
                zero_rate += [grad_id] if idle else []
            elif (holder := holders.get(id(piece.parameter))) is None:
                unheld[grad_id] = piece.parameter._version
            else:
                zero_rate += [] if holder[0] else [grad_id]
                indirect += [grad_id] if holder[1] else []
        if len(unheld) == len(trained):  # The loop keeps master copies, or updates by hand.
            return [], [], list(unheld)
        versions, self._versions = self._versions, unheld
        no_optimizer = [i for i, version in unheld.items() if versions.get(i) == version]
        return no_optimizer, zero_rate, indirect

    def _review(self, ours: list[Optimizer]) -> None:
        busy, self._busy = self._busy, set()
        self._trains_another |= bool(ours) and any(
            id(each) in busy and each not in ours and parameters_of(each) for each in self._seen
        )
        # A compiled step runs no hook.
        self.silent |= {self._id_of(each) for each in ours if each.state and each not in self._seen}

    def close(self) -> None:
        self._placed, self._masters = [], {}


def _holders(optimizers: list[Optimizer]) -> dict[int, tuple[bool, bool]]:
    """By a parameter's id: whether its rate may be above zero, and whether it has a master."""
    entries = []
    for optimizer in optimizers:
        keys = " ".join(map(str, next(iter(optimizer.state.values()), ())))
        has_master = any(word in keys for word in _REMAINDERS) or bool(
            getattr(optimizer, "master_weights", False)
        )
        entries += [((rate_of(g) != 0, has_master), g["params"]) for g in optimizer.param_groups]
    entries.sort(key=lambda each: each[0])
    return {id(parameter): entry for entry, parameters in entries for parameter in parameters}
