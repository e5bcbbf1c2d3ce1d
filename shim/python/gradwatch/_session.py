"""One Watch's life: it joins the vote, votes at every step whatever else fails, and leaves."""

import contextlib
import dataclasses
import functools
import itertools
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from gradwatch import _core
from gradwatch._act.actions import Actions
from gradwatch._act.batches import Step
from gradwatch._act.rerun import Rerun, rerun
from gradwatch._log import describe, warn
from gradwatch._model import devices, names
from gradwatch._model.changes import ParameterChanges
from gradwatch._model.ending import Ending, Exits
from gradwatch._model.layout import Layout, Placement
from gradwatch._model.movement import Movement
from gradwatch._model.pieces import Piece, find_pieces
from gradwatch._model.tensors import parameters_of
from gradwatch._model.updates import Updates
from gradwatch._observe.collection import Collection
from gradwatch._observe.hooks import Hooks
from gradwatch._observe.weights import Sums
from gradwatch._options import Options
from gradwatch._result import StepResult
from gradwatch._vote import fallback
from gradwatch._vote.group import VoteGroup, has_nccl
from gradwatch._vote.join import VotingJoinHook
from gradwatch._vote.tally import saw_nonfinite
from gradwatch._vote.vote import Vote

# The daemon hears that a rank is unwatched after this many such steps in a row. A rank that is
# about to fail anyway, because a peer has gone, should not add a warning.
_BLIND_STEPS = 3
_GONE = "the gradients are gone by the time of watch.step"


def _tensors_of(options: Options, pieces: list[Piece]) -> list[Tensor]:
    tensors = [piece.parameter for piece in pieces] or [
        tensor for model in options.models for tensor in (*model.parameters(), *model.buffers())
    ]
    if any(tensor.is_meta for tensor in tensors):
        raise ValueError(
            "model has parameters on the meta device; create the Watch once it is built"
        )
    return tensors


def _roots_of(
    models: list[nn.Module], rename: Callable[[nn.Module, str], str] | None
) -> list[names.Branch]:
    roots = [names.tree(model) for model in models]
    if rename is not None:
        for model, root in zip(models, roots, strict=True):
            for branch in root.walk():
                branch.name = rename(model, branch.name)
    return roots


