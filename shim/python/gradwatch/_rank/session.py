"""One Watch's life: it joins the vote, votes at every step whatever else fails, and leaves."""

import contextlib
import dataclasses
import functools
import itertools
import os
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gradwatch import _core
from gradwatch._core import Kind, Outcome, Read, on_error
from gradwatch._log import SayOnce, describe, topic_of
from gradwatch._options import Options
from gradwatch._rank.actions import Actions
from gradwatch._rank.ending import Ending, Exits
from gradwatch._rank.framework import PYTORCH, Framework
from gradwatch._rank.optimizer_steps import OptimizerSteps
from gradwatch._rank.stopping import protect
from gradwatch._result import StepResult
from gradwatch._torch import private
from gradwatch._torch.loop import Loop
from gradwatch._torch.model import devices, names
from gradwatch._torch.model.layout import Layout, Placement
from gradwatch._torch.model.movement import Movement
from gradwatch._torch.model.pieces import find_pieces
from gradwatch._torch.model.tensors import all_finite, parameters_of
from gradwatch._torch.model.updates import Updates
from gradwatch._torch.patches import Call, Patches
from gradwatch._torch.readers.gradients import Sums
from gradwatch._torch.readers.reader import Job
from gradwatch._torch.readers.readers import Readers
from gradwatch._torch.rerun.batches import Step
from gradwatch._torch.rerun.rerun import Rerun, outcome_of, rerun
from gradwatch._torch.vote import fallback
from gradwatch._torch.vote.group import VoteGroup, has_nccl
from gradwatch._torch.vote.join import VotingJoinHook
from gradwatch._torch.vote.tally import saw_nonfinite
from gradwatch._torch.vote.vote import Vote

# The daemon hears that a rank is unwatched after this many such steps in a row. A rank that is
# about to fail anyway, because a peer has gone, should not add a warning.
_BLIND_STEPS = 3
_GONE = "the gradients are gone by the time of watch.step"


class _Reading(NamedTuple):
    tally: Tensor
    loss: Tensor | None
    blind: str | None  # Why the gradients could not be measured.


