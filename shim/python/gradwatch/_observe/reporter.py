"""The Python side of the C++ Collector, and the switch that turns collection off."""

import contextlib
import threading
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from gradwatch import _core
from gradwatch._core import Kind, Outcome
from gradwatch._log import describe, warn
from gradwatch._model import devices
from gradwatch._model.ending import Ending
from gradwatch._model.layout import Placement
from gradwatch._model.tensors import Scale, lies_ready, plain, why_opaque
from gradwatch._options import Options
from gradwatch._vote.group import VoteGroup

_TRACERS = "torch._subclasses"  # The module of fake and functional tensors.
_MOST_REASONS = 8  # For not observing a tensor. Each gets one line in the log.


class Reporter:
    """Hooks call it from any thread. While `on` is false it does nothing."""

    def __init__(self, options: Options, group: VoteGroup, device: torch.device) -> None:
        self.collector = _core.Collector(
            options.address,
            group.identity.job,
            group.identity.attempt,
            group.identity.key,
            group.rank,
            group.world_size,
            group.local_ranks,
            group.host,
            str(device),
            devices.index_of(device),
            torch.get_num_threads(),
            options.narrow,
            options.every,
            options.histogram_every,
            plain,
            options.stop_on is not None,
        )
        self.stream: Callable[[], int] = devices.stream_finder(device)
        self.device = device
        self.on = True
        self.error = ""
        self.own = Placement(group.rank)
        self._scratch = torch.zeros(_core.VOTE_SIZE, dtype=torch.float64, device=device)
        self._ids: dict[tuple[Kind, str, Placement | None, bool], int] = {}
        self._reasons: set[str] = set()
        self._lock = threading.Lock()

    def id_of(
        self, kind: Kind, name: str, placement: Placement | None = None, frozen: bool = False
    ) -> int:
        """Registers the tensor if it is new. By default it is this rank's alone.

        Past the catalog's limit the id is `SHED`, which may be used like any other.
        """
        key = kind, name, placement, frozen
        if key not in self._ids:
            where = placement or self.own
            with self._lock:
                if key not in self._ids:
                    tensor_id = self.collector.register(
                        name,
                        kind,
                        where.owner,
                        where.copies,
                        where.data_parallel,
                        where.scattered,
                        frozen,
                    )
                    if tensor_id == _core.SHED:
                        return tensor_id
                    self._ids[key] = tensor_id
        return self._ids[key]

    def observe(self, tensor_id: int, tensor: Tensor | None, scale: Scale = None) -> None:
        """Reads a transient tensor now. Never raises."""
        if self.on and tensor is not None:
            try:
                if not self.collector.observe(tensor_id, tensor, scale, self.stream()):
                    self.left_out(tensor_id, tensor)
            except Exception as error:
                self.fail(error)

    def observe_many(self, tensors: dict[int, Tensor], scale: Scale, stream: int) -> None:
        """Reads transient tensors, given by id, in one launch. Never raises."""
        if self.on:
            try:
                ids = list(tensors)
                for i in self.collector.observe_many(ids, list(tensors.values()), scale, stream):
                    self.left_out(ids[i], tensors[ids[i]])
            except Exception as error:
                self.fail(error)

    def stage(self, ids: list[int], tensors: list[Tensor | None]) -> None:
        """Adds tensors that carry no loss scale to those that the vote reads."""
        for i in self.collector.stage(ids, tensors, None):
            self.left_out(ids[i], tensors[i])

    def left_out(self, tensor_id: int, tensor: Tensor | None) -> None:
        """Notes a tensor that the kernels could not read, unless it has no values at all."""
        if tensor is None or tensor.is_meta or type(tensor).__module__.startswith(_TRACERS):
            return
        elsewhere = tensor.device not in (self.device, devices.CPU)
        if reason := f"it is on {tensor.device}" if elsewhere else why_opaque(tensor):
            self.skip(tensor_id, reason)
        elif not lies_ready(tensor):
            self.skip(tensor_id, "PyTorch could not give its values")

    def skip(self, tensor_id: int, reason: str) -> None:
        """Counts an observation as lost, and says why if the reason is new."""
        self.collector.count_lost(1)
        is_new = reason not in self._reasons and len(self._reasons) < _MOST_REASONS
        if is_new and tensor_id != _core.SHED:
            self._reasons.add(reason)
            kind, name, *_ = next(
                key for key, known in list(self._ids.items()) if known == tensor_id
            )
            warn(
                f'rank {self.own.owner}: the {kind.name} "{name}" is not observed, because '
                f"{reason}. Nor are others like it; gradwatch_observations_lost counts them."
            )

    @contextlib.contextmanager
    def muted(self) -> Iterator[None]:
        was, self.on = self.on, False
        try:
            yield
        finally:
            self.on = was

    def fail(self, error: Exception) -> None:
        """Switches collection off for good."""
        if not self.on:
            return
        self.on = False
        self.error = describe(error)
        if isinstance(error, _core.EarlierDeviceError) or "CUDA error" in self.error:
            cause = f"because earlier work has left the GPU in error ({self.error})."
            outlook = "The job's next CUDA call will fail too; CUDA_LAUNCH_BLOCKING=1 shows where."
        else:
            full = isinstance(error, torch.cuda.OutOfMemoryError)
            cause = f"after {'running out of memory' if full else 'an internal error'}"
            cause += f" ({self.error})."
            outlook = (
                "Training goes on with the right flag and norm, but this rank reports nothing."
            )
        warn(f"rank {self.own.owner}: collection is off {cause} {outlook}")

    def close(self, last: Outcome, ending: Ending, cleared_gradients: bool) -> None:
        self.on = False
        how = ending.crash, ending.secondary, ending.interrupted, cleared_gradients
        self.collector.close(last, self.error, *how, self._scratch.data_ptr(), self.stream())
