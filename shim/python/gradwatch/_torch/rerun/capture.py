"""Keeps the latest steps' inputs in memory, and writes those of a step that began an incident."""

import collections
import contextlib
import dataclasses
import os
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gradwatch._log import SayOnce, describe, warn
from gradwatch._record import Record
from gradwatch._torch.model.tensors import local
from gradwatch._torch.rerun.batches import MicroBatch, Step, map_tensors, tensors_in
from gradwatch._torch.rerun.randomness import RandomState

_FORMAT = 1
_MOST_STEPS = 128
_MOST_BYTES = 256 << 20  # In memory, and so in one file.
_MOST_FILES = 8  # From one Watch.
_MOST_FOLDER_BYTES = 4 << 30


@dataclasses.dataclass
class _Kept:
    inputs: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    notes: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    size: int = 0
    whole: bool = True
    number: int = 0
    step: Step | None = None


class Captures:
    def __init__(self, folder: Path, rank: int, say: SayOnce) -> None:
        self._say = say
        self._folder = folder
        self._rank = rank
        self._ring: collections.deque[_Kept] = collections.deque(maxlen=_MOST_STEPS)
        self._current = _Kept()
        self._written: set[int] = set()

    def add_inputs(self, args: object, kwargs: object) -> None:
        self._current.inputs.append(self._copy({"args": args, "kwargs": kwargs or {}}))

    def add_notes(self, notes: dict[str, Any]) -> None:
        if len(self._current.notes) < _MOST_STEPS:
            self._current.notes.append(self._copy(notes))

    def _copy(self, values: dict[str, Any]) -> dict[str, Any]:
        """Copies tensors on their own device, so that nothing waits."""
        current = self._current
        current.size += sum(each.numel() * each.element_size() for each in tensors_in(values))
        while self._ring and current.size + sum(each.size for each in self._ring) > _MOST_BYTES:
            self._ring.popleft()
        current.whole &= current.size <= _MOST_BYTES
        if not current.whole:
            return {}
        try:
            copy: dict[str, Any] = map_tensors(values, _plain_copy)
        except RuntimeError:  # Most likely out of memory, which the job needs more.
            self._ring.clear()
            current.whole = False
            return {}
        return copy

    def end_step(self, number: int, step: Step) -> None:
        kept, self._current = self._current, _Kept()
        kept.number, kept.step = number, step
        if kept.whole:
            self._ring.append(kept)
        else:
            self.complain(f"a step's inputs must fit in {_MOST_BYTES >> 20} MiB of free memory")

    def write(self, incident: Record, step_offset: int) -> None:
        number = incident.first_step
        newest_first = reversed(self._ring)
        kept = next((each for each in newest_first if each.number + step_offset == number), None)
        if kept is None or kept.step is None or number in self._written:
            return
        if len(self._written) == _MOST_FILES:
            self.complain(f"it has written {_MOST_FILES} files, which is the limit")
            return
        self._written.add(number)
        contents = {
            "format": _FORMAT,
            "incident": incident.id,
            "step": number,
            "rank": self._rank,
            "inputs": map_tensors(kept.inputs, Tensor.cpu, depth=-1),
            "notes": map_tensors(kept.notes, Tensor.cpu, depth=-1),
            "rng": [
                state.to_plain()
                for state in (kept.step.start, *(each.random for each in kept.step.passes))
            ],
        }
        try:
            path = self._save(
                contents, f"step-{number}-rank-{self._rank}-{incident.id}.pt", kept.size
            )
        except (OSError, RuntimeError) as error:
            self.complain(f"{self._folder} cannot be written ({describe(error)})")
        else:
            warn(f"rank {self._rank}: the batch of step {number} is in {path}")

    def _save(self, contents: dict[str, Any], name: str, size: int) -> Path:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        used = sum(each.stat().st_size for each in self._folder.glob("step-*.pt"))
        if used + size > _MOST_FOLDER_BYTES:
            raise OSError(f"its captures would pass {_MOST_FOLDER_BYTES >> 30} GiB")
        # Only the owner can read the file.
        descriptor, partial = tempfile.mkstemp(dir=self._folder)
        try:
            with os.fdopen(descriptor, "wb") as file:
                torch.save(contents, file)
            return Path(partial).replace(self._folder / name)
        finally:
            with contextlib.suppress(FileNotFoundError):
                Path(partial).unlink()

    def complain(self, reason: str) -> None:
        self._say(f"capture saves nothing, because {reason}", reason.partition("(")[0])

    def close(self) -> None:
        self._ring.clear()
        self._current = _Kept()


def _plain_copy(tensor: Tensor) -> Tensor:
    return local(tensor.detach()).as_subclass(Tensor).clone()


def load_capture(path: str | os.PathLike[str]) -> Record:
    """Reads a file that `Watch(capture=...)` has written. Loading it runs no code.

    The result has `step`, `rank`, `incident`, `notes`, `rng` and `inputs`. `inputs` has the model's
    `args` and `kwargs` for each micro-batch. All tensors are on the CPU.
    """
    try:
        contents = torch.load(path, map_location="cpu", weights_only=True)
    except OSError:
        raise
    except Exception as error:
        raise ValueError(f"{path} is not a gradwatch capture, or is damaged") from error
    if not isinstance(contents, dict) or not {"format", "rng"} <= contents.keys():
        raise ValueError(f"{path} is not a gradwatch capture")
    if contents["format"] > _FORMAT:
        raise ValueError(f"{path} is from a newer gradwatch")
    return Record(contents, inputs=[Record(each) for each in contents["inputs"]])


def step_of(capture: Record) -> Step:
    start, *passes = (RandomState(**state) for state in capture.rng)
    return Step(start, [MicroBatch(state, []) for state in passes])
