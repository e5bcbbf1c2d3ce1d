"""Observes the optimizers: what keeps them from moving a weight, and now and then their update."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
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

Obstacles = tuple[list[int], list[int], list[int]]  # As in ingest.proto.


def _in_one_order(tensors: Sequence[Tensor], part: slice | None) -> list[Tensor] | None:
    """Views whose elements match one for one in memory, or None if that would take a copy."""
    tensors = [local(tensor).detach() for tensor in tensors]
    first = tensors[0]
    if not all(each.shape == first.shape and lies_ready(each) for each in tensors):
        return None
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


def _adam_settings(group: dict[str, Any], state: dict[str, Any]) -> tuple[Any, ...] | None:
    betas, epsilon, rate = group.get("betas"), group.get("eps"), group.get("lr")
    steps = state.get("step", group.get("step"))
    if betas is None or rate is None or steps is None or not isinstance(epsilon, (int, float)):
        return None
    if len(betas) != 2 or any(isinstance(beta, Tensor) and not beta.is_cpu for beta in betas):
        return None
    # Apex's and Transformers' Adam can leave the correction out.
    corrects = group.get("bias_correction", group.get("correct_bias", True))
    beta1, beta2 = map(float, betas) if corrects else (0.0, 0.0)
    return beta1, beta2, epsilon, _number(rate), _number(steps)


class Optimizers:
    """It hears of every optimizer in the process, since the Watch may have been given none."""

    def __init__(self, reporter: Reporter, updates: Updates, reports: Callable[[str], bool]) -> None:
        self._reporter = reporter
        self._reports = reports
        self._updates = updates
        self._placed: Sequence[tuple[Piece, Placement]] = ()
        self._seen: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._busy: set[int] = set()  # The ids of those that have stepped since the last review.
        self._steps = 0
        self._due = False
        self._by_master: dict[int, list[tuple[Piece, Placement, slice | None]]] | None = None
        self._versions: dict[int, int] = {}  # Of the weights that no optimizer held, by id.
        self.silent: set[int] = set()  # Each stands for a class of optimizer that is not Adam's.

    def place(self, placed: Sequence[tuple[Piece, Placement]]) -> None:
        self._placed = placed
        self._by_master = None

    def begin_step(self) -> None:
        self._steps += 1
        self._due = self._reporter.collector.sends(Kind.update)
        self._by_master = None

    def after_step(self, optimizer: Optimizer) -> None:
        """Never raises."""
        try:
            self._seen.add(optimizer)
            self._busy.add(id(optimizer))
            if self._due and self._reporter.on:
                self._measure(optimizer)
        except Exception as error:
            self._reporter.fail(error)

    def _masters(self) -> dict[int, list[tuple[Piece, Placement, slice | None]]]:
        if self._by_master is None:
            self._by_master = {}
            for piece, where in self._placed:
                if (found := piece.optimized()) is not None:
                    self._by_master.setdefault(id(found[0]), []).append((piece, where, found[1]))
        return self._by_master

    def _measure(self, optimizer: Optimizer) -> None:
        reporter, masters = self._reporter, self._masters()
        if not any(id(parameter) in masters for parameter in parameters_of(optimizer)):
            return
        # One that steps in the backward pass is a step ahead, and has often lost its gradient.
        in_backward = torch._C._current_graph_task_id() != -1
        readings = [] if in_backward else list(self._readings(optimizer))
        if readings:
            reporter.collector.observe_updates(readings, reporter.stream())
        elif not hasattr(optimizer, "optim"):  # ZeroRedundancyOptimizer's own has been measured.
            self.silent.add(reporter.id_of(Kind.update, type(optimizer).__name__))

    def _readings(self, optimizer: Optimizer) -> Iterator[tuple[Any, ...]]:
        masters = self._masters()
        for group in optimizer.param_groups:
            for master in group["params"]:
                state = optimizer.state.get(master, {}) if id(master) in masters else {}
                variance = state.get("max_exp_avg_sq", state.get("exp_avg_sq"))
                arrays = master, master.grad, state.get("exp_avg"), variance
                if not all(isinstance(each, Tensor) for each in arrays):
                    continue
                if (settings := _adam_settings(group, state)) is None:
                    continue
                for piece, where, part in masters[id(master)]:
                    if not self._reports(piece.name):
                        continue
                    update_id = self._reporter.id_of(Kind.update, piece.name, where)
                    if (views := _in_one_order(arrays, part)) is None:
                        self._reporter.skip(update_id, "its optimizer's state has another form")
                    elif views[0].numel() > 0:
                        yield update_id, views, *settings

    def obstacles(self) -> Obstacles | None:
        """At the vote, in the steps in which it looks."""
        if self._steps == 0 or self._steps % _REVIEW_EVERY:
            return None
        holders = self._holders()
        trained = [
            (self._reporter.id_of(Kind.grad, piece.name, where), piece)
            for piece, where in self._placed
            if piece.parameter.requires_grad
        ]
        idle = self._updates.all_rates_zero()
        unheld: dict[int, int] = {}
        zero_rate, indirect = [], []
        for grad_id, piece in trained:
            if grad_id == SHED:
                continue
            found = piece.optimized()
            if found is None or found[0] is not piece.parameter:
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

    def _holders(self) -> dict[int, tuple[bool, bool]]:
        """By a parameter's id: whether its rate may be above zero, and whether it has a master."""
        holders: dict[int, tuple[bool, bool]] = {}
        masters = self._masters()
        ours = others = False
        for optimizer in {*self._seen, *self._updates.active()}:
            parameters = parameters_of(optimizer)
            if not any(id(parameter) in masters for parameter in parameters):
                others |= bool(parameters) and id(optimizer) in self._busy
                continue
            ours = True
            keys = " ".join(map(str, next(iter(optimizer.state.values()), ())))
            has_master = any(word in keys for word in _REMAINDERS) or bool(
                getattr(optimizer, "master_weights", False)
            )
            for group in optimizer.param_groups:
                entry = rate_of(group) != 0, has_master
                for parameter in group["params"]:
                    holders[id(parameter)] = max(holders.get(id(parameter), entry), entry)
        if ours and others:
            self._updates.note_rival()
        self._busy.clear()
        return holders

    def close(self) -> None:
        self._placed, self._by_master = (), None
