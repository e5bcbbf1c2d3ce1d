"""The job's own numbers: those of `watch.scalar`, and what its trainer logs."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from gradwatch._core import MAX_SCALAR_NAME_BYTES, MAX_SCALARS, Kind, on_error
from gradwatch._log import SayOnce
from gradwatch._torch import private
from gradwatch._torch.model.tensors import local, unseen_by_job
from gradwatch._torch.readers import compiled
from gradwatch._torch.readers.reader import Reader

_OURS = "gradwatch/"  # What we have given the trainer's log.


def _number_in(value: Any) -> Tensor | float | None:
    """A tensor only if reading it would wait for a device."""
    if isinstance(value, Tensor):
        if value.numel() != 1 or value.is_complex() or value.is_meta:
            return None
        value = local(value.detach())
        return float(value) if value.is_cpu else value
    if getattr(value, "size", 1) != 1 or not hasattr(value, "__float__"):
        return None
    try:
        return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, OverflowError):
        return None


class Scalars(Reader):
    """A bad scalar gets one warning, and does not affect the others."""

    what = "the job's scalars"

    def start(self) -> None:
        self._ids: dict[str, int] = {}
        self._say = SayOnce(self.job.number)
        self._token = compiled.register(lambda value, name, *_: self.add(name, value))
        self.patches.on_close(functools.partial(compiled.unregister, self._token))

    def add(self, name: Any, value: Any) -> None:
        if not is_compiling():
            return self._add(name, value, is_logged=False)
        is_traceable = isinstance(name, str) and isinstance(value, (Tensor, int, float))
        if is_traceable and compiled.available and not private.is_exporting():
            compiled.observe(torch.as_tensor(value), self._token, name, True, False)

    def add_logged(self, values: Iterable[tuple[Any, Any]]) -> None:
        """A trainer's log holds more than numbers, and is written after the step it describes."""
        for name, value in values:
            if not (isinstance(name, str) and _OURS in name):
                self._add(name, value, is_logged=True)

    def _add(self, name: Any, value: Any, is_logged: bool) -> None:
        with on_error(functools.partial(self._say.failure, "a scalar cannot be read")):
            if not self.rank.on or private.is_tracing():
                return
            with unseen_by_job():
                number = _number_in(value)
                if number is None and not is_logged:
                    self._refuse(name, f"its value is not one number, but {_sort_of(value)}")
                if number is None or (key := self._id_of(name)) is None:
                    return
                loop = self.job.loop
                earlier = is_logged and not (loop.passes or loop.saw_backward or loop.is_open)
                if isinstance(number, Tensor):
                    copy = number.to(self.job.device, torch.float32, copy=True)
                    self.rank.observe_scalar(key, copy, earlier)
                else:
                    self.rank.add_scalar(key, number, earlier)

    def _id_of(self, name: Any) -> int | None:
        if not isinstance(name, str) or not name.strip() or not name.isprintable():
            self._refuse(name, "its name is not printable text")
        elif name in self._ids:
            return self._ids[name]
        elif len(name.encode()) > MAX_SCALAR_NAME_BYTES:
            self._refuse(name, f"its name has more than {MAX_SCALAR_NAME_BYTES} bytes")
        elif len(self._ids) == MAX_SCALARS:
            why = f"a rank can have at most {MAX_SCALARS}"
            self._say(f"the scalar {name!r} is left out, as are all later names: {why}", why)
            self.rank.note_unseen("some of the job's scalars", why)
        else:
            return self._ids.setdefault(name, self.rank.id_of(Kind.scalar, name))
        return None

    def _refuse(self, name: object, why: str) -> None:
        shown = ascii(name)[:60] if isinstance(name, str) else f"with a name {_sort_of(name)}"
        self._say(f"the scalar {shown} is left out: {why}", shown)


def _sort_of(value: object) -> str:
    shape = getattr(value, "shape", None)
    return f"of type {type(value).__name__}" + (
        "" if shape is None else f", and shape {tuple(shape)}"
    )
