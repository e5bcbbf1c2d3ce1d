"""Now and then, reads what Adam has just done to each weight."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradwatch._core import Kind
from gradwatch._torch import private
from gradwatch._torch.model.tensors import lies_ready, local, unwrapped
from gradwatch._torch.readers.reader import Reader


def _in_one_order(tensors: Sequence[Tensor], part: slice | None) -> list[Tensor]:
    """Views whose elements match one for one in memory, or none if that would take a copy."""
    tensors = [local(tensor) for tensor in tensors]
    if not tensors or not all(
        lies_ready(each) and each.shape == tensors[0].shape for each in tensors
    ):
        return []
    first = tensors[0]
    tensors = [unwrapped(each).detach().as_subclass(Tensor) for each in tensors]
    if not first.is_contiguous():
        order = sorted(range(first.dim()), key=first.stride, reverse=True)
        tensors = [each.permute(order) for each in tensors]
    if not all(each.is_contiguous() for each in tensors):
        return []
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


class AdamUpdates(Reader):
    """Hears every optimizer in the process, since the Watch may have been given none."""

    what = "updates"

    def start(self) -> None:
        self._silent: set[int] = set()  # Each stands for a class of optimizer that cannot be read.
        # By the id of what an optimizer updates: each reported piece's id, and its run of elements.
        self._parts: dict[int, list[tuple[int, slice | None]]] | None = None

    def place(self) -> None:
        self._parts = None

    def _id_of(self, optimizer: Optimizer) -> int:
        return self.rank.id_of(Kind.update, type(optimizer).__name__)

    def before_vote(self) -> None:
        if self.rank.sends(Kind.update):  # A compiled step runs no hook.
            unseen = (each for each in self.job.optimizers() if each not in self.job.updates.seen)
            self._silent |= {self._id_of(each) for each in unseen if each.state}
        if self._silent:
            self.rank.expect(list(self._silent))

    def after_update(self, optimizer: Optimizer) -> None:
        if not self.rank.sends(Kind.update) or not self.job.is_ours(optimizer):
            return
        # An optimizer that steps in the backward pass is a step ahead, and has often lost its
        # gradient.
        readings = self._readings(optimizer) if private.graph_task_id() == -1 else []
        if readings:
            unusual = [readings[i] for i in self.rank.observe_updates(readings)]
            ordered: list[Any] = [
                (i, _in_one_order(arrays, None), *rest) for i, arrays, *rest in unusual
            ]
            if self.rank.observe_updates(ordered):
                self.rank.note_unseen("some of Adam's updates", "its state has another form")
            if self._silent:
                self._silent.discard(self._id_of(optimizer))
        elif not hasattr(optimizer, "optim"):  # ZeroRedundancyOptimizer's own has been measured.
            self._silent.add(self._id_of(optimizer))

    def _readings(self, optimizer: Optimizer) -> list[tuple[Any, ...]]:
        if self._parts is None:
            reports, id_of = self.job.options.reports, self.rank.id_of
            self._parts = {
                key: [
                    (id_of(Kind.update, p.name, at), part)
                    for p, at, part in held
                    if reports(p.name)
                ]
                for key, held in self.job.masters.items()
            }
        readings, states = (
            [],
            dict(zip(map(id, optimizer.state), optimizer.state.values(), strict=True)),
        )
        for group in optimizer.param_groups:
            if (settings := _adam_settings(group)) is None:
                continue
            for master in group["params"]:
                state = states.get(id(master), {}) if id(master) in self._parts else {}
                variance = state.get("max_exp_avg_sq", state.get("exp_avg_sq"))
                arrays: list[Any] = [master, master.grad, state.get("exp_avg"), variance]
                steps = state.get("step", group.get("step"))
                if steps is None or not all(map(isinstance, arrays, [Tensor] * 4)):
                    continue
                if type(steps) is not Tensor or steps.dtype != torch.float32:
                    steps = _number(steps)
                for update_id, part in self._parts[id(master)]:
                    views = arrays if part is None else _in_one_order(arrays, part)
                    readings.append((update_id, views, *settings, steps))
        return readings
