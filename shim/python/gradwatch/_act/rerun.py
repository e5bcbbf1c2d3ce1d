"""Runs a step's forward and backward passes again, and leaves everything as it was."""

import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _NormBase

from gradwatch._act.batches import Batches, Step, equal
from gradwatch._act.tracer import Blame, Tracer
from gradwatch._core import RerunOutcome
from gradwatch._model import names
from gradwatch._model.pieces import Piece
from gradwatch._model.tensors import leaves, local
from gradwatch._vote.group import VoteGroup

_NO_BLAME = 2**62


@dataclasses.dataclass(frozen=True)
class Rerun:
    """What `watch.rerun` found. It is the same on every rank.

    Attributes:
        repeated: Whether the step went bad again. False points at the machine. None if the rerun
            proves nothing, because it was not the same step, or the step had not been bad.
        same_bits: Whether it gave the very same gradients.
        operator: The first operator that made a non-finite value which mattered.
        only_read: That operator only read the value, from the data, a weight or a buffer.
        module: The module that ran it.
        source: Its line, as `file:line`.
        rank: The rank on which it did.
    """

    repeated: bool | None = None
    same_bits: bool = False
    operator: str | None = None
    only_read: bool = False
    module: str | None = None
    source: str | None = None
    rank: int | None = None


def outcome_of(rerun: Rerun) -> RerunOutcome:
    if rerun.repeated:
        return RerunOutcome.same_bits if rerun.same_bits else RerunOutcome.repeated
    return RerunOutcome.unclear if rerun.repeated is None else RerunOutcome.not_repeated


def _values(tensor: Tensor) -> Tensor:
    return tensor.coalesce().values() if tensor.is_sparse else tensor


class _Originals:
    """Gradients and buffers, held on the host so that a rerun needs no more of the GPU's memory."""

    def __init__(self, pieces: Sequence[Piece], roots: list[names.Branch]) -> None:
        self._pieces = pieces
        self._held = [piece.parameter.grad for piece in pieces]
        self._gradients = [self._copy(piece.grad()) for piece in pieces]
        self._buffers = [
            (module, name, buffer, self._copy(local(buffer)))
            for root in roots
            for module in root.layers[0].modules()
            for name, buffer in module._buffers.items()
            if buffer is not None
        ]

    @staticmethod
    def _copy(tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else tensor.detach().to("cpu", copy=True)

    def gradients_are_same(self) -> bool:
        return all(
            equal(then, now)
            if then is not None and (now := piece.grad()) is not None
            else then is None
            for piece, then in zip(self._pieces, self._gradients, strict=True)
        )

    def has_state_moved(self) -> bool:
        """Then the step had moved it too. A norm layer's statistics do not count in training."""
        return any(
            not isinstance(module, _NormBase) and not equal(then, local(now))
            for module, name, _, then in self._buffers
            if then is not None and (now := module._buffers[name]) is not None
        )

    @contextlib.contextmanager
    def put_aside(self) -> Iterator[None]:
        with torch.no_grad():
            for piece in self._pieces:
                if (gradient := piece.grad()) is not None:
                    gradient.zero_()
        try:
            yield
        finally:
            self._put_back()

    @torch.no_grad()
    def _put_back(self) -> None:
        for piece, held, then in zip(self._pieces, self._held, self._gradients, strict=True):
            if then is None or piece.parameter.grad is None:
                piece.parameter.grad = held
            if then is not None and (gradient := piece.grad()) is not None:
                gradient.copy_(then)
        for module, name, buffer, then in self._buffers:
            module._buffers[name] = buffer
            if then is not None and not equal(then, local(buffer)):
                local(buffer).copy_(then)


def rerun(
    closure: Callable[[], object],
    step: Step,
    comparable: bool,
    *,
    batches: Batches,
    pieces: Sequence[Piece],
    roots: list[names.Branch],
    group: VoteGroup,
) -> Rerun:
    """`comparable` says that the step was bad, and that its weights and loss scale still stand."""
    originals = _Originals(pieces, roots)
    # First as it was, since tracing changes which kernels run.
    with originals.put_aside(), batches.replay(step) as replay, torch.enable_grad():
        loss = closure()
        made = [*(piece.grad() for piece in pieces), *(tensor for _, tensor in leaves(loss))]
        bad = any(not _values(local(each)).isfinite().all() for each in made if each is not None)
        ours = [
            bad,
            comparable and replay.was_faithful() and not originals.has_state_moved(),
            comparable and originals.gradients_are_same(),
        ]
    bad_ranks, faithful, same = zip(*group.gather([int(each) for each in ours]), strict=True)
    if not any(bad_ranks):
        return Rerun(repeated=False if all(faithful) else None)

    by_id = {
        id(layer): each.name for root in roots for each in root.walk() for layer in each.layers
    }
    tracer = Tracer(by_id)
    eagerly = torch.compiler.set_stance("force_eager")  # A graph would hide its operators.
    with eagerly, originals.put_aside(), batches.replay(step), torch.enable_grad(), tracer:
        loss = closure()
    found = _earliest(tracer.verdict([local(tensor) for _, tensor in leaves(loss)]), group)
    return dataclasses.replace(found, repeated=True, same_bits=all(same))


def _earliest(blame: Blame | None, group: VoteGroup) -> Rerun:
    """Ranks run the same operators, so the one with the lowest count has infected the others."""
    orders = [row[0] for row in group.gather([blame.order if blame else _NO_BLAME])]
    if min(orders) == _NO_BLAME:
        return Rerun()
    position = orders.index(min(orders))
    rank = group.ranks[position]
    ours = json.dumps(dataclasses.astuple(blame)) if blame and rank == group.rank else ""
    first = Blame(*json.loads(bytes(group.gather(list(ours.encode()))[position])))
    return Rerun(
        operator=first.operator,
        only_read=first.only_read,
        module=first.module or None,
        source=first.source or None,
        rank=rank,
    )
