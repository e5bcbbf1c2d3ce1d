"""Ends a stopped job, and keeps its script from destroying checkpoints on the way out.

A `finally` may delete the last checkpoint, or open it for writing, to save the harmed weights.
"""

import collections
import contextlib
import os
import sys
import threading
import time
from pathlib import Path
from typing import Any, NoReturn

from gradwatch._core import STOP_STATUS
from gradwatch._log import warn

# Python's audit events, and how many of their first arguments are paths that lose their contents.
_DESTROYED_BY = {"open": 1, "os.remove": 1, "os.truncate": 1, "os.rename": 2, "shutil.rmtree": 1}

exiting = threading.Event()  # Set once a stop is ending this process.
_protected: collections.deque[tuple[str, float]] = collections.deque(maxlen=1000)


def protect(path: str) -> None:
    """Takes the absolute path of a checkpoint that this process has just saved or loaded."""
    _protected.append((path, time.time()))


def asked_by_run() -> str | None:
    """The severity of `gradwatch run --stop-on`, if this process runs under that."""
    return os.environ.get("_GRADWATCH_STOP_ON")


def exit_for_stop() -> NoReturn:
    """A program that has asked for the stop itself may catch it, and go on to delete its files."""
    if not exiting.is_set() and (asked_by_run() or os.environ.get("GRADWATCH_ATTACH") == "1"):
        sys.addaudithook(_refuse_to_destroy)
    exiting.set()
    raise SystemExit(STOP_STATUS)


def _is_protected(path: Path) -> bool:
    """A log that the job has written into a checkpoint's folder since is no part of it."""
    written = path.stat().st_mtime
    known = [(Path(each).resolve(), since) for each, since in list(_protected)]
    return any(
        each.is_relative_to(path) or (path.is_relative_to(each) and written <= since)
        for each, since in known
    )


def _refuse_to_destroy(event: str, args: tuple[Any, ...]) -> None:
    if event == "open" and not args[2] & os.O_TRUNC:
        return
    if event == "os.remove" and args[1] != -1:  # A name within a folder that rmtree may delete.
        return
    for given in args[: _DESTROYED_BY.get(event, 0)]:
        with contextlib.suppress(OSError, TypeError, ValueError):  # It is no existing path.
            if _is_protected(path := Path(os.fsdecode(given)).resolve()):
                warn(f"{path} is left as it is, because the job was stopped for an incident")
                exit_for_stop()
