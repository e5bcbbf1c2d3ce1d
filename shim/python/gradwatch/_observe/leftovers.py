"""Now and then, reads what a few gradients hold when a backward pass begins.

Some loops clear gradients between the forward and the backward pass, and a GAN's after another
network's backward pass. So each pass of the step is looked at, and the smallest reading stands.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from gradwatch._core import Kind
from gradwatch._model.layout import Placement
from gradwatch._model.pieces import Piece
from gradwatch._model.tensors import local, parameters_of
from gradwatch._model.updates import Updates
from gradwatch._observe.optimizers import Optimizers
from gradwatch._observe.reporter import Reporter

# zero_grad works on a whole optimizer or module, so a few tensors speak for all.
_WITNESSES = 16


def _gradient_of(parameter: Tensor) -> Tensor | None:
    # FSDP1 puts its shard aside for the length of a backward pass.
    return (
        parameter.grad if parameter.grad is not None else vars(parameter).get("_saved_grad_shard")
    )


class Leftovers:
    def __init__(
        self,
        placed: Sequence[tuple[Piece, Placement]],
        reporter: Reporter,
        updates: Updates,
        optimizers: Optimizers,
    ) -> None:
        self._reporter = reporter
        self._updates = updates
        self._optimizers = optimizers
        trained = [each for each in placed if each[0].parameter.requires_grad]
        run = max(1, -(-len(trained) // _WITNESSES))
        self._witnesses = [
            min(trained[start : start + run], key=lambda each: each[0].parameter.numel() or 1e18)
            for start in range(0, len(trained), run)
        ]
        self._nothing = torch.empty(0, device=reporter.device)
        self._steps_seen = updates.steps_seen  # When the last backward pass began.
        self._due = self._has_looked = False
        # With several optimizers, a step may train only one network and leave the other's
        # gradients. These witnesses have been clear in some pass since the last look.
        self._cleared: set[int] | None = set()

    def begin_step(self) -> None:
        self._due = self._reporter.collector.sends(Kind.leftover_grad)
        if self._has_looked and self._cleared:
            self._cleared.clear()
        self._has_looked = False

    def before_backward(self) -> None:
        """With no update since the last backward pass, the loop is adding up on purpose."""
        if not torch.autograd._is_checkpoint_valid():
            return  # This is `autograd.grad`, which adds to no gradient.
        before, self._steps_seen = self._steps_seen, self._updates.steps_seen
        if before == self._steps_seen:
            return
        if self._cleared is not None:
            self._cleared.update(
                id(piece) for piece, _ in self._witnesses if _gradient_of(piece.parameter) is None
            )
        if self._due:
            self._look()

    def _look(self) -> None:
        reporter, optimizers = self._reporter, self._optimizers.ours()
        self._has_looked = True
        self._cleared = (self._cleared or set()) if len(optimizers) > 1 else None
        # Nothing clears the gradient of a weight that no optimizer holds, and nothing applies it.
        held = {id(parameter) for each in optimizers for parameter in parameters_of(each)}
        found = {}
        for piece, where in self._witnesses:
            if not held or id(piece.parameter) in held:
                cleared = id(piece) in (self._cleared or ())
                grad = None if cleared else _gradient_of(piece.parameter)
                leftover_id = reporter.id_of(Kind.leftover_grad, piece.name, where)
                found[leftover_id] = self._nothing if grad is None else local(grad)
        reporter.observe_many(found, None, reporter.stream())
