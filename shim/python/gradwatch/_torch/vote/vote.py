"""A rank's side of the vote: one all-reduce in each step, whatever else has failed."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradwatch import _core
from gradwatch._core import on_error
from gradwatch._log import describe, warn
from gradwatch._torch.vote import fallback
from gradwatch._torch.vote.group import VoteGroup


class Vote:
    """Turns this rank's ballot into the job's tally. After one failure the vote stays off."""

    def __init__(self, group: VoteGroup) -> None:
        self.group = group
        self._spare_ballot = torch.zeros(_core.VOTE_SIZE, dtype=torch.float64, device=group.device)
        self._on = len(group.ranks) == 1 or group.store is not None
        self.held = 0  # How many votes this rank has taken part in.
        self.announce: Callable[[], None] | None = None  # Called before each vote.

    @property
    def possible(self) -> bool:
        return self._on or len(self.group.ranks) == 1

    def new_ballot(self) -> Tensor:
        try:
            return torch.empty_like(self._spare_ballot)
        except torch.cuda.OutOfMemoryError:
            return self._spare_ballot  # The other ranks are waiting for this one's vote.

    def count(self, ballot: Tensor) -> None:
        """Makes `ballot` the tally, in place. Never raises."""
        if self._on and len(self.group.ranks) > 1:
            self.attempt(lambda: self._sum(ballot))
            if not self._on:
                fallback.abstain(ballot)
        elif not self.possible:
            fallback.void(ballot)

    def _sum(self, ballot: Tensor) -> None:
        if self.announce is not None:
            self.announce()
        self.group.sum(ballot)
        self.held += 1

    def start_abstaining(self) -> tuple[Any, Tensor]:
        """Begins a vote as unmeasured. Returns the work to wait for, and the tally to be."""
        ballot = self.new_ballot()
        fallback.abstain(ballot)
        work = self.group.start_sum(ballot)
        self.held += 1
        return work, ballot

    def attempt(self, action: Callable[[], object]) -> None:
        """Runs an action that votes, unless the vote is off. An error in it turns the vote off."""
        if self._on:
            with on_error(self._fail):
                action()

    def _fail(self, error: Exception) -> None:
        self._on = False
        warn(
            f"rank {self.group.rank}: the all-reduce in watch.step failed, most likely because "
            f"another rank has gone, or has left out watch.step ({describe(error)}). "
            "From now on the norm is NaN."
        )

    def close(self) -> None:
        self._on = False
        self.announce = None
        with contextlib.suppress(Exception):
            self.group.close()
