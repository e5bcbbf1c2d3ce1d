"""Runs a step's forward and backward passes again, and leaves everything as it was."""

import contextlib
import dataclasses
import json
import math
import weakref
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from gradwatch._core import RerunOutcome, on_error
from gradwatch._log import describe, warn
from gradwatch._torch import private
from gradwatch._torch.model import names
from gradwatch._torch.model.pieces import Piece
from gradwatch._torch.model.tensors import extremes, leaves, local
from gradwatch._torch.rerun.batches import Batches, Step, equal
from gradwatch._torch.rerun.tracer import Blame, Tracer
from gradwatch._torch.vote.group import VoteGroup

_NO_BLAME = 2**62
# Errors that the closure would not raise by itself. PyTorch 2.6 cannot trace FlexAttention.
_OF_TRACING = (torch.OutOfMemoryError, NotImplementedError)


@dataclasses.dataclass(frozen=True)
class Rerun:
    """What `watch.rerun` found. It is the same on every rank.

    Attributes:
        repeated: Whether the step went bad again. False points at the machine. None if the rerun
            proves nothing, because it was not the same step, or the step had not been bad.
        same_bits: Whether the rerun gave the very same gradients.
        operator: The first operator that made a non-finite value which mattered.
        only_read: That operator only read the value, from the data, a weight or a buffer.
        module: The module that ran the operator.
        source: The operator's line, as `file:line`.
        rank: The rank on which the operator ran.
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


def _is_loose(piece: Piece) -> bool:
    """Whether nothing but its parameter needs the gradient, as a bucket or a flat shard would."""
    gradient = piece.parameter.grad
    is_dense = type(gradient) is Tensor and not gradient.is_sparse
    return piece.shows_own_grad and is_dense and private.base(gradient) is None


def _hold(piece: Piece) -> Callable[[], Tensor | None]:
    gradient = piece.parameter.grad
    return weakref.ref(gradient) if _is_loose(piece) else lambda: gradient


class _Originals:
    """Gradients and buffers, held on the host so that a rerun needs no more of the GPU's memory."""

    def __init__(self, pieces: Sequence[Piece], roots: list[names.Branch]) -> None:
        self._pieces = pieces
        self._held = [_hold(piece) for piece in pieces]
        self._gradients = [self._copy(piece.grad()) for piece in pieces]
        self._buffers = [
            (module, name, buffer, self._copy(local(buffer)))
            for root in roots
            for module in root.layers[0].modules()
            for name, buffer in private.buffer_table(module).items()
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
        """If the rerun moved a buffer, the step did too. A norm layer's statistics do not count."""
        return any(
            not hasattr(module, "track_running_stats") and not equal(then, local(now))
            for module, name, _, then in self._buffers
            if then is not None and (now := getattr(module, name)) is not None
        )

    @contextlib.contextmanager
    def put_aside(self) -> Iterator[None]:
        with torch.no_grad():
            for piece in self._pieces:
                if _is_loose(piece):  # The step's forward pass did not have it in memory either.
                    piece.parameter.grad = None
                elif (gradient := piece.grad()) is not None:
                    gradient.zero_()
        try:
            yield
        finally:
            self._put_back()

    @torch.no_grad()
    def _put_back(self) -> None:
        for piece, held, then in zip(self._pieces, self._held, self._gradients, strict=True):
            if (
                then is None
                or piece.parameter.grad is None
                or (_is_loose(piece) and held() is not None)
            ):
                piece.parameter.grad = held()
            if then is not None and piece.parameter.grad is None and piece.shows_own_grad:
                piece.parameter.grad = torch.empty_like(then, device=piece.parameter.device)
            if then is not None and (gradient := piece.grad()) is not None:
                gradient.copy_(then)
        for module, name, buffer, then in self._buffers:
            private.buffer_table(module)[name] = buffer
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
    tracer, errors, blame = Tracer(names.names_by_id(roots)), list[Exception](), None
    # The traced pass needs more memory, and may fail on one rank. So it comes first, and waits for
    # no other rank. A graph would hide its operators.
    with on_error(errors.append), _unsynchronized(roots), torch.compiler.set_stance("force_eager"):
        originals = _Originals(pieces, roots)
        with originals.put_aside(), batches.replay(step), torch.enable_grad():
            with tracer.mode():
                loss = closure()
            blame = tracer.verdict([local(tensor) for _, tensor in leaves(loss)])
    if errors and len(group.ranks) == 1 and not isinstance(errors[0], _OF_TRACING):
        raise errors.pop()
    if any(row[0] for row in group.gather([len(errors)])):
        if errors:
            warn(
                f"rank {group.rank}: the rerun failed ({describe(errors.pop())}). Training goes on."
            )
        return Rerun()

    # The step then runs again untraced, since tracing changes which kernels run.
    with originals.put_aside(), batches.replay(step) as replay, torch.enable_grad():
        loss = closure()
        made = [*(piece.grad() for piece in pieces), *(tensor for _, tensor in leaves(loss))]
        ours = [
            not all(
                math.isfinite(end) for each in made if each is not None for end in extremes(each)
            ),
            comparable and replay.was_faithful() and not originals.has_state_moved(),
            comparable and originals.gradients_are_same(),
        ]
    bad_ranks, faithful, same = zip(*group.gather([int(each) for each in ours]), strict=True)
    if not any(bad_ranks):
        return Rerun(repeated=False if all(faithful) else None)
    return dataclasses.replace(_earliest(blame, group), repeated=True, same_bits=all(same))


@contextlib.contextmanager
def _unsynchronized(roots: list[names.Branch]) -> Iterator[None]:
    """DDP then neither reduces gradients nor broadcasts buffers."""
    with contextlib.ExitStack() as stack:
        for each in names.modules_of(roots):
            if isinstance(each, nn.parallel.DistributedDataParallel):
                stack.enter_context(each.no_sync())
                stack.callback(
                    setattr, each, "require_forward_param_sync", each.require_forward_param_sync
                )
                each.require_forward_param_sync = False
        yield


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
