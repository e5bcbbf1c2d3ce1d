"""Reads the gradients for the vote, and the loss."""

from torch import Tensor
from torch.optim import Optimizer

from gradwatch._core import SHED, Kind, Read
from gradwatch._torch.model.devices import CPU
from gradwatch._torch.model.tensors import Scale, parameters_of
from gradwatch._torch.readers.reader import Reader
from gradwatch._torch.vote import fallback
from gradwatch._torch.vote.tally import saw_nonfinite

# Of a gradient's elements: their number, how many are near zero, their sum, that of their squares.
Sums = tuple[float, float, float, float]


class Gradients(Reader):
    """All of them, since the vote needs them; filters only keep some from being sent."""

    what = "gradients"

    def start(self) -> None:
        self._loss_id = self.rank.id_of(Kind.loss, "loss")
        self._consumed: set[int] = set()  # The positions of those that an update has taken.
        self._positions: dict[int, int] = {}

    def place(self) -> None:
        job = self.job
        self._ids = [self.rank.id_of(Kind.grad, piece.name, where) for piece, where in job.placed]
        self._shed = [i for i, grad_id in enumerate(self._ids) if grad_id == SHED]
        self._positions = {id(piece.parameter): i for i, piece in enumerate(job.pieces)}
        quiet = [not job.options.reports(piece.name) for piece in job.pieces]
        self._quiet = quiet if any(quiet) else []

    def cast(
        self,
        ballot: Tensor,
        gradients: list[Tensor | None],
        scales: Scale | list[Scale],
        loss: Tensor | None,
    ) -> None:
        """Has every reader stage its tensors, and fills `ballot` unless the rank goes off."""
        job, rank, ids = self.job, self.rank, self._ids
        if loss is not None and not loss.is_cpu and loss.device != job.device:
            loss = loss.detach().to(job.device)
        rank.stage([self._loss_id], [loss])
        if self._consumed:
            gradients = [None if i in self._consumed else each for i, each in enumerate(gradients)]
            self._consumed = set()
        left_out = rank.stage(ids, gradients, scales, self._quiet)
        rank.expect([ids[i] for i in left_out if job.pieces[i].is_trained()])
        job.tell("before_vote")
        rank.cast(ballot.data_ptr())
        if unread := {i for i in left_out if gradients[i] is not None}.union(self._shed):
            each = fallback.scale_of_each(scales, len(ids))
            fallback.add(ballot, [(gradients[i], job.placed[i][1].copies, each[i]) for i in unread])

    def read_before_update(self, optimizer: Optimizer) -> bool:
        """For an optimizer that steps in the backward pass. False if it has missed any gradient."""
        positions = [
            i
            for each in parameters_of(optimizer)
            if (i := self._positions.get(id(each))) is not None
        ]
        self._consumed.update(positions)
        own = {
            self._ids[i]: grad for i in positions if (grad := self.job.pieces[i].grad()) is not None
        }
        return bool(self._positions) and self.rank.observe_many(own, self.job.updates.loss_scale())

    def sums(self) -> list[Sums | None]:
        """What the vote found in each piece's gradient, unscaled. Waits for the device."""
        return list(map(self.rank.read_gradients().get, self._ids))


class UsedGradients(Reader):
    """A loop that is followed may repair bad gradients between their reading and their use."""

    what = "repaired gradients"

    def place(self) -> None:
        self._ids: list[int] = []

    def after_vote(self, tally: Tensor) -> None:
        job, kind = self.job, Kind.used_grad
        if job.loop.ends_step is None or job.updates.guarded or self.rank.at_vote(kind) is Read.no:
            return
        if job.loop.is_late:  # They may have been cleared.
            return
        if job.is_placed and (job.device != CPU or saw_nonfinite(tally)):  # A GPU decides itself.
            self._ids = self._ids or [self.rank.id_of(kind, p.name, at) for p, at in job.placed]
            self.rank.stage(self._ids, [piece.grad() for piece in job.pieces])


class ClippedGradients(Reader):
    what = "clipped gradients"

    def before_update(self, optimizer: Optimizer) -> None:
        if not self.rank.sends(Kind.clipped_grad):
            return
        owned = set(map(id, parameters_of(optimizer)))
        gradients = {
            self.rank.id_of(Kind.clipped_grad, piece.name, where): gradient
            for piece, where in self.job.reported
            if id(piece.parameter) in owned and (gradient := piece.grad()) is not None
        }
        # A fused optimizer is handed the scale to divide by.
        self.rank.observe_many(gradients, getattr(optimizer, "grad_scale", None))
