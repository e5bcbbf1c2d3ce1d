"""Finds where a step ends in a loop that does not say: at the first use of its gradients."""

import collections
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.optim import Optimizer

from gradwatch._adapter import AdaptedWatch
from gradwatch._model import devices
from gradwatch._model.tensors import local, parameters_of

# Code that goes through `.data` leaves no trace but in the values. All of those are compared in the
# first steps and now and then, and a few in the others.
_FIRST_STEPS = 20
_EVERY = 100
_WITNESSES = 3
_SMALL = 1 << 16  # Elements.


class Loop:
    def __init__(self, watch: AdaptedWatch, optimizers: Sequence[Optimizer]) -> None:
        self.watch = watch
        self.steps = 0
        self.is_open = False  # Whether a backward pass has come since the last step.
        self._versions: list[int] = []
        self._norms: Tensor | None = None
        self._seen = devices.host_mirror(watch._session.vote.new_ballot()[0].zero_())
        self._is_tampered = False
        self._parts: Tensor | None = None  # The sum of the latest losses.
        self._updates: collections.Counter[int] = collections.Counter()  # Since a backward pass.
        self.set_optimizers(optimizers)

    def set_optimizers(self, optimizers: Sequence[Optimizer]) -> None:
        self.optimizers = list(optimizers)
        self.watch._follow(self.optimizers)
        self._follow_parameters()

    def _follow_parameters(self) -> None:
        self._parameters = [each for one in self.optimizers for each in parameters_of(one)]
        self._ids = set(map(id, self._parameters))

    def has(self, parameters: Iterable[Any]) -> bool:
        return not self._ids.isdisjoint(map(id, parameters))

    def gradients(self) -> list[Tensor]:
        return [each.grad for each in self._parameters if each.grad is not None]

    def versions(self) -> list[int]:
        return [each._version for each in self.gradients()]

    def forget(self) -> None:
        """The gradients so far have been cleared."""
        self.is_open, self.watch._loss, self._parts = False, None, None

    def count_update(self, optimizer: Optimizer) -> int:
        """Returns how many it has made, with gradients, since the last backward pass."""
        if any(each.grad is not None for each in parameters_of(optimizer)):
            self._updates[id(optimizer)] += 1
        return self._updates[id(optimizer)]

    def _add_loss(self, loss: Tensor) -> None:
        """A chunked loss runs a pass for each chunk, and then one for their sum, which a custom
        function ties to the model. That sum must not count again."""
        value = local(loss.detach()).float().mean()
        if not isinstance(loss.grad_fn, BackwardCFunction):
            self._parts = value if self._parts is None else self._parts + value
        elif self._parts is not None:
            value, self._parts = value.masked_fill(value.isclose(self._parts, 1e-3), 0), None
        self.watch.add_loss(value)

    def after_backward(self, loss: Tensor | None) -> None:
        if loss is not None:
            self._add_loss(loss)
        self.is_open = True
        self._updates.clear()
        if self.steps % _EVERY == 0:
            self._follow_parameters()
        if not self._is_tampered:
            self._versions, self._norms = self.versions(), self._witness()

    @torch.no_grad()
    def _witness(self) -> Tensor | None:
        dense = [
            values
            for each in self.gradients()
            if not each.is_sparse and (values := local(each)).numel() > 0
        ]
        if self.steps >= _FIRST_STEPS and self.steps % _EVERY != 0:
            # The last layers have the largest gradients, which a clamp meets first.
            dense = [each[(0,) * (each.numel() > _SMALL)] for each in dense[-_WITNESSES:]]
        norms = torch._foreach_norm(dense, float("inf")) if dense else []
        return (
            torch.stack([each.to(norms[0].device, torch.float32) for each in norms])
            if norms
            else None
        )

    def end_step(self) -> None:
        """Before the gradients are unscaled, clipped or used."""
        if not self.is_open or devices.capturing():
            return
        self.is_open, self._parts = False, None
        self._check()
        self.steps += 1
        self.watch._end_step(None)
        self.watch._drop_gradients_if_skipping()

    def _check(self) -> None:
        """It never waits for the device, so a change there is told of a step later."""
        session = self.watch._session
        known = self._is_tampered or self.versions() != self._versions
        if known:
            session.doubt_next_step(torch.ones((), dtype=torch.bool, device=session.group.device))
        elif self._norms is not None and (now := self._witness()) is not None:
            changed = ~now.isclose(self._norms, rtol=0, atol=0, equal_nan=True).all()
            known = bool(self._seen.copy_(changed, non_blocking=True))
            session.doubt_next_step(changed)
        if known and not self._is_tampered:
            self._is_tampered = True
            session.note_unwatched(
                "the script changes its gradients by hand, perhaps to clip them, so the norm is "
                "not known (use clip_grad_norm_, or a Watch of your own)"
            )
