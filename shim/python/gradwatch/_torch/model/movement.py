"""Looks at the weights themselves, when the optimizer has long seemed to skip every update."""

from collections.abc import Sequence

from gradwatch._core import Outcome
from gradwatch._log import warn
from gradwatch._torch.model import devices
from gradwatch._torch.model.digest import Digest, digest_of
from gradwatch._torch.model.pieces import Piece

# Skipped steps in a row. The first comparison comes at twice this number, before the daemon raises
# `not_learning` at 25.
_FIRST_LOOK = 10


class Movement:
    """Each look waits for the device, so the gaps between them double."""

    def __init__(self) -> None:
        self._skipped = 0
        self._next_look = _FIRST_LOOK
        self._seen: list[Digest | None] | None = None
        self._moves = self._warned = False

    def correct(self, outcome: Outcome, pieces: Sequence[Piece]) -> Outcome:
        if outcome != Outcome.skipped:
            self._skipped, self._next_look, self._seen, self._moves = 0, _FIRST_LOOK, None, False
            return outcome
        self._skipped += 1
        if not self._moves and self._skipped >= self._next_look and not devices.capturing():
            self._next_look *= 2
            seen = [digest_of(piece.value()) for piece in pieces if piece.parameter.requires_grad]
            self._moves, self._seen = self._seen not in (None, seen), seen
            if self._moves and not self._warned:
                self._warned = True
                warn(
                    "the weights change, but not through the optimizer that the Watch was given, "
                    "so it cannot tell a skipped update; pass a new one to watch.set_optimizer"
                )
        return self.if_unseen(outcome)

    def if_unseen(self, outcome: Outcome) -> Outcome:
        """`outcome`, unless it is a skip and the weights have been moving without the optimizer."""
        return Outcome.unknown if self._moves and outcome == Outcome.skipped else outcome
