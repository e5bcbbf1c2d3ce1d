"""Everything that is observed and sent. No error in here goes any further."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from gradwatch import _core
from gradwatch._core import Kind, Objective, Outcome
from gradwatch._log import SayOnce, describe, topic_of, warn
from gradwatch._torch import private
from gradwatch._torch.model import devices
from gradwatch._torch.model.layout import Placement
from gradwatch._torch.model.pieces import Piece
from gradwatch._torch.model.tensors import lies_ready, plain, why_opaque
from gradwatch._torch.readers.audit import Audit
from gradwatch._torch.readers.averages import Averages
from gradwatch._torch.readers.batch_marks import BatchMarks
from gradwatch._torch.readers.buffers import Buffers
from gradwatch._torch.readers.calls import SIGNALS, Calls
from gradwatch._torch.readers.compiling import Compilations
from gradwatch._torch.readers.discards import Discards
from gradwatch._torch.readers.dropped_batches import DroppedBatches
from gradwatch._torch.readers.first_update import FirstUpdate
from gradwatch._torch.readers.gradients import ClippedGradients, Gradients, UsedGradients
from gradwatch._torch.readers.inner import InnerValues
from gradwatch._torch.readers.objective import Objectives
from gradwatch._torch.readers.obstacles import Obstacles
from gradwatch._torch.readers.optimizers import AdamUpdates
from gradwatch._torch.readers.own_gradients import OwnGradients
from gradwatch._torch.readers.passes import Branches, Passes
from gradwatch._torch.readers.reader import Job, Reader
from gradwatch._torch.readers.row_order import RowOrder
from gradwatch._torch.readers.scalars import Scalars
from gradwatch._torch.readers.stale_gradients import StaleGradients
from gradwatch._torch.readers.weight_changes import WeightChanges
from gradwatch._torch.readers.weights import OptimizerState, Weights
from gradwatch._torch.vote.group import VoteGroup

# In the order in which they hear of an event. If a step has too many rows, the last lose theirs.
_READERS = (
    OwnGradients,
    InnerValues,
    Calls,
    AdamUpdates,
    Obstacles,
    Objectives,
    Audit,
    Averages,
    BatchMarks,
    RowOrder,
    Discards,
    FirstUpdate,
    Compilations,
    StaleGradients,
    ClippedGradients,
    DroppedBatches,
    Branches,
    Weights,
    Buffers,
    UsedGradients,
    WeightChanges,
    OptimizerState,
)
_HEARD_ASLEEP = ("start", "place", "follow", "every_tenth_step")
# The kinds whose absence leaves a rule blind.
_SIGNALS = {
    Kind.activation: "activations",
    Kind.param: "weights",
    Kind.weight_change: "the change of the weights",
    **SIGNALS,
}


class Readers:
    """Its Rank uses `stream`, `exchange`, `plain`, `why_unreadable`, `warn` and `fail`."""

    plain, warn = staticmethod(plain), staticmethod(warn)

    def __init__(self, make_job: Callable[..., Job], group: VoteGroup, say: SayOnce) -> None:
        self.job = job = make_job(tell=self.tell, switch_off=self._switch_off, wake=self._wake)
        self.stream, self.exchange = devices.stream_finder(job.device), private.exchange
        self.error = ""  # Why all of it is off.
        self._say = say
        self._scratch = torch.zeros(_core.VOTE_SIZE, dtype=torch.float64, device=job.device)
        options = job.options
        job.rank.open(
            options.address,
            *dataclasses.astuple(group.identity),
            *(group.rank, group.world_size, group.local_ranks, group.host),
            *(str(job.device), devices.index_of(job.device), torch.get_num_threads()),
            *(options.narrow, options.every, options.histogram_every, options.log is not None),
            self,
        )
        for kind, signal in _SIGNALS.items():
            if not options.every[kind]:
                job.rank.note_unseen(signal, f'every={{"{kind.name}": 0}}')
        if options.activations == "none":
            job.rank.note_unseen("activations, attention and routing", 'activations="none"')
        self.gradients, self.passes = Gradients(job), Passes(job)
        self.scalars = Scalars(job)
        others = (kind(job) for kind in _READERS)
        self._on: list[Reader] = [self.gradients, self.scalars, *others, self.passes]
        self._awake: set[Reader] = set()
        self._steps = 0
        self._listeners: dict[str, list[Reader]] = {}
        self.tell("start")
        self.tell("begin_step")

    @private.never_compile_alone  # Autograd's callbacks call it, also in a compiled step.
    def tell(self, event: str, *args: Any) -> None:
        if event not in self._listeners:
            self._listeners[event] = [
                each
                for each in self._on
                if hasattr(each, event)
                if not each.sleeps or each in self._awake or event in _HEARD_ASLEEP
            ]
        for reader in self._listeners[event] if self.job.rank.on else ():
            try:
                getattr(reader, event)(*args)
            except Exception as error:  # noqa: BLE001
                reader.fail(error)

    def _wake(self, reader: Reader, awake: bool) -> None:
        (self._awake.add if awake else self._awake.discard)(reader)
        self.job.woken = len(self._awake)
        self._listeners = {
            event: readers
            for event, readers in self._listeners.items()
            if not hasattr(reader, event)
        }

    def _switch_off(self, reader: Reader, error: Exception) -> None:
        if reader is self.gradients:
            self.fail(error)
        elif reader in self._on:
            self._on.remove(reader)
            self._listeners.clear()
            self.job.visitors = [each for each in self.job.visitors if each is not reader]
            reason = f"{reader.what} are no longer read ({describe(error)})"
            self.job.rank.note_unwatched(reason)
            self.job.rank.note_unseen(reader.what, f"reading them failed ({describe(error)})")
            self._say(f"{reason}. Training goes on.", topic_of(error))
            reader.patches.close()

    def fail(self, error: Exception) -> None:
        """Switches all of it off for good."""
        if self.error:
            return
        self.job.rank.on, self.error = False, describe(error)
        if isinstance(error, _core.EarlierDeviceError) or "CUDA error" in self.error:
            cause = f"because earlier work has left the GPU in error ({self.error})."
            outlook = "The job's next CUDA call will fail too; CUDA_LAUNCH_BLOCKING=1 shows where."
        else:
            full = isinstance(error, torch.cuda.OutOfMemoryError)
            cause = (
                f"after {'running out of memory' if full else 'an internal error'} ({self.error})."
            )
            outlook = (
                "Training goes on with the right flag and norm, but this rank reports nothing."
            )
        self._say(f"collection is off {cause} {outlook}", topic_of(error))

    def why_unreadable(self, tensor: Tensor) -> str | None:
        """None for a tensor that has no values at all."""
        if tensor.is_meta or type(tensor).__module__.startswith(private.TRACERS):
            return None
        if tensor.device not in (self.job.device, devices.CPU):
            return f"it is on {tensor.device}"
        return why_opaque(tensor) or (
            None if lies_ready(tensor) else "PyTorch could not give its values"
        )

    @contextlib.contextmanager
    def muted(self) -> Iterator[None]:
        self.job.rank.on = False
        try:
            yield
        finally:
            self.job.rank.on = not self.error

    def place(self, pieces: list[Piece], placements: list[Placement]) -> None:
        job = self.job
        job.pieces, job.placed = pieces, list(zip(pieces, placements, strict=True))
        job.reported = [each for each in job.placed if job.options.reports(each[0].name)]
        job.masters, job.is_placed = {}, True
        for piece, where in job.placed:
            if (found := piece.optimized()) is not None:
                job.masters.setdefault(id(found[0]), []).append((piece, where, found[1]))
        self.tell("place")

    def finish(
        self, tally: Tensor, step: int | None, previous: Outcome, updated: bool, random: int
    ) -> None:
        job, updates = self.job, self.job.updates
        self.tell("after_vote", tally)
        if self._steps % 10 == 0:
            self.tell("every_tenth_step", self._steps)
        self._steps += 1
        rate, rates = updates.learning_rate(), updates.rates() if job.rank.wants_rates() else []
        obstacles, job.obstacles = job.obstacles, None
        given = job.options.objective
        objective = job.objective if given is Objective.unknown else given
        facts = updates.guarded, previous, updated, objective, obstacles, random, rates
        job.rank.finish(tally.data_ptr(), step, rate, updates.loss_scale(), *facts)
        job.visitors = []
        self.tell("begin_step")

    def close(self, last: Outcome, crash: str, *how: bool | None) -> None:
        """`crash` and `how` are the fields of an Ending."""
        job, cleared, rates = self.job, False, []
        try:
            cleared = job.rank.on and self.passes.gradients_were_cleared()
            job.loop.leave_out_dropped(ending=True)
            self.tell("before_close")
            rates = job.updates.rates() if job.placed and job.options.every[Kind.param] else []
        finally:
            for reader in self._on:
                reader.patches.close()
            job.rank.close(last, self.error, crash, *how, cleared, rates, self._scratch.data_ptr())
