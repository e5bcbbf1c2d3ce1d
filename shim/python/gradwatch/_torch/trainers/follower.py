"""Ends the steps of a loop that does not call `watch.step`, and does what its user would."""

import copy
import functools
import os
import shutil
import types
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from gradwatch._core import on_error
from gradwatch._log import say_unwatched, warn
from gradwatch._options import Options, check_path
from gradwatch._rank import scalars
from gradwatch._rank.actions import parse
from gradwatch._rank.framework import PYTORCH, Framework
from gradwatch._rank.session import Session
from gradwatch._rank.stopping import asked_by_run, exit_for_stop, protect
from gradwatch._result import StepResult
from gradwatch._torch.patches import Call, Patches
from gradwatch._torch.trainers.options import TrainerOptions
from gradwatch._torch.trainers.trackers import Trackers, Values, flattened
from gradwatch._torch.vote.tally import saw_bad_loss
from gradwatch._watch import Watch, session_of

_MOST_RERUNS = 8
_MOST_STEPS_IN_DOUBT = 100  # For which a checkpoint is put off.


def refuse_saves(owner: Any, *methods: str) -> Patches:
    """For a trainer that has been stopped, and whose script goes on."""

    def refuse(call: Call) -> None:
        warn("nothing is saved, because the job was stopped for an incident")
        call.skipped = True

    patches = Patches(say_unwatched)
    for method in filter(functools.partial(hasattr, owner), methods):
        patches.patch(owner, method, refuse)
    return patches


