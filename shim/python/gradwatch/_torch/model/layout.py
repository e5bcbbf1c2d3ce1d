"""Which ranks hold copies of each piece, so that every element is counted once.

This is the one place that decides who holds copies. In order: what the user declared with
`replicas=`, what the piece's framework says, and, for ranks that neither speaks for, a comparison
of the tensors.
"""

import functools
import hashlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from gradwatch._log import warn
from gradwatch._torch import private
from gradwatch._torch.model import names
from gradwatch._torch.model.digest import Digest, digest_of
from gradwatch._torch.model.pieces import Piece

_KEYS_AT_ONCE = 1 << 20  # The most keys that a rank gathers at a time.
_LOCAL_SGD = "localSGD"


class Placement(NamedTuple):
    owner: int  # The lowest rank that holds the piece.
    copies: int = 1
    data_parallel: bool = False
    scattered: bool = False
    gradients_differ: bool = False  # By design, between the copies, at the time they are read.
    weights_differ: bool = False


def _key(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(ascii(parts).encode()).digest()[:7], "big")


def _content(piece: Piece, digest: Digest | None) -> int:
    if digest is None:
        return _key(piece.name, piece.sharing.shard)
    return _key(piece.name, piece.sharing.shard, tuple(piece.parameter.shape), digest)


def _hooks_of(ddp: Any) -> list[str]:
    """The modules of DDP's communication hooks, except those known to give all ranks one sum."""
    modules = (getattr(hook, "__module__", "") for hook, _ in getattr(ddp, private.COMM_HOOKS, ()))
    return [each for each in modules if not each.startswith("torch.") or _LOCAL_SGD in each]


def _is_split(parameter: Tensor) -> bool:
    """By tensor parallelism, as Megatron marks it, or as a DTensor is. FSDP splits only rows."""
    placements = getattr(parameter, "placements", ())
    return bool(getattr(parameter, "tensor_model_parallel", False)) or any(
        getattr(each, "dim", 0) != 0 for each in placements
    )


def _is_own(parameter: Tensor) -> bool:
    """Megatron marks an expert's weights as not to be all-reduced."""
    return _is_split(parameter) or not getattr(parameter, "allreduce", True)