class Session:
    """Adapters pass their framework's `updates` and `find`, in place of PyTorch's own.

    `rename` gets a model and a module's name in it, and gives the name to report.
    """

    def __init__(
        self,
        options: Options,
        updates: Updates | None = None,
        find: Callable[[], list[Piece]] | None = None,
        rename: Callable[[nn.Module, str], str] | None = None,
    ) -> None:
        self._pid = os.getpid()
        self._roots = find_roots = functools.partial(_roots_of, options.models, rename)
        self._find = find or (lambda: find_pieces(find_roots(), options.optimizers))
        # A framework that keeps the gradients itself has a fixed model and optimizer.
        self._follows = find is None and updates is None
        self._changes: ParameterChanges | None = None
        self.revision = 0  # Rises whenever the pieces or the optimizers have changed.
        self._movement = Movement()
        self._missed_gradients = False  # In this step's backward pass.
        self._blind_steps = 0
        self._doubt: Tensor | None = None
        self._pauses = 0
        self._saved = False  # Since the last vote.
        self._thread: int | None = None  # That of the latest step.
        self._ending: Ending | None = None
        self.options = options
        self.updates = updates or Updates(options.optimizers, options.scaler)
        self.pieces = self._find()
        self._parameter_ids = {id(piece.parameter) for piece in self.pieces}
        self.placements: list[Placement] | None = None
        tensors = _tensors_of(options, self.pieces)
        self._home = home = devices.home_of(tensors, has_nccl(options.group))
        self._result_device = tensors[0].device if tensors else home
        group = VoteGroup(options.group, home, options.job, options.address, options.timeout)
        self.group = group
        self.vote = Vote(group)
        self._layout = Layout(self.pieces, options.replicas, group.rank, group.ranks, group.gather)
        self._complaints: set[str] = set()
        self.all_replicated = False
        self.hooks = Hooks()
        self._join_numbers = itertools.count()
        self._join_hooks = Hooks()
        self._on_gradient_sums: Callable[[list[Sums | None] | None], None] | None = None

        roots = find_roots()
        known = [branch.name for root in roots for branch in root.walk()]
        known += [piece.name for piece in self.pieces]
        names.warn_if_unmatched("include", options.include, known)
        names.warn_if_unmatched("exclude", options.exclude, known)
        self.collection = self._start_collection({tensor.device for tensor in tensors})
        self.actions = Actions(options, group.rank, group.rank == group.ranks[0], home)
        self._latest: tuple[Tensor, object] | None = None  # The tally, and the loss scale then.
        if self.collection is not None and self.collection.reporter.on:
            self.actions.connect(self.collection.reporter.collector)
            self.collection.passes.send_inputs_to(self.actions.enter_pass)
        if options.resumed_from is not None:
            self.note_loaded(options.resumed_from)
        for layer in (layer for root in roots for layer in root.layers):
            if isinstance(layer, DistributedDataParallel) and len(group.ranks) > 1:
                self.hooks.override(layer, "join_hook", functools.partial(self._join_hook, layer))
        self._exits = Exits()

    def send_gradient_sums_to(self, receive: Callable[[list[Sums | None] | None], None]) -> None:
        """`receive` gets what the vote found in each piece. Each step then waits for the device."""
        self._on_gradient_sums = receive

    def note_loaded(self, path: str) -> None:
        """The checkpoint that the first step will begin with."""
        if self.collection is not None and self.actions.latest_step is None:
            self.collection.reporter.collector.set_resumed_from(os.fsencode(path))

    def checkpoint(self, path: str, held: bool = False) -> None:
        """One that is `held` is still being written, until `release_checkpoint`."""
        step = self.actions.latest_step
        if self.collection is None or step is None or os.getpid() != self._pid:
            return
        # Another thread may be in the middle of changing the weights.
        reads = threading.get_ident() == self._thread and not devices.capturing()
        self.collection.declare_checkpoint(path, step, held, reads)
        self.actions.rotation.add(path)
        self._saved |= reads

    def release_checkpoint(self, path: str) -> None:
        if self.collection is not None:
            self.collection.reporter.collector.release_checkpoint(os.fsencode(path))

    def doubt_next_step(self, changed: Tensor) -> None:
        """If the 0-dim flag is set, the gradients are no longer what the backward pass made."""
        self._doubt = changed

    def _join_hook(self, ddp: DistributedDataParallel, **options: Any) -> VotingJoinHook:
        self._join_hooks.close()
        inner = type(ddp).join_hook(ddp, **options)
        hook = VotingJoinHook(inner, self.vote, next(self._join_numbers), self._report_absence)
        self._join_hooks.before(ddp, hook.before_pass)
        self._join_hooks.on_close(hook.retire)
        return hook

    def _start_collection(self, used: set[torch.device]) -> Collection | None:
        self._attach_updates()
        if _core.disabled():
            reason: str | None = "GRADWATCH_DISABLE is set"
        elif others := used - {self._home, devices.CPU}:
            reason = f"the model is on several devices ({self._home}, {min(map(str, others))})"
        else:
            reason = devices.why_not_served(self._home)
        if reason is None:
            try:
                return Collection(
                    self.options, self._roots, self.pieces, self.group, self._home, self.updates
                )
            except Exception as error:
                reason = f"collection could not start ({describe(error)})"
        self._complain(
            "off",
            f"{reason}, so nothing is observed or sent; PyTorch supplies the flag and the norm",
        )
        return None

    def _attach_updates(self) -> None:
        self.updates.attach(self._before_step_in_backward if self._follows else None)

    def _before_step_in_backward(self, optimizer: torch.optim.Optimizer) -> None:
        if self._parameter_ids.isdisjoint(map(id, parameters_of(optimizer))):
            return
        self.updates.stepped_in_backward = True
        if self.collection is None or not self.collection.read_before_update(optimizer):
            self._missed_gradients = True

    def set_optimizers(self, optimizers: list[torch.optim.Optimizer]) -> None:
        if not self._follows:
            raise ValueError("optimizer cannot be replaced under this framework; attach again")
        if self._ending is not None:
            return
        self.options.optimizers[:] = optimizers
        self.revision += 1
        self._attach_updates()
        if self.collection is not None:
            self.collection.hook_optimizers()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self._pause(1)
        try:
            yield
        finally:
            self._pause(-1)

    def _pause(self, change: int) -> None:
        self._pauses += change
        if self.collection is not None and self.collection.reporter.on:
            self.collection.passes.ledger.paused = self._pauses > 0
            self.collection.reporter.collector.set_paused(self._pauses > 0)

    def _complain(self, topic: str, message: str) -> None:
        if topic not in self._complaints:
            self._complaints.add(topic)
            warn(f"rank {self.group.rank}: {message}")

    def step(self, loss: Tensor | None, step: int | None) -> StepResult:
        tally = self.vote.new_ballot()
        self._exits.note_progress()
        if not torch.compiler.is_compiling():
            self._thread = threading.get_ident()
        consumed = self.updates.stepped_in_backward
        previous = self.updates.take_outcome()
        blind = None
        try:
            blind = self._cast(tally, loss, consumed)
            if self._follows:
                previous = self._movement.correct(previous, self.pieces)
        except Exception as error:
            self._switch_off(error)
            self._complain("unmeasured", f"the gradients cannot be measured ({describe(error)})")
            fallback.abstain(tally)
        self.actions.read_mail()
        if self.actions.inbox.reason_to_stop is not None:
            fallback.ask_to_stop(tally)
        if self._saved:
            self._saved = False
            fallback.say_saved(tally)
        self.vote.count(tally)
        self._note_blindness(
            blind if self.vote.possible else "the all-reduce in watch.step has failed"
        )
        if self._on_gradient_sums is not None:
            self._on_gradient_sums(self.collection.read_gradients() if self.collection else None)
        self._report(tally, step, previous)
        self._latest = tally, self._mark_of_scale()
        self.actions.act(tally)
        stops_on_overflow = self.options.stop_on is not None and not self.updates.guarded
        return StepResult(tally, self._result_device, stops_on_overflow)

    @property
    def latest_tally(self) -> Tensor | None:
        return None if self._latest is None else self._latest[0]

    def _mark_of_scale(self) -> object:
        """Changes when the loss scale may have, and is read without waiting for the device."""
        scale = None if self.options.scaler is None else self.options.scaler._scale
        return None if scale is None else (id(scale), scale._version)

    def rerun(self, closure: Callable[[], object], captured: Step | None) -> Rerun:
        actions = self.actions
        step = captured or actions.batches.last
        if step is None:
            raise RuntimeError("rerun needs a step to run again: call watch.step, or pass capture=")
        live = captured is None and self._latest is not None
        if live and any(row[0] for row in self.group.gather([self.updates.applied])):
            self._complain(
                "late", "watch.rerun must come before the optimizer's step; it did nothing"
            )
            return Rerun()
        was_bad = live and self._latest is not None and saw_nonfinite(self._latest[0])
        same_scale = self._latest is not None and self._latest[1] == self._mark_of_scale()
        found = Rerun()
        if was_bad:
            actions.post_rerun(None)
        try:
            muted = self.collection.reporter.muted if self.collection else contextlib.nullcontext
            with self.paused(), muted():
                found = rerun(
                    closure,
                    step,
                    was_bad and same_scale,
                    batches=actions.batches,
                    pieces=self.pieces,
                    roots=self._roots(),
                    group=self.group,
                )
        finally:
            if was_bad:
                actions.post_rerun(found)
                actions.read_mail(wait=True)
        return found

    def _report_absence(self, tally: Tensor) -> None:
        """Reports a step that the other ranks took without this one."""
        if self.collection is not None:
            self.collection.cast_nothing(self.vote.new_ballot())
        self.updates.note_outcome(_core.Outcome.unknown)
        self._report(tally, None, _core.Outcome.unknown)

    def _report(self, tally: Tensor, step: int | None, previous: _core.Outcome) -> None:
        self.actions.end_step(step)
        if self.collection is not None:
            self.collection.finish(tally, step, previous)
            if not self.collection.reporter.on:
                self._end_collection(previous, Ending())

    def _cast(self, ballot: Tensor, loss: Tensor | None, consumed: bool) -> str | None:
        """Returns why the gradients could not be measured, if so."""
        if self.placements is None or (self._changes is not None and self._changes.changed()):
            # What an optimizer has consumed in this step was read under the old layout.
            self._missed_gradients |= consumed
            self.placements = self._place()
        gradients = [piece.grad() for piece in self.pieces]
        scales = self.updates.gradient_scales(self.pieces)
        missed, self._missed_gradients = self._missed_gradients, False
        blind = _GONE if missed else None
        if not missed and not consumed:
            blind = self._why_no_gradients(gradients, loss)
        if self.collection is None or not self.collection.cast(ballot, gradients, scales, loss):
            each = fallback.scale_of_each(scales, len(gradients))
            copies = (placement.copies for placement in self.placements)
            fallback.cast(ballot, zip(gradients, copies, each, strict=True), loss)
        if blind:
            fallback.void(ballot)
        doubt, self._doubt = self._doubt, None
        if doubt is not None:
            fallback.void_if(ballot, doubt)
        return blind

    def _why_no_gradients(self, gradients: list[Tensor | None], loss: Tensor | None) -> str | None:
        """If there are none because they were made or used where they could not be read."""
        if not self._follows or self.collection is None or not self.collection.reporter.on:
            return None
        if any(gradient is not None for gradient in gradients) or not any(
            piece.shows_own_grad and piece.parameter.requires_grad for piece in self.pieces
        ):
            return None
        ledger = self.collection.passes.ledger
        if ledger.saw_backward:
            return None if ledger.gradients_were_cleared() else _GONE
        elsewhere = loss is not None and loss.grad_fn is not None and not ledger.has_pass
        return "the loss does not come from the model that the Watch has" if elsewhere else None

    def note_unwatched(self, reason: str) -> None:
        if self.collection is not None:
            self.collection.reporter.collector.note_unwatched(reason)

    def _note_blindness(self, reason: str | None) -> None:
        self._blind_steps = self._blind_steps + 1 if reason else 0
        if self._blind_steps == _BLIND_STEPS:
            self.note_unwatched(f"{reason}, so the norm is not known")

    def _place(self) -> list[Placement]:
        first = self.placements is None
        try:
            # The model may have been sharded, or its lazy layers built, since construction.
            self.pieces = self._find()
            gradients = [piece.grad() for piece in self.pieces]
        except Exception:
            if first:
                self._layout.resolve([], [])  # The others are waiting.
            raise
        layout = self._layout
        placements = layout.resolve(self.pieces, gradients) if first else layout.follow(self.pieces)
        self.all_replicated = all(where.copies == len(self.group.ranks) for where in placements)
        self._parameter_ids = {id(piece.parameter) for piece in self.pieces}
        self.revision += 1
        if self._follows:
            self._changes = ParameterChanges(self._roots(), self.options.optimizers)
        if self.collection is not None:
            self.collection.place(self.pieces, placements)
        return placements

    def _switch_off(self, error: Exception) -> None:
        if self.collection is not None:
            self._complaints.add("unmeasured")  # One line is enough.
            self.collection.reporter.fail(error)

    def _end_collection(self, last: _core.Outcome, ending: Ending) -> None:
        collection, self.collection = self.collection, None
        if collection is not None:
            # The device may be what failed, and nothing here may raise into the job.
            with contextlib.suppress(Exception):
                collection.close(last, ending)

    def will_end_by(self, error: BaseException | None) -> None:
        self._ending = self._ending or Ending.by(error)

    def close(self) -> None:
        if os.getpid() != self._pid:
            return  # A forked child has no goodbye to say.
        self._ending = ending = self._ending or self._exits.find()
        self._exits.close()
        # Alone, a rank has nobody else to blame.
        secondary = len(self.group.ranks) > 1 and (ending.secondary or not self.vote.possible)
        last = self._movement.if_unseen(self.updates.take_outcome())
        self.actions.before_goodbye()
        self._end_collection(last, dataclasses.replace(ending, secondary=secondary))
        self.actions.close()
        self.updates.close()
        self.hooks.close()
        self._join_hooks.close()
        self._on_gradient_sums = None  # It refers back to this session, and so to the model.
        self.vote.close()
