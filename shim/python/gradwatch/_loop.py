"""Finds where a step ends in a loop that does not say: at the first use of its gradients."""

import collections
import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.optim import Optimizer

from gradwatch._adapter import AdaptedWatch
from gradwatch._model import devices, tampering
from gradwatch._model.tensors import local, parameters_of

# All gradients are compared in the first steps and now and then, and a few in the others.
_FIRST_STEPS = 20
_EVERY = 100


class _Flag:
    """It is raised on the device, and read without waiting, so the host may hear a step later."""

    def __init__(self, watch: AdaptedWatch) -> None:
        self.on_device = watch._session.vote.new_ballot()[0].zero_()
        self._on_host = devices.host_mirror(self.on_device.clone())

    def raise_if(self, condition: Tensor) -> None:
        self.on_device.masked_fill_(condition.to(self.on_device.device, non_blocking=True), 1)
        self._on_host.copy_(self.on_device, non_blocking=True)

    def __bool__(self) -> bool:
        return bool(self._on_host)


class Loop:
    def __init__(self, watch: AdaptedWatch, optimizers: Sequence[Optimizer]) -> None:
        self.watch = watch
        self.steps = 0
        self.is_open = False  # Whether a backward pass has come since the last step.
        self._versions: list[int] = []
        self._peaks: Tensor | None = None
        self._clipped: list[int] = []  # The gradients' versions, until they are applied.
        self._hooks = tampering.HookChanges()
        self._changed, self._dropped_bad = _Flag(watch), _Flag(watch)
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
        self._hooks.follow(self._parameters)

    def has(self, parameters: Iterable[Any]) -> bool:
        return not self._ids.isdisjoint(map(id, parameters))

    def is_within(self, parameters: Iterable[Any]) -> bool:
        return self._ids <= set(map(id, parameters))

    def gradients(self) -> list[Tensor]:
        return [grad for each in self._parameters if (grad := each.grad) is not None]

    def versions(self) -> list[int]:
        return tampering.versions(self.gradients())

    def forget(self) -> None:
        """The gradients so far have been cleared."""
        self.is_open, self.watch._loss, self._parts = False, None, None

    def drop(self) -> None:
        """They are about to be cleared, unused. Other ranks may not do so, so this is no step."""
        if (found := tampering.peaks(self.gradients())) is not None:
            self._dropped_bad.raise_if(~found.isfinite().all())
        self.forget()
        self._tell_of_dropping()

    def _tell_of_dropping(self) -> None:
        session = self.watch._session
        if self._dropped_bad and session.updates.scaler is None:
            session.note_unwatched(
                "the script throws away gradients that are not finite, and those steps are neither "
                "counted nor traced (write a Watch of your own)"
            )

    def note_clipping(self) -> None:
        self._clipped = self.versions()

    @property
    def holds_clipped_gradients(self) -> bool:
        return bool(self._clipped) and self._clipped == self.versions()

    @contextlib.contextmanager
    def measured(self) -> Iterator[None]:
        """Around a clipping call with no limit, which only multiplies the gradients by 1."""
        untouched = self.versions() == self._versions
        yield
        if untouched:
            self._versions = self.versions()

    def count_update(self, optimizer: Optimizer) -> int:
        """Returns how many it has made, with gradients, since the last backward pass."""
        self._clipped = []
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
        self.is_open, self._clipped = True, []
        self._updates.clear()
        if self._compares_all:
            self._follow_parameters()
        if not self._is_tampered:
            gradients = self.gradients()
            self._versions = tampering.versions(gradients)
            self._peaks = tampering.peaks(gradients, self._compares_all)

    @property
    def _compares_all(self) -> bool:
        return self.steps < _FIRST_STEPS or self.steps % _EVERY == 0

    def end_step(self) -> None:
        """Before the gradients are unscaled, clipped or used."""
        if not self.is_open or devices.capturing():
            return
        self.is_open, self._parts = False, None
        self._check()
        self._tell_of_dropping()
        self.steps += 1
        self._hooks.compares = self._compares_all
        self.watch._end_step(None)
        self.watch._drop_gradients_if_skipping()

    def _check(self) -> None:
        session = self.watch._session
        if not self._is_tampered:
            gradients = self.gradients()
            now = tampering.peaks(gradients, self._compares_all)
            if tampering.versions(gradients) != self._versions:
                self._changed.raise_if(torch.ones_like(self._changed.on_device, dtype=torch.bool))
            elif self._peaks is not None and now is not None:
                self._changed.raise_if(tampering.differ(self._peaks, now))
            if self._hooks.found is not None:
                self._changed.raise_if(self._hooks.found)
        session.doubt_next_step(self._changed.on_device != 0)
        if self._changed and not self._is_tampered:
            self._is_tampered = True
            session.note_unwatched(
                "the script changes its gradients by hand, perhaps to clip them, so the norm is "
                "not known (use clip_grad_norm_, or a Watch of your own)"
            )
