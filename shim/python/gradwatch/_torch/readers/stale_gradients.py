"""Now and then, reads what a few gradients hold when a backward pass begins.

Some loops clear gradients between the forward and the backward pass, and a GAN's after another
network's backward pass. So each pass of the step is looked at, and the smallest reading stands.
"""

import torch
from torch import Tensor

from gradwatch._core import Kind
from gradwatch._torch import private
from gradwatch._torch.model.layout import Placement
from gradwatch._torch.model.pieces import Piece
from gradwatch._torch.model.tensors import local, parameters_of
from gradwatch._torch.readers.reader import Reader

# zero_grad works on a whole optimizer or module, so a few tensors speak for all.
_WITNESSES = 16


def _gradient_of(parameter: Tensor) -> Tensor | None:
    # FSDP1 puts its shard aside for the length of a backward pass.
    return vars(parameter).get(private.SAVED_SHARD) if parameter.grad is None else parameter.grad


class StaleGradients(Reader):
    what = "leftover gradients"

    def start(self) -> None:
        self._witnesses: list[tuple[Piece, Placement]] = []
        self._nothing = torch.empty(0, device=self.job.device)
        self._updates = self.job.loop.updates  # When the last backward pass began.
        self._has_looked = False
        # With several optimizers, a step may train only one network and leave the other's
        # gradients. These witnesses have been clear in some pass since the last look.
        self._cleared: set[int] | None = set()

    def place(self) -> None:
        self.start()
        trained = [each for each in self.job.reported if each[0].is_trained()]
        run = max(1, -(-len(trained) // _WITNESSES))
        self._witnesses = [
            min(trained[start : start + run], key=lambda each: each[0].parameter.numel() or 1e18)
            for start in range(0, len(trained), run)
        ]
        for optimizer in self.job.optimizers()[:_WITNESSES]:
            held = set(map(id, parameters_of(optimizer)))
            if held.isdisjoint(id(piece.parameter) for piece, _ in self._witnesses):
                self._witnesses += [each for each in trained if id(each[0].parameter) in held][:1]

    def begin_step(self) -> None:
        if self._has_looked and self._cleared:
            self._cleared.clear()
        self._has_looked = False

    def before_backward(self) -> None:
        """With no update since the last backward pass, the loop is adding up on purpose."""
        if not private.accumulates() or self._updates == self.job.loop.updates:
            return
        self._updates = self.job.loop.updates
        if self._cleared is not None:
            self._cleared |= {
                id(each) for each, _ in self._witnesses if _gradient_of(each.parameter) is None
            }
        if self._witnesses and self.rank.sends(Kind.leftover_grad):
            self._look()

    def _look(self) -> None:
        optimizers = self.job.optimizers()
        self._has_looked = True
        self._cleared = (self._cleared or set()) if len(optimizers) > 1 else None
        # Nothing clears the gradient of a weight that no optimizer holds, and nothing applies it.
        held = {id(parameter) for each in optimizers for parameter in parameters_of(each)}
        found = {}
        for piece, where in self._witnesses:
            if not held or id(piece.parameter) in held:
                grad = None if id(piece) in (self._cleared or ()) else _gradient_of(piece.parameter)
                leftover_id = self.rank.id_of(Kind.leftover_grad, piece.name, where)
                found[leftover_id] = self._nothing if grad is None else local(grad)
        self.rank.observe_many(found)
