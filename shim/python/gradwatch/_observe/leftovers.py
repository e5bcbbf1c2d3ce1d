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
from gradwatch._model.tensors import local
from gradwatch._model.updates import Updates
from gradwatch._observe.reporter import Reporter

# zero_grad works on a whole optimizer or module, so a few tensors speak for all.
_WITNESSES = 16


def _gradient_of(parameter: Tensor) -> Tensor | None:
    # FSDP1 puts its shard aside for the length of a backward pass.
    return parameter.grad if parameter.grad is not None else vars(parameter).get("_saved_grad_shard")


class Leftovers:
    def __init__(
        self, placed: Sequence[tuple[Piece, Placement]], reporter: Reporter, updates: Updates
    ) -> None:
        self._reporter = reporter
        self._updates = updates
        trained = [each for each in placed if each[0].parameter.requires_grad]
        run = max(1, -(-len(trained) // _WITNESSES))
        self._witnesses = [
            min(trained[start : start + run], key=lambda each: each[0].parameter.numel() or 1e18)
            for start in range(0, len(trained), run)
        ]
        self._nothing = torch.empty(0, device=reporter.device)
        self._steps_seen = updates.steps_seen
        self._due = False

    def begin_step(self) -> None:
        self._steps_seen = self._updates.steps_seen
        self._due = self._reporter.collector.sends(Kind.leftover_grad)

    def before_backward(self) -> None:
        """Never raises. With no update since the last step, the loop is adding up on purpose."""
        if not self._due or self._updates.steps_seen == self._steps_seen:
            return
        reporter = self._reporter
        try:
            found = {
                reporter.id_of(Kind.leftover_grad, piece.name, where): _gradient_of(piece.parameter)
                for piece, where in self._witnesses
            }
            self._due = any(grad is not None for grad in found.values())
            held = {i: self._nothing if grad is None else local(grad) for i, grad in found.items()}
            reporter.observe_many(held, None, reporter.stream())
        except Exception as error:
            reporter.fail(error)
