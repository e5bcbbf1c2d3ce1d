"""How a rank's training ended: cleanly, by Ctrl-C, or by an exception."""

import contextlib
import dataclasses
import signal
import sys
import threading

import torch.distributed as dist

from gradwatch._torch.patches import Call, Patches

# A script's handler for these signals exits with such a status, as a shell would.
_TOLD_TO_STOP = {128 + signal.SIGINT, 128 + signal.SIGTERM}
_CONTROL_FLOW = (StopIteration, StopAsyncIteration, GeneratorExit)


@dataclasses.dataclass(frozen=True)
class Ending:
    crash: str = ""  # The exception's type and its first line.
    secondary: bool = False  # A collective failed, so another rank is the likely cause.
    interrupted: bool = False
    first: bool | None = None  # Whether this rank was the first to crash, if that is known.

    @staticmethod
    def by(error: BaseException | None) -> "Ending":
        if isinstance(error, SystemExit):
            return Ending.by_exit(error.code, error.__context__)
        if error is None or isinstance(error, _CONTROL_FLOW):
            return Ending()
        if isinstance(error, KeyboardInterrupt):
            return Ending(interrupted=True)
        text = ""
        with contextlib.suppress(Exception):
            text = str(error).strip()
        secondary = isinstance(error, getattr(dist, "DistError", ())) or (
            isinstance(error, RuntimeError) and "gloo/" in text
        )
        return Ending(": ".join([type(error).__name__, *text.splitlines()[:1]])[:400], secondary)

    @staticmethod
    def by_exit(code: object, handled: BaseException | None) -> "Ending":
        if handled is not None and not isinstance(handled, SystemExit):
            cause = Ending.by(handled)
            if cause.interrupted or (cause.crash and code):
                return cause
        if isinstance(code, int) and code in _TOLD_TO_STOP:
            return Ending(interrupted=True)
        return Ending(f"sys.exit({code!r})"[:400]) if code else Ending()


class Exits:
    """Finds the ending when nobody says what it is. The exit status comes later, from C."""

    def __init__(self, patches: Patches) -> None:
        self._patches: Patches | None = patches
        self.note_progress()

    def note_progress(self) -> None:
        """Training has gone on, so no exception that exists at this point has ended it."""
        self._of_thread: Ending | None = None
        self.thread = threading.current_thread()
        self._survived = id(sys.exc_info()[1]), id(getattr(sys, "last_value", None))
        # Python tells exit handlers of an uncaught exception only if it was in the main thread.
        if self._patches is not None and self.thread is not threading.main_thread():
            self._patches.patch(threading, "excepthook", self._note_thread_end)
            self._patches = None

    def _note_thread_end(self, call: Call) -> None:
        if self.thread is threading.current_thread():
            self._of_thread = Ending.by(call.args[0].exc_value)

    def find(self) -> Ending:
        if (error := sys.exc_info()[1]) is not None and id(error) not in self._survived:
            return Ending.by(error)
        # At a prompt, an uncaught exception ends nothing.
        exiting = not threading.main_thread().is_alive() and not hasattr(sys, "ps1")
        error = getattr(sys, "last_value", None)
        return self._of_thread or Ending.by(
            error if exiting and id(error) not in self._survived else None
        )