class Layout:
    """Built with the Watch, and resolved, collectively, at its first vote."""

    def __init__(
        self,
        pieces: list[Piece],
        replicas: Mapping[str, Any],
        rank: int,
        ranks: list[int],
        gather: Callable[[list[int]], list[list[int]]],
    ) -> None:
        """`gather` gives the lists of all of `ranks`, in their order."""
        self._replicas = replicas
        self._rank = rank
        self._ranks = ranks
        self._gather = gather
        self._voters = set(ranks)
        self._compared: dict[str, Placement] = {}
        self._warned = False
        self._is_split = any(_is_split(piece.parameter) for piece in pieces)
        self.is_resolved = False
        self.is_reduced = True  # False if the gradients will be read before anything averages them.
        self.unreduced: str | None = None  # A copy whose gradient differed at the first vote.
        names.warn_if_unmatched("replicas", replicas, [piece.name for piece in pieces])
        unknown = [piece for piece in pieces if self._declared(piece) is None]
        self._at_construction = {p.name: _content(p, digest_of(p.value())) for p in unknown}
        # Under DDP or FSDP over the whole job no piece is unknown, and the first step needs no
        # meeting.
        self._compares = any(counts[0] for counts in gather([len(unknown)]))

    def _known_copies(self, piece: Piece) -> set[int]:
        ranks = {self._rank, *piece.sharing.copies}
        if piece.ddp is not None:
            ranks.update(dist.get_process_group_ranks(piece.ddp.process_group))
        return ranks & self._voters

    def _declared(self, piece: Piece) -> Placement | None:
        for glob, group in self._replicas.items():
            if names.matches(piece.name, [glob]):
                ranks = [self._rank] if group is None else dist.get_process_group_ranks(group)
                # A single group is the data-parallel one; a glob may name ties and norm layers.
                return self._placement(piece, self._voters.intersection(ranks), glob == "*")
        if piece.sharing.scope >= len(self._voters):
            return self._placement(piece, self._known_copies(piece), piece.sharing.data_parallel)
        return None

    @staticmethod
    def _placement(piece: Piece, ranks: set[int], data_parallel: bool) -> Placement:
        return Placement(min(ranks), len(ranks), data_parallel, piece.sharing.scattered)

    def resolve(self, pieces: list[Piece], gradients: list[Tensor | None]) -> list[Placement]:
        """Collective. `pieces` is empty on a rank that cannot read its own."""
        self.is_resolved = True
        declared = [self._declared(piece) for piece in pieces]
        unknown = [index for index, placement in enumerate(declared) if placement is None]
        found = self._compare([pieces[i] for i in unknown], [gradients[i] for i in unknown])
        self._compared = {pieces[i].name: where for i, where in zip(unknown, found, strict=True)}
        return self.follow(pieces)

    def follow(self, pieces: list[Piece]) -> list[Placement]:
        """For a model that has changed since `resolve`. Other ranks may not know of the change."""
        return [
            self._with_differences(piece, self._declared(piece) or self._undeclared(piece))
            for piece in pieces
        ]

    def _with_differences(self, piece: Piece, where: Placement) -> Placement:
        """One gradient that differs speaks for all that were compared, as others may be zero."""
        hooks = _hooks_of(piece.ddp)
        was_seen = self.unreduced is not None and piece.name in self._compared
        if where.copies == 1 or not (hooks or was_seen or not self.is_reduced):
            return where
        is_local = any(_LOCAL_SGD in each for each in hooks)
        return where._replace(gradients_differ=True, weights_differ=is_local)

    def _undeclared(self, piece: Piece) -> Placement:
        if piece.name not in self._compared:
            if len(self._voters) > 1 and self.is_resolved and not self._warned:
                self._warned = True
                warn(
                    f'rank {self._rank}: the new parameter "{piece.name}" is taken to be this '
                    "rank's alone. If it is a copy, say so with replicas=, or the norm is too high."
                )
            self._compared[piece.name] = self._placement(piece, self._known_copies(piece), False)
        return self._compared[piece.name]

    def _compare(self, pieces: list[Piece], gradients: list[Tensor | None]) -> list[Placement]:
        keys: list[int] = []
        constants: list[bool] = []
        telling: list[int] = []  # The keys of gradients that are not constant.
        try:
            for piece, gradient in zip(pieces, gradients, strict=True):
                value = digest_of(piece.value())
                now = _content(piece, value)
                constants.append(value is None or value.constant)
                # Weights may have been broadcast since construction, or have drifted apart since.
                then = self._at_construction.get(piece.name, now)
                moves = digest_of(gradient)
                keys += [then, now, _key(now, moves)]
                telling += keys[-1:] if moves and not moves.constant else []
        finally:
            compares, self._compares = self._compares, False
            groups, holders = self._find_holders(keys) if compares else ([], {})

        @functools.cache
        def ranks_in(chosen: frozenset[int]) -> set[int]:
            return {rank for group in chosen for rank in groups[group]}

        holders = holders or {key: set() for key in keys}
        alike = [holders[keys[i]] | holders[keys[i + 1]] for i in range(0, len(keys), 3)]
        # Ranks whose every tensor matches run the same model. Between others, ones and zeros match
        # by chance (two stages' norm layers, two experts' biases), so the gradient decides.
        same_model = set.intersection(*alike) if alike else set()
        # Under tensor parallelism, what is not split is a copy on the ranks that split the rest,
        # even if its gradient has not been summed. Those ranks agree on some other gradient.
        splitters = set().union(*(holders[key] for key in telling)) if self._is_split else set()
        placements = []
        for piece, same, constant, by_gradient in zip(
            pieces, alike, constants, keys[2::3], strict=True
        ):
            if constant:
                peers = set() if _is_own(piece.parameter) else splitters
                same = same & (same_model | holders[by_gradient] | peers)
            if not same <= holders[by_gradient]:
                self.unreduced = piece.name
            copies = ranks_in(frozenset(same)) | self._known_copies(piece)
            is_model_wide = copies <= ranks_in(frozenset(same_model))
            placements.append(self._placement(piece, copies, is_model_wide))
        return placements

    def _find_holders(self, keys: list[int]) -> tuple[list[list[int]], dict[int, set[int]]]:
        """Collective. The groups of ranks whose keys are all equal, and the groups that have each
        of `keys`. One rank speaks for a group, so data parallelism adds no keys to gather."""
        by_keys: dict[tuple[int, ...], list[int]] = {}
        for rank, summary in zip(self._ranks, self._gather([len(keys), _key(keys)]), strict=True):
            by_keys.setdefault(tuple(summary), []).append(rank)
        groups = list(by_keys.values())
        holders: dict[int, set[int]] = {key: set() for key in keys}
        at_once = max(_KEYS_AT_ONCE // max(1, *(count for count, _ in by_keys)), 1)
        for first in range(0, len(groups), at_once):
            speakers = {each[0]: first + i for i, each in enumerate(groups[first:][:at_once])}
            everyone = self._gather(keys if self._rank in speakers else [])
            for rank, theirs in zip(self._ranks, everyone, strict=True):
                for key in holders.keys() & theirs:
                    holders[key].add(speakers[rank])
        return groups, holders
