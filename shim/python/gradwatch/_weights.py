"""Observes what belongs to the parameters: their gradients, their values and optimizer state."""

import dataclasses
import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from gradwatch._core import Kind
from gradwatch._fallback import Scale, scale_of_each
from gradwatch._hooks import Hooks
from gradwatch._layout import Placement
from gradwatch._options import Options
from gradwatch._pieces import Piece
from gradwatch._reporter import Reporter
from gradwatch._tensors import local, parameters_of
from gradwatch._updates import Updates


class OwnGradients:
    """Reads each rank's own gradient as it is accumulated, before it is reduced."""

    def __init__(
        self,
        options: Options,
        pieces: Sequence[Piece],
        reporter: Reporter,
        updates: Updates,
        hooks: Hooks,
    ) -> None:
        self._options = options
        self._reporter = reporter
        self._updates = updates
        self.begin_step(0)
        for piece in pieces:
            parameter = piece.parameter
            wanted = options.every[Kind.local_grad] and options.reports(piece.name)
            lazy = torch.nn.parameter.is_lazy(parameter)
            if wanted and piece.shows_own_grad and parameter.requires_grad and not lazy:
                grad_id = reporter.id_of(Kind.local_grad, piece.name)
                hook = functools.partial(self._after_accumulation, grad_id, piece)
                hooks.keep(parameter.register_post_accumulate_grad_hook(hook))

    def begin_step(self, sequence: int) -> None:
        self._due = self._options.due(Kind.local_grad, sequence)

    def _after_accumulation(self, grad_id: int, piece: Piece, parameter: Tensor) -> None:
        # Under no_sync the sum is still growing, and only its last value is kept.
        if torch.compiler.is_compiling():
            return
        if self._due and (piece.ddp is None or piece.ddp.require_backward_grad_sync):
            self._reporter.observe(grad_id, parameter.grad, self._updates.loss_scale())


class Weights:
    """Stages the tensors that are read when a step ends."""

    def __init__(
        self,
        options: Options,
        pieces: list[Piece],
        placements: list[Placement],
        reporter: Reporter,
        updates: Updates,
    ) -> None:
        self._options = options
        self._pieces = pieces
        self._reporter = reporter
        self._updates = updates
        self._placed = list(zip(pieces, placements, strict=True))
        self._reported = [(p, where) for p, where in self._placed if options.reports(p.name)]
        self._quiet = {i for i, piece in enumerate(pieces) if not options.reports(piece.name)}
        self._grad_ids = [reporter.id_of(Kind.grad, p.name, where) for p, where in self._placed]
        self._param_ids = [reporter.id_of(Kind.param, p.name, where) for p, where in self._reported]

    def stage_gradients(
        self, gradients: list[Tensor | None], scales: Scale | list[Scale], sequence: int
    ) -> None:
        """All of them, since the vote needs them; filters only keep some from being sent."""
        collector, ids = self._reporter.collector, self._grad_ids
        quiet = not self._options.due(Kind.grad, sequence)
        if isinstance(scales, list) or self._quiet:
            each = scale_of_each(scales, len(ids))
            left_out = [
                i
                for i, scale in enumerate(each)
                if collector.stage([ids[i]], [gradients[i]], scale, quiet or i in self._quiet)
            ]
        else:
            left_out = collector.stage(ids, gradients, scales, quiet)
        for i in left_out:
            if gradients[i] is not None:
                raise TypeError(f"the gradient of {self._pieces[i].name} cannot be read")
        collector.expect([ids[i] for i in left_out if self._pieces[i].parameter.requires_grad])

    def stage_parameters(self) -> None:
        values = [piece.value() for piece, _ in self._reported]
        self._reporter.collector.stage(self._param_ids, values, None)

    def stage_optimizer_state(self) -> None:
        reporter = self._reporter
        seen: set[int] = set()
        for piece, placement in self._reported:
            if id(piece.parameter) in seen:
                continue  # FSDP1's flat parameter: its state goes by its first piece's name.
            seen.add(id(piece.parameter))
            for key, state in self._updates.state_of(piece.parameter).items():
                # State of another shape (a factored moment, a shard of its own) is no copy.
                value = piece.value()
                same = value is not None and local(state).shape == value.shape
                where = placement if same else dataclasses.replace(reporter.own, scattered=True)
                state_id = reporter.id_of(Kind.optimizer_state, f"{piece.name}.{key}", where)
                reporter.collector.stage([state_id], [state], None)

    def observe_clipped(self, optimizer: torch.optim.Optimizer) -> None:
        """From the optimizer's pre-hook. A fused optimizer is handed the scale to divide by."""
        owned = {id(parameter) for parameter in parameters_of(optimizer)}
        scale = getattr(optimizer, "grad_scale", None)
        for piece, placement in self._reported:
            if id(piece.parameter) in owned:
                grad_id = self._reporter.id_of(Kind.clipped_grad, piece.name, placement)
                self._reporter.observe(grad_id, piece.grad(), scale)
