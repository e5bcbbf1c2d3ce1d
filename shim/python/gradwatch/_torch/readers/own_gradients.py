"""Reads each rank's own gradients, after they are accumulated and before they are reduced."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradwatch import _core
from gradwatch._core import Kind, on_error
from gradwatch._torch import private
from gradwatch._torch.patches import Patches
from gradwatch._torch.readers.reader import Reader


class OwnGradients(Reader):
    """With one rank, its own gradient is the job's gradient, so this reader reads nothing."""

    what = "this rank's own gradients"

    def start(self) -> None:
        job = self.job
        self._pieces = job.pieces  # So that no id is used again.
        self._hooked = self._trained()
        self._is_first = True
        self._due = self.rank.sends(Kind.local_grad)
        self.patches.on_close(functools.partial(setattr, self, "_due", False))
        # For each DDP: the bodies of its parameters' hooks, and those hooks.
        self._under_ddp: dict[Any, tuple[_core.BucketedGradients, Patches]] = {}
        for piece in job.pieces if job.options.every[Kind.local_grad] and not job.alone else ():
            if not piece.shows_own_grad or not piece.parameter.requires_grad:
                continue
            reported = job.options.reports(piece.name)
            grad_id = self.rank.id_of(Kind.local_grad, piece.name) if reported else None
            if piece.ddp is not None:
                bodies, hooks = self._under_ddp.get(piece.ddp) or self._add(piece.ddp)
                self._hook(
                    hooks,
                    piece.parameter,
                    piece.ddp,
                    functools.partial(bodies.after_gradient, grad_id),
                )
                bodies.hooks += 1
            elif grad_id is not None:
                self._hook(
                    self.patches, piece.parameter, None, functools.partial(self._read, grad_id)
                )

    def _add(self, ddp: Any) -> tuple[_core.BucketedGradients, Patches]:
        bodies = _core.BucketedGradients(
            self.rank, ddp, self.job.updates.loss_scale, self.fail, private
        )
        self._under_ddp[ddp] = bodies, Patches(self.fail)
        self.patches.on_close(self._under_ddp[ddp][1].close)
        self.patches.on_close(self._under_ddp.clear)
        return self._under_ddp[ddp]

    def _hook(
        self, owner: Patches, parameter: Tensor, ddp: Any, body: Callable[[Tensor], None]
    ) -> None:
        def hook(parameter: Tensor) -> None:
            # Under no_sync the sum is still growing, and only its last value is kept.
            if (
                not torch.compiler.is_compiling()
                and self._due
                and (ddp is None or ddp.require_backward_grad_sync)
            ):
                body(parameter)

        owner.keep(parameter.register_post_accumulate_grad_hook(hook))

    def _read(self, grad_id: int, parameter: Tensor) -> None:
        with on_error(self.fail):
            self.rank.observe(grad_id, parameter.grad, self.job.updates.loss_scale())

    def _trained(self) -> list[tuple[str, int]]:
        return [
            (each.name, id(each.parameter))
            for each in self.job.pieces
            if each.parameter.requires_grad
        ]

    def place(self) -> None:
        if self._trained() != self._hooked:
            self.before_vote()
            self.patches.close()
            self.start()

    def begin_step(self) -> None:
        self._due = self.rank.sends(Kind.local_grad)
        for ddp, (bodies, hooks) in self._under_ddp.items():
            early = getattr(ddp, "mixed_precision", None) is not None or (
                self._is_first and ddp.static_graph
            )
            if (last := bodies.begin_step(early)) is not None:
                hooks.close()
                self._hook(hooks, last, ddp, bodies.after_last_gradient)
        self._is_first = False

    def before_vote(self) -> None:
        for bodies, _ in self._under_ddp.values():
            bodies.flush()

    before_close = before_vote
