"""What an adapter does about trouble, since its user has no loop in which to do it."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

from gradwatch import _options
from gradwatch._log import describe, warn
from gradwatch._result import StepResult
from gradwatch._session import Session
from gradwatch._vote.tally import saw_bad_loss

_MOST_RERUNS = 8
_MOST_STEPS_IN_DOUBT = 100  # For which a checkpoint is put off.


@dataclasses.dataclass(frozen=True)
class Wishes:
    """The options that adapters have beside those of `Watch`."""

    skip_overflow: bool = False
    rerun: bool = False

    @staticmethod
    def take_from(options: dict[str, Any]) -> "Wishes":
        names = [field.name for field in dataclasses.fields(Wishes)]
        return Wishes(*(_options.check_flag(name, options.pop(name, False)) for name in names))


class Response:
    """Every rank decides alike. With no wish and no `stop_on`, it never waits for the device."""

    def __init__(self, session: Session, wishes: Wishes) -> None:
        self._session = session
        self._wishes = wishes
        self._scaled = session.updates.guarded  # A loss scaler skips bad steps as a routine.
        self._passes: list[Callable[[], object]] = []
        self._was_bad = False
        self._reruns = 0
        self._steps_in_doubt: int | None = None
        self.stopped = False
        self.skips = False  # The latest step.
        if wishes.skip_overflow:
            session.updates.note_guard()

    def note_scaler(self) -> None:
        self._scaled = True
        self._session.updates.note_guard()

    def add_pass(self, again: Callable[[], object]) -> None:
        """`again` runs one micro-batch's forward and backward passes."""
        if self._wishes.rerun:
            self._passes.append(again)

    def after_vote(self, result: StepResult) -> None:
        passes, self._passes = self._passes, []
        if self._steps_in_doubt is not None:
            self._steps_in_doubt += 1
        if passes:
            bad = saw_bad_loss(result._tally) or (not self._scaled and bool(result.overflow))
            if bad and not self._was_bad and self._reruns < _MOST_RERUNS:
                self._rerun(passes)
            self._was_bad = bad
        self.skips = self._wishes.skip_overflow and not self._scaled and bool(result.overflow)
        if self._session.options.stop_on and not self.stopped and result.stop:
            self._stop()

    def _rerun(self, passes: list[Callable[[], object]]) -> None:
        self._reruns += 1
        try:
            self._session.rerun(lambda: [again() for again in passes], None)
        except Exception as error:
            warn(f"the rerun failed ({describe(error)}). Training goes on.")

    def _stop(self) -> None:
        self.stopped = True
        session = self._session
        if session.group.rank == session.group.ranks[0]:
            reason = session.actions.inbox.reason_to_stop
            what = f"{reason.kind} from step {reason.first_step}" if reason else "an incident"
            warn(f"stopping, and saving nothing more, because of {what}; see `gradwatch explain`")

    def may_save(self, can_wait: bool = False) -> bool:
        """Collective. With `can_wait`, a spike that is under way is a reason to ask again later."""
        session = self._session
        if not session.options.stop_on or self.stopped:
            return not self.stopped
        session.actions.read_mail(wait=True)
        inbox = session.actions.inbox
        rows = [[int(inbox.reason_to_stop is not None), int(inbox.in_doubt())]]
        # If a peer has gone, the job will hear of that itself.
        with contextlib.suppress(Exception):
            rows = session.group.gather(rows[0])
        stops, doubts = zip(*rows, strict=True)
        if any(stops):
            self._stop()
            return False
        waited = self._steps_in_doubt or 0
        waits = can_wait and any(doubts) and waited < _MOST_STEPS_IN_DOUBT
        self._steps_in_doubt = waited if waits else None
        return not waits

    def must_keep(self, path: Any) -> bool:
        """Whether rotation must spare it, by the daemon's word at the last `may_save`."""
        session = self._session
        spares = session.actions.rotation.spares
        return bool(session.options.stop_on) and spares(_options.check_path("path", path))
