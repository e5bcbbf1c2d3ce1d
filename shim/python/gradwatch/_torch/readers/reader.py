"""What all readers have in common."""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from gradwatch import _core
from gradwatch._options import Options
from gradwatch._torch import private
from gradwatch._torch.loop import Loop
from gradwatch._torch.model.layout import Placement
from gradwatch._torch.model.names import Branch
from gradwatch._torch.model.pieces import Piece
from gradwatch._torch.model.tensors import parameters_of
from gradwatch._torch.model.updates import Updates
from gradwatch._torch.patches import Patches

_is_training = operator.attrgetter("training")


@dataclasses.dataclass(eq=False)
class Job:
    """What the readers know of this rank's job, and what they have found out for one another."""

    options: Options
    rank: _core.Rank
    device: torch.device
    updates: Updates
    loop: Loop
    find_roots: Callable[[], list[Branch]]
    may_hook: Callable[[Branch], bool]
    number: int  # The rank's number.
    alone: bool
    pieces: list[Piece]
    tell: Callable[..., None]  # Gives an event to every reader.
    switch_off: Callable[["Reader", Exception], None]
    wake: Callable[["Reader", bool], None]  # Wakes a reader, or puts it to sleep.
    is_placed: bool = False  # The next three are known from then on.
    placed: list[tuple[Piece, Placement]] = dataclasses.field(default_factory=list)
    reported: list[tuple[Piece, Placement]] = dataclasses.field(default_factory=list)
    # By the id of what an optimizer updates: the pieces in it, each with its run of elements.
    masters: dict[int, list[tuple[Piece, Placement, slice | None]]] = dataclasses.field(
        default_factory=dict
    )
    hooks: Any = None  # The C++ side of the hooks on modules, while those are on.
    models: list[torch.nn.Module] = dataclasses.field(default_factory=list)  # Unwrapped.
    trains_in_eval_mode: bool = False  # As some jobs do, to keep dropout off. From the last step.
    visitors: list[Any] = dataclasses.field(default_factory=list)  # For `enter` and `leave`.
    woken: int = 0  # How many of the readers that sleep are awake.
    backward_passes: int = 0
    obstacles: tuple[list[int], list[int], list[int]] | None = None  # As in ingest.proto.
    objective: _core.Objective = _core.Objective.unknown  # As far as it has been inferred.

    def is_training(self, grad_enabled: bool | None = None) -> bool:
        """Inside the model's forward, its start decides: reentrant checkpointing and frozen parts
        run with gradients off, and are training all the same."""
        if (known := self.hooks and self.hooks.in_training_pass) is not None:
            return bool(known)
        return (torch.is_grad_enabled() if grad_enabled is None else grad_enabled) and (
            self.trains_in_eval_mode or any(map(_is_training, self.models))
        )

    def name_no_rows(self) -> None:
        self.rank.names_rows = False
        self.rank.note_unseen("the sample behind a NaN or a spike", "the model reorders its batch")

    def in_first_forward(self) -> bool:
        """Whether this is a training pass, and not its repetition inside the backward pass."""
        return self.is_training() and private.graph_task_id() == -1

    def is_ours(self, optimizer: Optimizer) -> bool:
        """Whether it holds any of the model's weights."""
        return not self.masters.keys().isdisjoint(map(id, parameters_of(optimizer)))

    def optimizers(self) -> list[Optimizer]:
        """Also those that the Watch was not given."""
        return list(filter(self.is_ours, {*self.updates.seen, *self.updates.active()}))


class Reader:
    """An error in a reader switches off that reader alone. It has a method for each event it needs:

    start()                  the Watch is made
    place()                  before the first vote, and whenever the model has changed
    follow(blocks, roots)    the observed modules are known, or have changed
    every_tenth_step(number) after its vote; the first is number 0
    begin_step()             of each step, the first too
    begin_pass()             of each training pass
    see_inputs(args, kwargs), see_output(output)    of the model, for a reader that sleeps
    see_call(args, kwargs)   in place of see_inputs, where a trainer calls another method
    inspect(name, tensor)    a value of that pass, while `job.hooks.inspecting`
    note_compiled()          a compiled graph has reported
    enter(name), leave(name) of an observed module, while the reader is among `job.visitors`
    cross_in_graph(name, enters, grad_enabled)    the same, inside a compiled graph
    before_backward()        the first gradient of a backward pass has come
    after_backward()         for a reader that sleeps
    before_vote()            it stages what the vote reads. A step may have several votes
    after_vote(tally)        the step ends
    before_update(optimizer), after_update(optimizer)
    add_saved(tensors)       it adds what a checkpoint holds, by id
    before_close()           it stages what no step has shown

    A reader that `sleeps` costs most steps nothing. Until it is woken, it hears only the first four
    events.
    """

    what: str  # What is not read once the reader is off.
    sleeps = False

    def __init__(self, job: Job) -> None:
        self.job, self.rank = job, job.rank
        self.patches = Patches(self.fail)

    def fail(self, error: Exception) -> None:
        self.job.switch_off(self, error)