class Session:
    """A step is one or more of `read`, which is collective, and then `end`, which is not."""

    def __init__(self, options: Options, framework: Framework = PYTORCH) -> None:
        self.options = options
        self.updates = framework.updates or Updates(options.optimizers, options.scaler)
        self._roots = find_roots = functools.partial(framework.roots_of, options.models)
        self._find = framework.find_pieces or (
            lambda: framework.choose_pieces(find_pieces(find_roots(), options.optimizers))
        )
        self._follows = framework.find_pieces is None
        self.pieces = self._find()
        self._parameter_ids = {id(piece.parameter) for piece in self.pieces}
        self.placements: list[Placement] | None = None
        self.revision = 0  # Rises whenever the pieces or the optimizers have changed.
        self.all_replicated = False
        self.latest_tally: Tensor | None = None
        self.gradient_sums: list[Sums | None] | None = None  # See `end`.
        self._pid = os.getpid()
        self._snapshot: _core.Snapshot | None = None
        self._movement = Movement()
        self._missed_gradients = False  # In this step's backward pass.
        self._blind_steps = 0
        self._latest_scale: object = None
        self._ending: Ending | None = None
        self.before_close: list[Callable[[], object]] = []
        self.tells_of_crash = True  # If not, another job of this process does.
        self.shares_nans = True  # A rank's bad gradient is in the others' by the time of the vote.

        every = (
            tensor for model in options.models for tensor in (*model.parameters(), *model.buffers())
        )
        tensors = [piece.parameter for piece in self.pieces] or list(every)
        if any(tensor.is_meta for tensor in tensors):
            raise ValueError(
                "model has parameters on the meta device; create the Watch once it is built"
            )
        home = devices.home_of(tensors, has_nccl(options.group))
        self._result_device = tensors[0].device if tensors else home
        self.group = group = VoteGroup(
            options.group, home, options.job, options.address, options.timeout
        )
        self.vote = Vote(group)
        self.layout = Layout(self.pieces, options.replicas, group.rank, group.ranks, group.gather)
        self.say = SayOnce(group.rank)
        self.rank = _core.Rank(_core.StopOn[options.stop_on or "never"])
        self.loop = Loop(self.rank, alone=len(group.ranks) == 1)
        self.rank.names_rows = framework.batch_first and not any(
            vars(each).get("batch_first") is False for each in names.modules_of(find_roots())
        )
        self.patches, self._join_hooks = Patches(self._fail), Patches(self._fail)

        known = [*names.names_by_id(find_roots()).values(), *(piece.name for piece in self.pieces)]
        names.warn_if_unmatched("include", options.include, known)
        names.warn_if_unmatched("exclude", options.exclude, known)
        self.readers = self._start_readers(home, {tensor.device for tensor in tensors}, framework)
        self.actions = Actions(
            options, self.rank, group.rank, group.rank == group.ranks[0], home, self.say
        )
        self.exits = Exits(self.patches)
        self.optimizer_steps = OptimizerSteps(
            self.updates, self.loop, self._tell, self._before_step_in_backward, self.patches
        )
        if self.readers is not None:
            self.readers.passes.on_pass = self.actions.enter_pass
        if options.resumed_from is not None:
            protect(options.resumed_from)
            self.rank.set_resumed_from(os.fsencode(options.resumed_from))
        join_numbers = itertools.count()
        for layer in (layer for root in find_roots() for layer in root.layers):
            if isinstance(layer, nn.parallel.DistributedDataParallel) and len(group.ranks) > 1:
                self.patches.patch(
                    layer, "join_hook", after=functools.partial(self._join, join_numbers)
                )
            elif isinstance(layer, nn.DataParallel) and len(layer.device_ids) > 1:
                self.note_unwatched(
                    "nn.DataParallel runs copies of the model, whose activations are not read"
                )

    def _start_readers(
        self, home: torch.device, used: set[torch.device], framework: Framework
    ) -> Readers | None:
        reason: str | None = "GRADWATCH_DISABLE is set"
        if others := used - {home, devices.CPU}:
            reason = f"the model is on several devices ({home}, {min(map(str, others))})"
        elif not _core.disabled():
            reason = devices.why_not_served(home)
        if reason is None:
            parts = (
                self.options,
                self.rank,
                home,
                self.updates,
                self.loop,
                self._roots,
                framework.may_hook,
            )
            job = functools.partial(
                Job, *parts, self.group.rank, len(self.group.ranks) == 1, self.pieces
            )
            try:
                return Readers(job, self.group, self.say)
            except Exception as error:  # noqa: BLE001
                reason = f"collection could not start ({describe(error)})"
        self.say(
            f"{reason}, so nothing is observed or sent; PyTorch supplies the flag and the norm"
        )
        return None

    def _tell(self, event: str, *args: object) -> None:
        if self.readers is not None:
            self.readers.tell(event, *args)

    def _fail(self, error: Exception) -> None:
        self.note_unwatched(
            f"a part of the job cannot be followed ({describe(error)})", topic_of(error)
        )

    def note_unwatched(self, reason: str, topic: str = "") -> None:
        self.rank.note_unwatched(reason)
        self.say(reason, topic)

    def note_own_gradients(self, why: str) -> None:
        self.rank.note_unseen(
            "the averaged gradient", f"{why}, so the norm is the RMS of the ranks' norms"
        )

    def _join(self, numbers: Iterator[int], call: Call) -> None:
        self._join_hooks.close()
        call.result = hook = VotingJoinHook(
            call.result, self.vote, next(numbers), self._report_absence
        )
        self._join_hooks.before_forward(hook.ddp, hook.before_pass)
        self._join_hooks.on_close(hook.retire)

    def _before_step_in_backward(self, optimizer: torch.optim.Optimizer) -> None:
        if self._follows and not self._parameter_ids.isdisjoint(map(id, parameters_of(optimizer))):
            self.loop.updated_in_backward = True
            was_missed, self._missed_gradients = self._missed_gradients, True
            if self.readers is not None and self.readers.gradients.read_before_update(optimizer):
                self._missed_gradients = was_missed

    def set_optimizers(self, optimizers: list[torch.optim.Optimizer]) -> None:
        if not self._follows:
            raise ValueError("optimizer cannot be replaced under this framework; attach again")
        if self._ending is None:
            self.options.optimizers[:] = optimizers
            self.revision += 1
            self.optimizer_steps.follow()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self.loop.paused = self.rank.pause(True)
        try:
            yield
        finally:
            self.loop.paused = self.rank.pause(False)

    def checkpoint(self, path: str, held: bool = False) -> None:
        """One that is `held` is still being written, until the Rank's `release_checkpoint`."""
        if self.readers is None or os.getpid() != self._pid:
            return
        protect(path)
        saved: dict[int, Tensor | None] = {}
        with on_error(self.readers.fail):
            # Another thread may be in the middle of changing the weights.
            if threading.current_thread() is self.exits.thread and not devices.capturing():
                devices.wait_for(self.group.device)  # Only the device has counted a graph's steps.
                if self.options.every[Kind.param]:
                    self.readers.tell("add_saved", saved)
            self.rank.declare_checkpoint(os.fsencode(path), saved, self.updates.rates(), held)

    def read(
        self,
        loss: Tensor | None,
        *,
        votes: bool = True,
        blind: str | None = None,
        doubt: Tensor | None = None,
    ) -> None:
        """Reads the gradients. The reason `blind`, or the flag `doubt`, voids the norm."""
        tally = self.vote.new_ballot()
        blind = self._cast(tally, loss, votes) or blind
        if blind or doubt is not None:
            fallback.void(tally, None if blind else doubt)
        for entry in self.rank.requests():
            tally[entry].fill_(1)
        self.loop.reading, self.loop.is_apart = _Reading(tally, loss, blind), True
        if votes:
            self.count()

    def count(self) -> None:
        """Collective. It makes the latest reading that of all ranks."""
        self.vote.count(self.loop.reading.tally)
        self.loop.is_apart = False

    def end(self, step: int | None, *, sums: bool = False) -> StepResult:
        """With `sums`, it waits for the device, and sets `gradient_sums` for each piece."""
        (tally, loss, blind), consumed = self.loop.reading, self.loop.updated_in_backward
        blind = blind if self.vote.possible else "the all-reduce in watch.step has failed"
        self.rank.votes_apart = self.loop.is_apart
        self.exits.note_progress()
        if self.rank.on and not self.rank.has_cast():  # A pass has come since the vote.
            self._cast(self.vote.new_ballot(), loss, votes=False)
        self._blind_steps = self._blind_steps + 1 if blind else 0
        if self._blind_steps == _BLIND_STEPS and self.rank.on:
            self.note_unwatched(f"{blind}, so the norm is not known")
        self.gradient_sums = (
            self.readers.gradients.sums() if sums and self.readers and self.rank.on else None
        )
        self._finish(tally, step)
        self.actions.act()
        stops = self.options.stop_on is not None and not self.updates.guarded
        if stops and self.loop.ends_step and saw_nonfinite(tally):  # They may have been repaired.
            can_tell = self.shares_nans and not (consumed or self.loop.is_late)
            stops = not (can_tell and all_finite(piece.grad() for piece in self.pieces))
        return StepResult(tally, self._result_device, stops)

    def _finish(self, tally: Tensor, step: int | None) -> None:
        updated, previous = self.loop.updated_in_backward, Outcome.unknown
        # Weights that the vote has not read are read now, if at all.
        updated |= self.loop.is_late and self.rank.on and self.rank.at_vote(Kind.param) != Read.yes
        self.latest_tally, random = tally, self.actions.end_step(step)
        try:
            self.optimizer_steps.at_step_end()
            previous = self.loop.end_step()
            previous = self._movement.correct(previous, self.pieces) if self._follows else previous
            self._latest_scale = self._mark_of_scale()
            if self.readers is not None:
                self.readers.finish(tally, step, previous, updated, random)
        except Exception as error:  # noqa: BLE001
            self._switch_off(error)
        if self.readers is not None and not self.rank.on:
            self._close_readers(previous, Ending())

    def _report_absence(self, tally: Tensor) -> None:
        """Reports a step that the other ranks took without this one."""
        ballot = self.vote.new_ballot()
        self.rank.cast(ballot.data_ptr())
        self.loop.outcome = Outcome.unknown
        self._finish(tally, None)
        self.loop.outcome = Outcome.unknown

    def _cast(self, ballot: Tensor, loss: Tensor | None, votes: bool) -> str | None:
        """Fills the ballot. Returns why the gradients could not be measured, if so."""
        consumed, readers = self.loop.updated_in_backward, self.readers
        try:
            meets = votes and not self.layout.is_resolved
            if meets or self.placements is None or (self._snapshot and self._snapshot.changed()):
                # What an optimizer has consumed in this step was read under the old layout.
                self._missed_gradients |= consumed
                self.place(meets)
            gradients = [piece.grad() for piece in self.pieces]
            scales = self.updates.gradient_scales(self.pieces)
            missed, self._missed_gradients = self._missed_gradients, False
            blind = (
                _GONE if missed else None if consumed else self._why_no_gradients(gradients, loss)
            )
            try:
                if readers is not None and self.rank.on:
                    readers.gradients.cast(ballot, gradients, scales, loss)
            except Exception as error:  # noqa: BLE001
                self._switch_off(error)
            if not self.rank.on:
                each = fallback.scale_of_each(scales, len(gradients))
                copies = (placement.copies for placement in self.placements or ())
                fallback.cast(ballot, zip(gradients, copies, each, strict=True), loss)
        except Exception as error:  # noqa: BLE001
            self._switch_off(error)
            fallback.abstain(ballot)
            return None
        return blind

    def _why_no_gradients(self, gradients: list[Tensor | None], loss: Tensor | None) -> str | None:
        """If there are none because they were made or used where they could not be read."""
        if not self._follows or self.readers is None or any(each is not None for each in gradients):
            return None
        if not any(piece.shows_own_grad and piece.parameter.requires_grad for piece in self.pieces):
            return None
        if self.loop.saw_backward:
            return None if self.readers.passes.gradients_were_cleared() else _GONE
        elsewhere = loss is not None and loss.grad_fn is not None and not self.loop.passes
        return "the loss does not come from the model that the Watch has" if elsewhere else None

    def place(self, meets: bool) -> None:
        """Finds the pieces anew. If it `meets` the other ranks, it finds which hold copies."""
        try:
            # The model may have been sharded, or its lazy layers built, since construction.
            self.pieces = self._find()
            gradients = [piece.grad() for piece in self.pieces]
        except Exception:
            if meets:
                self.layout.resolve([], [])  # The others are waiting.
            raise
        self.placements = (
            self.layout.resolve(self.pieces, gradients)
            if meets
            else self.layout.follow(self.pieces)
        )
        if self.layout.unreduced:
            self.note_own_gradients(f'each rank has its own for "{self.layout.unreduced}"')
        self.all_replicated = all(
            where.copies == len(self.group.ranks) for where in self.placements
        )
        self._parameter_ids = {id(piece.parameter) for piece in self.pieces}
        self.revision += 1
        if self.readers is not None:
            self.readers.place(self.pieces, self.placements)
        with on_error(self._fail):
            modules = names.modules_of(self._roots()) if self._follows else []
            tables = (
                list(map(table, modules))
                for table in (private.module_table, private.parameter_table)
            )
            self._snapshot = _core.Snapshot(*tables, self.options.optimizers)

    def _switch_off(self, error: Exception) -> None:
        if self.readers is not None:
            self.readers.fail(error)
        elif self._ending is None:
            self.say(f"the gradients cannot be measured ({describe(error)})", topic_of(error))

    def _mark_of_scale(self) -> object:
        """Changes when the loss scale may have, and is read without waiting for the device."""
        with on_error(functools.partial(self.say.failure, "the loss scale cannot be followed")):
            scale = self.updates.scaler and private.loss_scale(self.updates.scaler)
            return None if scale is None else (id(scale), private.version(scale))
        return object()

    def rerun(self, closure: Callable[[], object], captured: Step | None) -> Rerun:
        batches, tally = self.actions.batches, None if captured else self.latest_tally
        if (step := captured or batches.last) is None:
            raise RuntimeError("rerun needs a step to run again: call watch.step, or pass capture=")
        is_late = self.loop.outcome == Outcome.applied
        if tally is not None and any(row[0] for row in self.group.gather([is_late])):
            self.say("watch.rerun must come before the optimizer's step; it did nothing")
            return Rerun()
        was_bad, found = tally is not None and saw_nonfinite(tally), Rerun()
        comparable = was_bad and self._latest_scale == self._mark_of_scale()
        if was_bad:
            self.rank.post_rerun(_core.RerunOutcome.pending, "", False, "", "", 0)
        try:
            with self.paused(), self.readers.muted() if self.readers else contextlib.nullcontext():
                found = rerun(
                    closure,
                    step,
                    comparable,
                    batches=batches,
                    pieces=self.pieces,
                    roots=self._roots(),
                    group=self.group,
                )
        finally:
            if was_bad:
                where = found.module or "", found.source or "", found.rank or 0
                self.rank.post_rerun(
                    outcome_of(found), found.operator or "", found.only_read, *where
                )
                self.rank.read_mail(True)
        return found

    def _close_readers(self, last: Outcome, ending: Ending) -> None:
        readers, self.readers = self.readers, None
        # The device may be what failed, and nothing here may raise into the job.
        with contextlib.suppress(Exception):
            if readers is not None:
                readers.close(last, *dataclasses.astuple(ending))

    def will_end_by(self, error: BaseException | None) -> None:
        self._ending = self._ending or Ending.by(error)

    def close(self) -> None:
        if os.getpid() != self._pid:
            return  # A forked child has no goodbye to say.
        self._ending = ending = self._ending or self.exits.find()
        while self.before_close:
            with on_error(self._fail):
                self.before_close.pop(0)()
        ending = Ending(interrupted=True) if ending.crash and not self.tells_of_crash else ending
        # Alone, a rank has nobody else to blame.
        secondary = len(self.group.ranks) > 1 and (ending.secondary or not self.vote.possible)
        speaks = ending.crash and self.readers is not None and self.rank.is_heard()
        first = self.group.fails_first(secondary) if speaks else None
        self.optimizer_steps.at_step_end()
        self.actions.before_goodbye()
        self._close_readers(
            self._movement.if_unseen(self.loop.outcome),
            dataclasses.replace(ending, secondary=secondary, first=first),
        )
        self.actions.close()
        self._snapshot = None
        for patches in (self._join_hooks, self.patches):
            patches.close()
        self.vote.close()
