"""What each of a step's micro-batches began with, so that it can be run again."""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from gradwatch._torch import private
from gradwatch._torch.rerun.randomness import RandomState

_MOST_PASSES = 256  # In a step.
_MOST_DEPTH = 6
_MOST_ITEMS = 4096  # Of one list or dict.


def map_tensors(value: Any, convert: Callable[[Tensor], Any], depth: int = 0) -> Any:
    """A copy in the types that `weights_only` loads. Anything else becomes its type's name."""
    if isinstance(value, Tensor):
        return convert(value)
    if value is None or type(value) in (bool, int, float, str, bytes):
        return value
    is_plain = type(value) in (tuple, list, dict)
    if not is_plain and dataclasses.is_dataclass(value) and not isinstance(value, (type, Mapping)):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if depth < _MOST_DEPTH and isinstance(value, (list, tuple, dict, Mapping)):
        if len(value) > _MOST_ITEMS:
            return f"<{len(value)} items>"
        if not isinstance(value, (list, tuple)):
            return {str(key): map_tensors(item, convert, depth + 1) for key, item in value.items()}
        items = [map_tensors(item, convert, depth + 1) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return f"<{type(value).__name__}>"


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(value, found.append)
    return found


def equal(a: Tensor, b: Tensor) -> bool:
    """NaN equals NaN."""
    if a.shape != b.shape or a.dtype != b.dtype or a.layout != b.layout:
        return False
    a, b = a.to_dense(), b.to_dense().to(a.device)
    return bool(((a == b) | ((a != a) & (b != b))).all())


@dataclasses.dataclass(frozen=True)
class MicroBatch:
    random: RandomState
    # Weak, so that a batch lives no longer than it would have. Each has its version at the time.
    inputs: list[tuple["weakref.ref[Tensor]", int]]

    def had(self, tensors: list[Tensor]) -> bool:
        """Whether this micro-batch had these inputs, as far as can still be told."""
        if not self.inputs:
            return True
        return len(tensors) == len(self.inputs) and all(
            # An input that has been written to since may not have been put back.
            (then := ref()) is None or (private.version(then) == version and equal(then, now))
            for (ref, version), now in zip(self.inputs, tensors, strict=True)
        )


@dataclasses.dataclass
class Step:
    start: RandomState  # At the end of the step before.
    passes: list[MicroBatch] = dataclasses.field(default_factory=list)
    end: RandomState | None = None


def _plain_tensors(inputs: tuple[Any, Any]) -> list[Tensor]:
    """`inputs` are a call's `args` and `kwargs`."""
    is_usual = not inputs[1] and set(map(type, inputs[0])) == {Tensor}
    return [
        each
        for each in (inputs[0] if is_usual else tensors_in(inputs))
        if type(each) is Tensor and not each.is_inference() and not each.is_nested
    ]


class Replay:
    """Gives each pass the random numbers that it had, and finds whether it is the same step."""

    def __init__(self, step: Step, device: torch.device) -> None:
        self._step = step
        self._device = device
        self._left = list(step.passes)
        self._strayed = False
        step.start.restore(device)

    def enter(self, inputs: tuple[Any, Any]) -> None:
        tensors = _plain_tensors(inputs)
        place = next((i for i, each in enumerate(self._left) if each.had(tensors)), None)
        self._strayed |= place is None
        if self._left:
            self._left.pop(place or 0).random.restore(self._device)

    def was_faithful(self) -> bool:
        end = self._step.end
        if self._strayed or self._left or end is None:
            return False
        # Without passes, only where the generator ends up shows that it began in the right place.
        return bool(self._step.passes) or RandomState.now(self._device).digest() == end.digest()


class Batches:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._step = Step(RandomState.now(device))
        self._replay: Replay | None = None
        self.last: Step | None = None

    @property
    def replaying(self) -> bool:
        return self._replay is not None

    def enter(self, inputs: tuple[Any, Any]) -> MicroBatch | None:
        """Called at the start of each training pass. Returns the pass, if it has been recorded."""
        if self._replay is not None:
            self._replay.enter(inputs)
        elif len(self._step.passes) < _MOST_PASSES:
            refs = [(weakref.ref(each), private.version(each)) for each in _plain_tensors(inputs)]
            self._step.passes.append(MicroBatch(RandomState.now(self._device), refs))
            return self._step.passes[-1]
        return None

    def end_step(self) -> Step:
        self.last, self._step = self._step, Step(RandomState.now(self._device))
        self.last.end = self._step.start
        return self.last

    @contextlib.contextmanager
    def replay(self, step: Step) -> Iterator[Replay]:
        now = RandomState.now(self._device)
        try:
            self._replay = Replay(step, self._device)
            yield self._replay
        finally:
            self._replay = None
            now.restore(self._device)
