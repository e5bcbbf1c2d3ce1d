"""Overhears what a script saves and loads. A file is a job's checkpoint if it has its weights."""

import collections
import contextlib
import functools
import io
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import get_worker_info

from gradwatch._log import warn
from gradwatch._options import check_path
from gradwatch._rank.stopping import exit_for_stop, exiting
from gradwatch._torch.attach.jobs import Jobs
from gradwatch._torch.attach.swaps import Swaps
from gradwatch._torch.model import names
from gradwatch._torch.model.tensors import items_of
from gradwatch._torch.model.witnesses import head_of, spread
from gradwatch._torch.patches import Call
from gradwatch._torch.trainers.follower import encoded
from gradwatch._torch.trainers.plain_loop import PlainLoop

_MOST_ITEMS = 100_000  # That are looked at in what is saved or loaded.
_DEEPEST = 8
_MOST_SAVES = 64  # That are followed between two backward passes.
_MOST_LOADS = 64  # Before the first step. A script that loads more is reading its data.
_MOST_NEIGHBOURS = 4096  # Among which a save that has been renamed is looked for.


def _values_in(value: object, depth: int = 0) -> Iterator[Any]:
    yield value
    if isinstance(value, nn.Module):
        yield from value.parameters()
    elif type(value).__name__ == "ShardedTensor":
        yield from (each.tensor for each in value.local_shards())  # type: ignore[attr-defined]
    elif depth < _DEEPEST:
        # To ask such an object for its state might be a collective.
        has_state = hasattr(type(value), "state_dict") and hasattr(value, "__dict__")
        for _, item in items_of(vars(value) if has_state else value):
            yield from _values_in(item, depth + 1)


class _Contents:
    def __init__(self, path: str | None) -> None:
        self.path = path
        self.has_optimizer = False
        self._heads: dict[torch.dtype, list[str]] = collections.defaultdict(list)

    def add(self, value: object) -> None:
        for each in itertools.islice(_values_in(value), _MOST_ITEMS):
            is_state = isinstance(each, dict) and "param_groups" in each
            self.has_optimizer |= is_state or isinstance(each, Optimizer)
            is_plain = isinstance(each, Tensor) and type(each).__name__ != "ShardedTensor"
            if is_plain and (head := head_of(each)):
                self._heads[each.dtype].append(head)

    def _has(self, tensor: Tensor) -> bool:
        return any(
            (head := head_of(tensor, kind)) and any(each.startswith(head) for each in heads)
            for kind, heads in self._heads.items()
        )

    def has_all(self, tensors: list[Tensor]) -> bool:
        """Perhaps in another type. An EMA, or a copy of earlier weights, has other values."""
        witnesses = spread([each for each in tensors if each.numel()])
        return bool(witnesses) and all(map(self._has, witnesses))

    def is_of(self, loop: PlainLoop) -> bool:
        return self.has_all(_weights_of(loop))

    def is_mostly_of(self, loop: PlainLoop) -> bool:
        witnesses = spread(_weights_of(loop))
        return 2 * sum(map(self._has, witnesses)) >= len(witnesses)


def _weights_of(loop: PlainLoop) -> list[Tensor]:
    values = (piece.value() for piece in loop.session.pieces if piece.is_trained())
    return [each for each in values if each is not None and each.numel()]


class _Declared(NamedTuple):
    loop: PlainLoop
    contents: _Contents
    path: str
    mark: object
    names_inside: set[str]
    is_edited: bool  # Its weights are not those that the last update left.


def _path_of(target: object) -> str | None:
    """Of a path, an open file, or a distributed checkpoint's storage."""
    found = target if isinstance(target, (str, os.PathLike)) else getattr(target, "name", None)
    found = found or getattr(target, "path", None)
    return os.fsdecode(found) if isinstance(found, (str, os.PathLike)) else None


def _mark_of(path: Path) -> object:
    """What a rename keeps. A deleted file's inode may be another's at once."""
    with contextlib.suppress(OSError):
        found = path.lstat()
        # A folder may be added to before it is renamed.
        return found.st_ino, None if path.is_dir() else (found.st_size, found.st_mtime_ns)
    return None


def _names_in(path: Path) -> set[str]:
    return {each.name for each in itertools.islice(path.glob("*"), _MOST_NEIGHBOURS)}


def _new_names(path: Path, mark: object, names_inside: set[str]) -> list[Path]:
    """A script may rename or link a save, or rename the folder around it."""
    found: list[Path] = []
    for folder, inside in ((path.parent, ""), (path.parent.parent, path.name)):
        with contextlib.suppress(OSError):
            found += [
                each / inside for each in itertools.islice(folder.iterdir(), _MOST_NEIGHBOURS)
            ]
    alike = {each for each in found if _mark_of(each) == mark}
    return sorted(each for each in alike if names_inside <= _names_in(each))


