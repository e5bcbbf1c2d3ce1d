"""Now and then, reads whether a step's earlier micro-batches have their gradients thrown away.

Some loops clear gradients on purpose. Sharpness-aware minimization has moved the weights with them,
an adversarial attack wanted its input's, and a loop that adds them up itself puts its sum back. So
they count as thrown away only if the weights stay, and the update gets the last pass's gradient.
The device works that out, so nothing waits for it.
"""

import dataclasses

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim import Optimizer

from gradwatch._core import Kind
from gradwatch._torch import private
from gradwatch._torch.model import devices
from gradwatch._torch.model.tensors import leaves, parameters_of_all, unseen_by_job
from gradwatch._torch.model.witnesses import is_one_run, sample_of, spread
from gradwatch._torch.readers.reader import Reader

_STEPS_BETWEEN_LOOKS = 100
_UPDATES_IN_LOOK = 6
_MOST_PASSES = 1024  # Of one update.
_GRADIENTS, _SAMPLES = 4, 64


@dataclasses.dataclass
class _Update:
    """The backward passes that lead up to one update."""

    witnesses: list[Tensor]
    weights: Tensor  # Their sums, after the first pass.
    updates: int  # The Loop's count.
    passes: int = 0
    gradient: Tensor | None = None  # A sample, as the last pass left it.
    discarded: Tensor | None = None


def _gradient_of(witnesses: list[Tensor]) -> Tensor:
    return torch.cat(
        [
            sample_of(each.grad, _SAMPLES)
            if each.grad is not None and is_one_run(each.grad)
            else each.new_zeros(min(each.numel(), _SAMPLES), dtype=torch.float32)
            for each in witnesses
        ]
    )


class Discards(Reader):
    what, sleeps = "the gradients of earlier micro-batches", True

    def start(self) -> None:
        self._weights: list[Tensor] = []
        self._update: _Update | None = None
        self._found: Tensor | None = None
        self._counts = 0, 0  # Of backward passes and updates, ten steps ago.
        self._next_look = self._left = 0
        self._has_reported = self._serves_input = False

    def every_tenth_step(self, number: int) -> None:
        job = self.job
        (passes, updates), self._counts = self._counts, (job.backward_passes, job.loop.updates)
        optimizers = job.updates.optimizers
        several = (job.backward_passes - passes) * len(optimizers) > job.loop.updates - updates + 1
        if number < self._next_look or not several or not job.options.every[Kind.leftover_grad]:
            return
        held = set(map(id, parameters_of_all(optimizers)))
        own = (each.parameter for each in job.pieces if each.shows_own_grad and each.is_trained())
        self._weights = [
            each
            for each in own
            if id(each) in held and is_one_run(each) and each.device == job.device
        ]
        self._next_look, self._left = number + _STEPS_BETWEEN_LOOKS, _UPDATES_IN_LOOK
        self._update, self._serves_input = None, False
        job.wake(self, bool(self._weights))

    def see_inputs(self, args: object, kwargs: object) -> None:
        self._serves_input |= any(each.requires_grad for _, each in leaves((args, kwargs)))

    def before_backward(self) -> None:
        if self._found is not None:
            self.rank.observe(self.rank.id_of(Kind.discarded_passes, "passes"), self._found)
            self._found, self._has_reported = None, True
        update = self._update
        if self._left == 0 or self._serves_input or devices.capturing():
            return self._sleep()
        if update is None or update.gradient is None or not private.accumulates():
            return
        if update.updates != self.job.loop.updates:  # Another optimizer has had its turn.
            self._update = None
        else:
            with unseen_by_job():
                is_gone = update.gradient.any() & ~_gradient_of(update.witnesses).any()
                is_gone &= (self._sums() == update.weights).all()
                so_far = 0.0 if update.discarded is None else update.discarded
                update.discarded = torch.where(is_gone, float(update.passes), so_far)

    def after_backward(self) -> None:
        with unseen_by_job():
            if self._update is None:
                with_gradient = [each for each in self._weights if is_one_run(each.grad)]
                witnesses = spread(with_gradient, _GRADIENTS)
                if not witnesses:
                    return self._sleep()
                self._update = _Update(witnesses, self._sums(), self.job.loop.updates)
            update = self._update
            update.gradient = _gradient_of(update.witnesses)
        update.passes += 1
        if update.passes > _MOST_PASSES:
            self._sleep()

    def before_update(self, optimizer: Optimizer) -> None:
        update, self._update = self._update, None
        if update is None or update.gradient is None:
            return
        self._left -= 1
        if update.discarded is None and not self._has_reported:
            return self._sleep()
        with unseen_by_job():
            used, last = (
                each / each.abs().max()
                for each in (_gradient_of(update.witnesses), update.gradient)
            )
            is_last = F.cosine_similarity(used, last, dim=0) > 0.999
            self._found = last.new_full((2,), update.passes)
            self._found[0] = is_last * (0 if update.discarded is None else update.discarded)

    def _sums(self) -> Tensor:
        return torch.stack([each.sum(dtype=torch.float32) for each in spread(self._weights)])

    def _sleep(self) -> None:
        self._update, self._weights = None, []
        self.job.wake(self, False)
