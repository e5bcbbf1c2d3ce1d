"""Keeps a safe checkpoint that a trainer is about to save over or delete, under another name."""

import contextlib
import itertools
import os
import re
import shutil
from pathlib import Path

from gradwatch._act.actions import Actions

_PREFIX = re.compile(r"spared-\d+-")


def set_aside(actions: Actions, path: Path, folder: Path) -> None:
    """Moves it into `folder`, if rotation spares it. For the one rank that deletes checkpoints."""
    if not path.exists() or not actions.rotation.spares(str(path)):
        return
    names = (folder / f"spared-{number}-{path.name}" for number in itertools.count())
    aside = next(each for each in names if not os.path.lexists(each))
    with contextlib.suppress(OSError):
        path.rename(aside)
        actions.post_move(str(path), str(aside))


def delete_released(actions: Actions) -> None:
    """Those that are no longer spared, whichever attempt of this line has set them aside."""
    for path in map(Path, actions.rotation.known()):
        if _PREFIX.match(path.name) and not actions.rotation.spares(str(path)):
            with contextlib.suppress(OSError):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