class Saves:
    """A save or a load inside another one, as in `save_pretrained`, is a part of that."""

    def __init__(self, jobs: Jobs) -> None:
        self._jobs = jobs
        jobs.on_attach, jobs.on_update = self._after_attach, self._after_update
        self._swaps: weakref.WeakKeyDictionary[PlainLoop, Swaps] = weakref.WeakKeyDictionary()
        self._under_way: dict[int, _Contents] = {}  # By thread.
        self._latest: list[_Declared] = []  # Since the last backward pass.
        self._is_refilled = False  # Since then, a model has been given other weights.
        self._whole: weakref.WeakSet[PlainLoop] = weakref.WeakSet()  # Saved with an optimizer.
        self._loaded: list[_Contents] = []
        self._filled: list[tuple[weakref.ref[nn.Module], _Contents]] = []

    def _begin(self, call: Call, target: object) -> bool:
        """Returns whether it is the outermost."""
        if (thread := threading.get_ident()) in self._under_way:
            return False
        self._under_way[thread] = _Contents(_path_of(target))
        call.contexts.callback(self._under_way.pop, thread)
        return True

    def around_save(self, call: Call, value: object, target: object) -> None:
        # Pickling a tensor saves it to memory, and another thread finishes an earlier save.
        if isinstance(target, io.BytesIO) or get_worker_info() is not None:
            return
        thread = threading.current_thread()
        loops = [each for each in self._jobs.loops if each.session.exits.thread is thread]
        for loop in loops:
            loop.session.loop.catch_up()
            if not loop.optimizers:
                loop.exit_if_stopped()
        if exiting.is_set() and thread is threading.main_thread():
            # A script may save in a `finally`, or at exit. Raising also keeps it from renaming.
            warn("nothing is saved, because the job was stopped for an incident")
            exit_for_stop()
        if not loops:
            return
        is_outermost = self._begin(call, target)
        contents = self._under_way[thread.ident or 0]
        contents.add(value)

        def declare(failure: object, *rest: object) -> None:
            path = contents.path or _path_of(call.result)
            for loop in filter(contents.is_of, loops) if path and not failure else ():
                self._declare(loop, contents, path or "")

        if is_outermost:
            self._follow_renames()
            call.contexts.push(declare)
            for loop in loops:
                call.contexts.enter_context(loop.session.paused())

    def _declare(self, loop: PlainLoop, contents: _Contents, path: str) -> None:
        """Weights alone are an export, if the script also saves its optimizer with them."""
        if contents.has_optimizer:
            self._whole.add(loop)
            self._withdraw(lambda each: each.loop is loop)
        elif loop in self._whole or self._is_refilled:
            return
        loop.watch.checkpoint(path)
        path = check_path("path", path)
        is_edited = not contents.has_optimizer and self._swaps[loop].has_swapped()
        mark, names_inside = _mark_of(Path(path)), _names_in(Path(path))
        declared = _Declared(loop, contents, path, mark, names_inside, is_edited)
        self._latest = [*self._latest[-_MOST_SAVES:], declared]

    def _withdraw(self, is_meant: Callable[[_Declared], bool]) -> None:
        for each in self._latest:
            if not each.contents.has_optimizer and is_meant(each):
                each.loop.session.rank.withdraw_checkpoint(encoded(each.path))

    def _follow_renames(self) -> None:
        """Declares the latest saves under their new names, while the weights are the same."""
        gone = [each for each in self._latest if each.mark and not Path(each.path).exists()]
        self._latest = [each for each in self._latest if each not in gone]
        for loop, contents, path, mark, names_inside, _ in gone:
            for each in _new_names(Path(path), mark, names_inside):
                self._declare(loop, contents, str(each))

    def before_backward(self) -> None:
        """Weights that have changed since their save were swapped in for it, as an EMA is."""
        try:
            for swaps in self._swaps.values():
                swaps.before_backward()
            if self._latest:
                self._follow_renames()
                self._withdraw(lambda each: not each.contents.is_mostly_of(each.loop))
        finally:
            self._latest, self._is_refilled = [], False

    def _after_update(self, loop: PlainLoop) -> None:
        if loop not in self._whole:
            self._swaps[loop].after_update(loop.session.pieces)

    def _before_close(self, closing: weakref.ref[PlainLoop]) -> None:
        """No backward pass has shown that the job went on with the weights of its last saves."""
        self._follow_renames()
        self._withdraw(lambda each: each.loop is closing() and each.is_edited)
        self._latest = [each for each in self._latest if each.loop is not closing()]

    def _is_starting(self) -> bool:
        jobs = self._jobs
        has_begun = any(loop.steps for loop in jobs.loops) and not jobs.is_waiting
        return jobs.is_on and not has_begun and len(self._loaded) < _MOST_LOADS

    def around_load(self, call: Call, source: object, into: object = None) -> None:
        self._follow_renames()
        if (
            not self._is_starting()
            or isinstance(source, io.BytesIO)
            or get_worker_info() is not None
        ):
            return
        if self._begin(call, source):
            self._loaded.append(self._under_way[threading.get_ident()])
        contents = self._under_way[threading.get_ident()]
        call.contexts.callback(lambda: contents.add(call.result if into is None else into))

    def before_filling(self, call: Call) -> None:
        """For `load_state_dict`, which may take only a part of what it is given."""
        self._follow_renames()
        trained = {id(each) for loop in self._jobs.loops for each in loop.parameters}
        if trained and not trained.isdisjoint(map(id, call.args[0].parameters())):
            self._latest, self._is_refilled = [], True
        if self._loaded and len(self._filled) < _MOST_LOADS and self._is_starting():
            given = _values_in(call.argument(1, "state_dict"))
            weights = [
                each for each in given if isinstance(each, Tensor) and each.is_floating_point()
            ]
            sources = [each for each in self._loaded if each.has_all(weights)]
            self._filled += [(weakref.ref(call.args[0]), each) for each in sources[-1:]]

    def _after_attach(self, loop: PlainLoop) -> None:
        self._swaps[loop] = Swaps()
        loop.session.before_close.append(functools.partial(self._before_close, weakref.ref(loop)))
        roots = [names.tree(each) for each in loop.session.options.models]
        layers = {id(layer) for root in roots for layer in root.layers}
        sources = [
            contents
            for module, contents in self._filled
            if (found := module()) is not None and not layers.isdisjoint(map(id, found.modules()))
        ]
        for contents in (sources or list(filter(lambda it: it.is_of(loop), self._loaded)))[-1:]:
            if contents.path:
                loop.note_loaded(contents.path)
