"""Tells the daemon that the job is compiling, which is no stall however long it takes."""

import contextlib

from gradwatch._torch import private
from gradwatch._torch.readers.reader import Reader


class Compilations(Reader):
    what = "compilations"

    def start(self) -> None:
        self._handler = None
        self.place()

    def place(self) -> None:
        if self._handler is None and (handler := private.compile_callbacks()) is not None:
            self._handler = handler
            handler.register_start_callback(self._begin)
            handler.register_end_callback(self._end)
            self.patches.on_close(self._close)

    def _begin(self, *details: object) -> None:
        self.rank.pause(True)

    def _end(self, *details: object) -> None:
        self.rank.pause(False)

    def _close(self) -> None:
        with contextlib.suppress(ValueError):  # A reset of the compiler has removed them.
            private.compile_callbacks().remove_start_callback(self._begin)
            private.compile_callbacks().remove_end_callback(self._end)
