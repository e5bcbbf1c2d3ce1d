"""Observes what belongs to the parameters: their gradients, their values and optimizer state."""

import dataclasses
from collections.abc import Iterator

import torch
from torch import Tensor

from gradwatch._core import SHED, Kind
from gradwatch._model.devices import CPU
from gradwatch._model.layout import Placement
from gradwatch._model.pieces import Piece
from gradwatch._model.tensors import Scale, lies_ready, local, parameters_of
from gradwatch._model.updates import Updates
from gradwatch._observe.reporter import Reporter
from gradwatch._options import Options
from gradwatch._vote.fallback import Held, scale_of_each
from gradwatch._vote.tally import calls_for_weights

# Of a gradient's elements: their number, how many are near zero, their sum, that of their squares.
Sums = tuple[float, float, float, float]

_SPARE_ROWS = 64  # For one parameter's optimizer state.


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
        self._pieces = pieces
        self._reporter = reporter
        self._updates = updates
        self._placed = list(zip(pieces, placements, strict=True))
        self._reported = [(p, where) for p, where in self._placed if options.reports(p.name)]
        self._quiet = {i for i, piece in enumerate(pieces) if not options.reports(piece.name)}
        self._grad_ids = [reporter.id_of(Kind.grad, p.name, where) for p, where in self._placed]
        self._param_ids = [
            reporter.id_of(Kind.param, p.name, where, not p.parameter.requires_grad)
            for p, where in self._reported
        ]
        self._shed = [i for i, grad_id in enumerate(self._grad_ids) if grad_id == SHED]
        self._positions = {id(piece.parameter): i for i, piece in enumerate(pieces)}
        self._consumed: set[int] = set()  # Gradients that were read in this step's backward pass.
        self._state_left: list[tuple[Piece, Placement]] = []  # For which the last step had no room.
        # Those to read on a bad step. The device decides that for its own, at no cost to the host.
        self._on_device: dict[int, Piece] = {}
        self._offloaded: dict[int, Piece] = {}
        for param_id, (piece, _) in zip(self._param_ids, self._reported, strict=True):
            value = piece.value()
            if value is not None and not lies_ready(value):
                continue
            if value is None or value.device == reporter.device:
                self._on_device[param_id] = piece
            elif piece.parameter.requires_grad:
                self._offloaded[param_id] = piece

    def stage_gradients(
        self, gradients: list[Tensor | None], scales: Scale | list[Scale]
    ) -> list[Held]:
        """All of them, since the vote needs them; filters only keep some from being sent.

        Returns those that the kernels cannot read.
        """
        collector, ids = self._reporter.collector, self._grad_ids
        each = scale_of_each(scales, len(ids))
        consumed, self._consumed = self._consumed, set()
        if consumed:
            gradients = [None if i in consumed else grad for i, grad in enumerate(gradients)]
        if isinstance(scales, list) or self._quiet:
            left_out = [
                i
                for i, scale in enumerate(each)
                if collector.stage([ids[i]], [gradients[i]], scale, i in self._quiet)
            ]
        else:
            left_out = collector.stage(ids, gradients, scales)
        collector.expect([ids[i] for i in left_out if self._pieces[i].parameter.requires_grad])
        unread = [i for i in left_out if gradients[i] is not None]
        for i in unread:
            self._reporter.left_out(ids[i], gradients[i])
        return [(gradients[i], self._placed[i][1].copies, each[i]) for i in {*unread, *self._shed}]

    def read_before_update(self, parameters: list[Tensor]) -> bool:
        """For an optimizer that steps in the backward pass. False if it has missed any gradient."""
        positions = [self._positions[id(p)] for p in parameters if id(p) in self._positions]
        own = {
            self._grad_ids[i]: grad
            for i in positions
            if (grad := self._pieces[i].grad()) is not None
        }
        self._consumed.update(positions)
        reporter = self._reporter
        scale = self._updates.loss_scale()
        unread = reporter.collector.observe_many(
            list(own), list(own.values()), scale, reporter.stream()
        )
        return not unread and SHED not in own

    def read_gradients(self) -> list[Sums | None]:
        """What the vote found in each piece's gradient, unscaled. Waits for the device."""
        sums = self._reporter.collector.read_gradients(self._reporter.stream())
        return [sums.get(grad_id) for grad_id in self._grad_ids]

    def stage_parameters(self) -> None:
        self._reporter.stage(self._param_ids, [piece.value() for piece, _ in self._reported])

    def stage_parameters_if_called_for(self, tally: Tensor) -> None:
        chosen = self._on_device
        # A job that offloads its weights is about to wait for the device anyway, to update them.
        if self._offloaded or self._reporter.device == CPU:
            if not calls_for_weights(tally):
                return
            chosen = chosen | self._offloaded
        self._reporter.collector.stage(list(chosen), [p.value() for p in chosen.values()], None)

    def stage_optimizer_state(self, due: bool) -> None:
        """What has no room in this step is read in the next ones."""
        reporter = self._reporter
        seen: set[int] = set()
        wanted, self._state_left = self._state_left or (self._reported if due else []), []
        for number, (piece, placement) in enumerate(wanted):
            if reporter.collector.room() < len(self._param_ids) + _SPARE_ROWS:
                self._state_left = wanted[number:]
                break
            for state_id, state in self._state_of(piece, placement, seen):
                if getattr(state, "is_paged", False):  # bitsandbytes'.
                    reporter.skip(state_id, "it is paged, and reading it would move it")
                else:
                    reporter.stage([state_id], [state])

    def _state_of(
        self, piece: Piece, placement: Placement, seen: set[int]
    ) -> Iterator[tuple[int, Tensor]]:
        if id(piece.parameter) in seen:
            return  # FSDP1's flat parameter: its state goes by its first piece's name.
        seen.add(id(piece.parameter))
        reporter = self._reporter
        for key, state in self._updates.state_of(piece.parameter).items():
            # State of another shape (a factored moment, a shard of its own) is no copy.
            value = piece.value()
            same = value is not None and local(state).shape == value.shape
            where = placement if same else dataclasses.replace(reporter.own, scattered=True)
            yield reporter.id_of(Kind.optimizer_state, f"{piece.name}.{key}", where), state

    def as_saved(self, with_state: bool) -> dict[int, Tensor | None]:
        """What a checkpoint holds, by id."""
        values = (piece.value() for piece, _ in self._reported)
        found = dict(zip(self._param_ids, values, strict=True))
        seen: set[int] = set()
        for piece, placement in self._reported if with_state else ():
            for state_id, state in self._state_of(piece, placement, seen):
                if not getattr(state, "is_paged", False):
                    found[state_id] = state
        return found

    def observe_clipped(self, optimizer: torch.optim.Optimizer) -> None:
        """From the optimizer's pre-hook. A fused optimizer is handed the scale to divide by."""
        owned = {id(parameter) for parameter in parameters_of(optimizer)}
        scale = getattr(optimizer, "grad_scale", None)
        gradients = {
            self._reporter.id_of(Kind.clipped_grad, piece.name, placement): gradient
            for piece, placement in self._reported
            if id(piece.parameter) in owned and (gradient := piece.grad()) is not None
        }
        self._reporter.observe_many(gradients, scale, self._reporter.stream())
