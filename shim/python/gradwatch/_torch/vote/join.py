"""Keeps a rank voting after it has run out of data under DDP's Join."""

import collections
import contextlib
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.join import JoinHook

from gradwatch._torch import private
from gradwatch._torch.model import devices
from gradwatch._torch.vote.tally import anyone_stepped
from gradwatch._torch.vote.vote import Vote

_KEYS = 1024  # The store keeps the announcements of this many passes.
# Seconds. Peers that are silent for longer may be waiting for this rank, in another collective.
_LISTEN_FOR = 5.0


class VotingJoinHook(JoinHook):
    """Wraps DDP's own hook.

    A joined rank sees the others' passes but not their steps. So the others announce, in the store,
    whether a vote or another pass comes after each pass, and the joined rank votes, as unmeasured,
    only when they do. On a GPU, a vote that no peer has begun would spin, and could block the
    loading of a kernel that the peers are waiting for.

    If the joined rank hears nothing, it starts a vote for each pass that reduces gradients, which
    is at least one for each step. At the end all ranks make up the difference.
    """

    def __init__(
        self, inner: Any, vote: Vote, number: int, on_step: Callable[[Tensor], None]
    ) -> None:
        """`number` counts the hooks so far. `on_step` gets the tally of each missed step."""
        self._inner, self.ddp = inner, inner.ddp
        self._vote = vote
        self._number = number
        self._on_step = on_step
        self._passes = 0
        self._announced = 0
        self._hears = self._in_charge = True
        self._started: collections.deque[tuple[Any, Tensor]] = collections.deque()
        vote.announce = lambda: self._announce("vote")

    def main_hook(self) -> None:
        self._inner.main_hook()
        self._passes += 1
        # DDP's hook has just learnt whether the other ranks reduced their gradients.
        if self.ddp.require_forward_param_sync and self._in_charge:
            self._vote.attempt(self._vote_if_they_do)

    def post_hook(self, is_last_joiner: bool) -> None:
        self.retire()
        votes = self._vote.held
        most = torch.tensor([votes], device=self._vote.group.device)
        dist.all_reduce(most, dist.ReduceOp.MAX, self.ddp.process_group)
        for _ in range(int(most) - votes):
            self._vote.attempt(self._start_vote)
        self._vote.attempt(lambda: self._report(wait=True))
        self._inner.post_hook(is_last_joiner)

    def retire(self) -> None:
        """Of several models in a Join, only the last one's hook votes and announces."""
        self._in_charge = False

    def before_pass(self, module: object, args: object, kwargs: object) -> None:
        if not torch.compiler.is_compiling():
            self._announce("pass")
            self._passes += 1

    def _announcement(self, event: str) -> tuple[str, str]:
        return f"join/{self._passes % _KEYS}", f"{self._number}:{self._passes}:{event}"

    def _announce(self, event: str) -> None:
        if self._in_charge and self._announced < self._passes:
            self._announced = self._passes
            with contextlib.suppress(Exception):  # A rank that hears nothing still votes.
                if private.join_config(self.ddp).enable:
                    self._vote.group.store.set(*self._announcement(event))

    def _listen(self) -> str | None:
        """What the others do after this pass."""
        group = self._vote.group
        key, prefix = self._announcement("")
        devices.wait_for(group.device)  # Until their backward pass has ended.
        started = time.monotonic()
        while (waited := time.monotonic() - started) < _LISTEN_FOR:
            heard: str = group.store.get(key).decode() if group.store.check([key]) else ""
            if heard.startswith(prefix):
                return heard.removeprefix(prefix)
            time.sleep(0.0002 + waited / 10)
        self._hears = False
        return None

    def _vote_if_they_do(self) -> None:
        if not self._hears or self._listen() != "pass":
            self._start_vote()

    def _start_vote(self) -> None:
        self._report(wait=False)
        self._started.append(self._vote.start_abstaining())

    def _report(self, wait: bool) -> None:
        while self._started and (wait or self._started[0][0].is_completed()):
            work, tally = self._started.popleft()
            work.wait()
            if anyone_stepped(tally):
                self._on_step(tally)
