"""Keeps a rank voting after it has run out of data under DDP's Join."""

import collections
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.join import JoinHook

from gradwatch import _core, _fallback

if TYPE_CHECKING:
    from gradwatch._session import Session


class VotingJoinHook(JoinHook):
    """Wraps DDP's own hook.

    A joined rank sees the others' backward passes but not their steps. So it starts one vote, as
    unmeasured, for each pass that reduces gradients, which is at least one for each step, and does
    not wait for it. At the end all ranks make up the difference.
    """

    def __init__(self, inner: Any, session: "Session") -> None:
        self._inner = inner
        self._session = session
        self._started: collections.deque[tuple[Any, Tensor]] = collections.deque()

    def main_hook(self) -> None:
        self._inner.main_hook()
        if self._inner.ddp.require_forward_param_sync:  # It has just learnt whether they reduced.
            self._guarded(self._start_vote)

    def post_hook(self, is_last_joiner: bool) -> None:
        self._inner.post_hook(is_last_joiner)
        votes = self._session.votes
        most = torch.tensor([votes], device=self._session.group.device)
        dist.all_reduce(most, dist.ReduceOp.MAX, self._inner.ddp.process_group)
        for _ in range(int(most) - votes):
            self._guarded(self._start_vote)
        self._guarded(lambda: self._report(wait=True))

    def _guarded(self, action: Callable[[], None]) -> None:
        if self._session.voting:
            try:
                action()
            except Exception as error:
                self._session.stop_voting(error)

    def _start_vote(self) -> None:
        self._report(wait=False)
        ballot = self._session.new_ballot()
        _fallback.abstain(ballot)
        self._started.append((self._session.group.start_sum(ballot), ballot))
        self._session.votes += 1

    def _report(self, wait: bool) -> None:
        while self._started and (wait or self._started[0][0].is_completed()):
            work, tally = self._started.popleft()
            work.wait()
            if tally[_core.UNMEASURED] < tally[_core.VOTERS]:  # Or nobody took a step.
                self._session.report_absence(tally)
