"""Which checkpoints a trainer's rotation must spare."""

import collections
import os
from collections.abc import Iterable

from gradwatch import _core


class Rotation:
    """The daemon says which checkpoints are safe, and which of those no finding can reach back to.

    Two are spared: the newest of the settled ones, and the oldest that will settle next. While the
    weights are harmed, every safe one is.
    """

    def __init__(self) -> None:
        self._settled: list[str] = []  # Newest first.
        self._recent: list[str] = []  # Oldest first.
        self._harmed = False
        self._deleted: collections.deque[str] = collections.deque(maxlen=_core.MAX_CHECKPOINTS)

    def hear(self, settled: list[bytes], recent: list[bytes], harmed: bool) -> None:
        self._settled, self._recent = (list(map(os.fsdecode, each)) for each in (settled, recent))
        self._harmed = harmed

    def add(self, path: str) -> None:
        """It counts as recent until the daemon has judged it."""
        self.move(path, None)
        if path in self._deleted:
            self._deleted.remove(path)
        if not self._harmed and len(self._recent) < _core.MAX_CHECKPOINTS:
            self._recent.append(path)

    def move(self, old: str, new: str | None) -> None:
        for paths in (self._settled, self._recent):
            if old in paths:
                index = paths.index(old)
                paths[index : index + 1] = [new] if new else []

    def spares(self, path: str) -> bool:
        if self._harmed:
            return path in self._settled or path in self._recent
        return path in (self._first_left(self._settled), self._first_left(self._recent))

    def known(self) -> list[str]:
        """The safe checkpoints of this attempt's line."""
        return [*self._settled, *self._recent]

    def note_deleted(self, path: str) -> None:
        """Only this tells of a URL."""
        self._deleted.append(path)

    def _first_left(self, paths: Iterable[str]) -> str | None:
        for path in paths:
            if path not in self._deleted if "://" in path else os.path.exists(path):
                return path
        return None