def fresh(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Copies for a rerun, since a step may take items out of its batch."""
    return tuple(copy.copy(each) if isinstance(each, Mapping) else each for each in args)


def encoded(path: object) -> bytes:
    return os.fsencode(check_path("path", path))


def add_logged(session: Session, values: Values) -> None:
    if session.readers is not None:
        session.readers.scalars.add_logged(values)


class AdaptedWatch(Watch):
    """The Watch that an adapter gives its user."""

    def __init__(self, framework: Framework, /, *args: Any, **options: Any) -> None:
        self._framework = framework
        super().__init__(*args, **options)

    def _open(self, options: Options) -> Session:
        return Session(options, self._framework)

    def note(self, /, **values: object) -> None:
        if torch.is_grad_enabled():  # A trainer evaluates with the same code.
            super().note(**values)

    def add_loss(self, loss: Tensor) -> None:
        """Adds a micro-batch's part of the step's loss."""
        if not self._session.actions.batches.replaying:
            self._session.loop.add_loss(loss.detach().float().mean())


class Follower:
    """Every rank decides alike. With none of its options and no `stop_on`, it never waits."""

    def __init__(self, *args: Any, framework: Framework = PYTORCH, **options: Any) -> None:
        self.options = TrainerOptions.take_from(options)
        # Otherwise the trainer would rotate its checkpoints until `run` had killed it.
        self._stops_unasked = not options.get("stop_on") and asked_by_run() is not None
        if self._stops_unasked:
            options["stop_on"] = asked_by_run()
        self.watch = AdaptedWatch(framework, *args, **options)
        self.session = session = session_of(self.watch)
        self.patch = session.patches.patch
        self.is_scaled = session.updates.guarded  # A loss scaler skips bad steps as a routine.
        self.stopped = False
        self.skips = False  # The latest step.
        self._passes: list[Callable[[], object]] = []
        self.overflows = scalars.OverflowCount(session.group.device)
        self._was_bad = False
        self._reruns = 0
        self._steps_in_doubt: int | None = None
        session.updates.guarded |= self.options.skip_overflow
        # None for a trainer that shows its own log, which its trackers would only repeat.
        self.trackers: Trackers | None = Trackers(
            session.patches, functools.partial(add_logged, session)
        )

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()  # A spawned data loader may get a copy of the trainer.

    def end_steps_with(self, method: Callable[[], object]) -> None:
        """The Loop calls it, and must not keep the Watch alive."""
        alive = weakref.WeakMethod(method)
        self.session.loop.ends_step = lambda: (end := alive()) and end()

    def read(self) -> None:
        """Collective. When a backward pass that may be the step's last has ended."""
        if not self.session.actions.batches.replaying:
            self.session.read(self.session.loop.loss)

    def add_pass(self, again: Callable[[], object]) -> None:
        """`again` runs one micro-batch's forward and backward passes."""
        if self.options.rerun:
            self._passes.append(again)

    def end_step(
        self, step: int | None, optimizers: list[Any] | None = None, sums: bool = False
    ) -> StepResult:
        """Collective if the step has had no `read`. A callback may have changed `optimizers`."""
        session = self.session
        if self.trackers is not None:
            self.trackers.follow_imports()
        if optimizers is not None and optimizers != list(session.updates.optimizers):
            self.watch.set_optimizer(optimizers)
        if session.loop.reading is None:
            self.read()
        result, (passes, self._passes) = session.end(step, sums=sums), (self._passes, [])
        if session.latest_tally is not None:
            self.overflows.add(session.latest_tally)
        if self._steps_in_doubt is not None:
            self._steps_in_doubt += 1
        if passes and session.latest_tally is not None:
            bad = saw_bad_loss(session.latest_tally) or (
                not self.is_scaled and bool(result.overflow)
            )
            if bad and not self._was_bad and self._reruns < _MOST_RERUNS:
                self._reruns += 1
                with on_error(functools.partial(session.say.failure, "the rerun failed")):
                    session.rerun(lambda: [again() for again in passes], None)
            self._was_bad = bad
        self.skips = self.options.skip_overflow and not self.is_scaled and bool(result.overflow)
        if self.skips:  # PyTorch's optimizers leave a parameter that has no gradient alone.
            for optimizer in session.updates.optimizers:
                optimizer.zero_grad(set_to_none=True)
            session.loop.skip()
        if session.options.stop_on and not self.stopped and result.stop:
            self._stop()
        return result

    def _stop(self) -> None:
        self.stopped = True
        if self.session.group.rank == self.session.group.ranks[0]:
            self.session.rank.read_mail(True)
            reason = (text := self.session.rank.reason_to_stop()) and parse(text)
            what = f"{reason.kind} from step {reason.first_step}" if reason else "an incident"
            warn(f"stopping, and saving nothing more, because of {what}")

    def exit_if_stopped(self) -> None:
        """For a framework that has no loop to end."""
        if self.stopped:
            self.close(KeyboardInterrupt())
            exit_for_stop()

    def exit_if_stopped_unasked(self) -> None:
        """When a trainer's run has ended. Its script would not check, and would go on to save."""
        if self.stopped and self._stops_unasked:
            exit_for_stop()

    def may_save(self, can_wait: bool = False, all_ranks: bool = True) -> bool:
        """With `can_wait`, a spike that is under way is a reason to ask again later.

        Unless `all_ranks` come here, it only learns what rotation must spare.
        """
        session, rank = self.session, self.session.rank
        if not session.options.stop_on or self.stopped:
            return not self.stopped
        rank.read_mail(True)
        if not all_ranks:
            return True
        rows = [[int(rank.reason_to_stop() is not None), int(rank.in_doubt())]]
        # If a peer has gone, the job will hear of that itself.
        session.vote.attempt(lambda: rows.extend(session.group.gather(rows[0])))
        stops, doubts = map(any, zip(*rows, strict=True))
        if stops:
            self._stop()
        waited = self._steps_in_doubt or 0
        waits = can_wait and doubts and waited < _MOST_STEPS_IN_DOUBT
        self._steps_in_doubt = waited if waits else None
        return not (stops or waits)

    def must_keep(self, path: object) -> bool:
        """Whether rotation must spare it, by the daemon's word at the last `may_save`."""
        return bool(self.session.options.stop_on) and self.session.rank.spares(encoded(path))

    def spare_checkpoints_in(
        self, spare: Callable[[Any], bool], *modules: types.ModuleType
    ) -> None:
        """These delete old checkpoints with `shutil.rmtree`. `spare` says if it has kept one."""
        for module in modules:
            if self.session.options.stop_on and vars(module).get("shutil") is shutil:
                theirs = types.ModuleType("shutil")
                vars(theirs).update(vars(shutil))
                self.patch(
                    theirs,
                    "rmtree",
                    lambda call: setattr(call, "skipped", spare(call.argument(0, "path"))),
                )
                self.session.patches.replace(vars(module), "shutil", theirs)

    def note_loaded(self, path: object) -> None:
        protect(check_path("path", path))
        self.session.rank.set_resumed_from(encoded(path))

    def checkpoint_until_done(self, path: object) -> Callable[[], None]:
        """Declares a save that goes on in the background. Returns what to call when it is done."""
        self.session.checkpoint(check_path("path", path), held=True)
        return functools.partial(self.session.rank.release_checkpoint, encoded(path))

    def add_logged(self, values: object) -> None:
        """A row of the trainer's own log. Like its trackers, gradwatch takes the first rank's."""
        if self.session.group.rank == self.session.group.ranks[0]:
            add_logged(self.session, flattened(values))

    def take_scalars(self, last: bool = False) -> dict[str, float]:
        """For the trainer's own log. At its `last` row, the daemon gets a moment to answer."""
        session = self.session
        if session.actions.logger or session.group.rank != session.group.ranks[0]:
            return {}
        session.rank.read_mail(last)
        values = (
            {} if last or session.latest_tally is None else scalars.of_tally(session.latest_tally)
        )
        values |= self.overflows.take(if_risen=last)
        return values | scalars.of_incidents(session.actions.take_unlogged())

    def close(self, error: BaseException | None) -> None:
        """A run that a scheduler or a search has stopped has neither crashed nor finished."""
        # Lightning's exception is a SystemExit with no status, and the other is Optuna's.
        stopped = type(error).__name__ in ("SIGTERMException", "TrialPruned") or (
            error is None and self.stopped
        )
        self.session.will_end_by(KeyboardInterrupt() if stopped else error)
        self.watch.close()
