"""Everything that is observed and sent. An error in here switches it off, and goes no further."""

import os
from collections.abc import Callable

import torch
from torch import Tensor

from gradwatch._core import Kind, Objective, Outcome, Read
from gradwatch._model import devices, names
from gradwatch._model.ending import Ending
from gradwatch._model.layout import Placement
from gradwatch._model.pieces import Piece
from gradwatch._model.tensors import Scale, parameters_of
from gradwatch._model.updates import Updates, after_every_step
from gradwatch._observe.buffers import Buffers
from gradwatch._observe.hooks import Hooks
from gradwatch._observe.leftovers import Leftovers
from gradwatch._observe.optimizers import Optimizers
from gradwatch._observe.own_gradients import OwnGradients
from gradwatch._observe.passes import Passes
from gradwatch._observe.reporter import Reporter
from gradwatch._observe.weights import Sums, Weights
from gradwatch._options import Options
from gradwatch._vote import fallback
from gradwatch._vote.group import VoteGroup
from gradwatch._vote.tally import calls_for_weights


class Collection:
    def __init__(
        self,
        options: Options,
        find_roots: Callable[[], list[names.Branch]],
        pieces: list[Piece],
        group: VoteGroup,
        device: torch.device,
        updates: Updates,
    ) -> None:
        self._options = options
        self._updates = updates
        self._hooks = Hooks()
        self._optimizer_hooks = Hooks()
        self._hooks.on_close(self._optimizer_hooks.close)
        self._weights: Weights | None = None
        self._leftovers: Leftovers | None = None
        self._alone = len(group.ranks) == 1
        self._staged_buffers = self._updated = False  # In this step.
        self._sends_rates = True  # In the first step, and in the one after a checkpoint.
        self.reporter = reporter = Reporter(options, group, device)
        try:
            self._loss_id = reporter.id_of(Kind.loss, "loss")
            self.passes = Passes(options, find_roots, reporter, updates, self._hooks)
            self._buffers = Buffers(options, find_roots, reporter)
            self._own = self._watch_own_gradients(pieces)
            self._hooks.on_close(lambda: self._own.close())
            self._optimizers = Optimizers(reporter, updates, options.reports)
            self._hooks.on_close(self._optimizers.close)
            self._hooks.on_close(after_every_step(self._optimizers.after_step))
            self.hook_optimizers()
        except Exception as error:
            reporter.fail(error)

    def _watch_own_gradients(self, pieces: list[Piece]) -> OwnGradients:
        plain = [p.parameter for p in pieces if p.shows_own_grad and p.parameter.requires_grad]
        self.passes.ledger.watch_gradients_of(plain)
        # Alone, a rank's own gradient is the gradient.
        return OwnGradients(
            self._options, [] if self._alone else pieces, self.reporter, self._updates
        )

    def hook_optimizers(self) -> None:
        self._optimizer_hooks.close()
        if self._options.every[Kind.clipped_grad]:
            for optimizer in self._updates.optimizers:
                self._optimizer_hooks.keep(optimizer.register_step_pre_hook(self._before_update))

    def place(self, pieces: list[Piece], placements: list[Placement]) -> None:
        """At the first step, and whenever the model has changed."""
        try:
            self.passes.follow()
            if self._alone or not self._own.serves(pieces):
                self._own.flush()
                self._own.close()
                self._own = self._watch_own_gradients(pieces)
            self._weights = Weights(self._options, pieces, placements, self.reporter, self._updates)
            placed = list(zip(pieces, placements, strict=True))
            self._optimizers.place(placed)
            reported = [each for each in placed if self._options.reports(each[0].name)]
            self._leftovers = Leftovers(reported, self.reporter, self._updates, self._optimizers)
            self.passes.ledger.call_before_backward(self._before_backward)
        except Exception as error:
            self.reporter.fail(error)

    def read_before_update(self, optimizer: torch.optim.Optimizer) -> bool:
        """For an optimizer that steps in the backward pass. False if it has missed any gradient."""
        self._updated = True
        try:
            weights = self._weights if self.reporter.on else None
            return weights is not None and weights.read_before_update(parameters_of(optimizer))
        except Exception as error:
            self.reporter.fail(error)
            return False

    def cast(
        self,
        ballot: Tensor,
        gradients: list[Tensor | None],
        scales: Scale | list[Scale],
        loss: Tensor | None,
    ) -> bool:
        """Reads the step's last tensors and fills `ballot`. False if it has not."""
        reporter, weights = self.reporter, self._weights
        if not reporter.on or weights is None:
            return False
        try:
            collector = reporter.collector
            self._own.flush()
            collector.expect([*self.passes.take_expected(), *self._optimizers.silent])
            if loss is not None and not loss.is_cpu and loss.device != reporter.device:
                loss = loss.detach().to(reporter.device)
            collector.stage([self._loss_id], [loss], None)
            unread = weights.stage_gradients(gradients, scales)
            if collector.at_vote(Kind.param) is Read.yes:
                weights.stage_parameters()
            # An abandoned pass may have ruined a buffer, and no bad step would show it.
            abandoned = self.passes.ledger.discard_abandoned()
            read = collector.at_vote(Kind.buffer)
            self._staged_buffers = read is Read.yes or (abandoned and read is not Read.no)
            if self._staged_buffers:
                self._buffers.stage()
            weights.stage_optimizer_state(collector.at_vote(Kind.optimizer_state) is Read.yes)
            collector.vote(ballot.data_ptr(), reporter.stream())
            if unread:
                fallback.add(ballot, unread)
        except Exception as error:
            reporter.fail(error)
        return reporter.on

    def read_gradients(self) -> list[Sums | None] | None:
        """Between `cast` and `finish`. Waits for the device."""
        try:
            return self._weights.read_gradients() if self._weights and self.reporter.on else None
        except Exception as error:
            self.reporter.fail(error)
            return None

    def cast_nothing(self, ballot: Tensor) -> None:
        try:
            self.reporter.collector.vote(ballot.data_ptr(), self.reporter.stream())
        except Exception as error:
            self.reporter.fail(error)

    def finish(self, tally: Tensor, step: int | None, previous: Outcome) -> None:
        reporter, updates = self.reporter, self._updates
        if not reporter.on:
            return
        updated, self._updated = self._updated, False
        try:
            if self._weights and reporter.collector.at_vote(Kind.param) is Read.if_step_is_bad:
                self._weights.stage_parameters_if_called_for(tally)
            unread = not self._staged_buffers and self._options.every[Kind.buffer] > 0
            on_host = reporter.device.type == "cpu"
            if unread and self._buffers.found and (not on_host or calls_for_weights(tally)):
                self._buffers.stage_for_device_to_decide()
            if self._sends_rates:
                self._sends_rates = False
                reporter.collector.set_rates(updates.rates())
            reporter.collector.finish(
                tally.data_ptr(),
                step,
                updates.learning_rate(),
                updates.loss_scale(),
                updates.guarded,
                previous,
                updated,
                self._objective(),
                None if devices.capturing() else self._optimizers.obstacles(),
                reporter.stream(),
            )
            self.passes.begin_step()
            self._own.begin_step()
            self._optimizers.begin_step()
            if self._leftovers is not None:
                self._leftovers.begin_step()
        except Exception as error:
            reporter.fail(error)

    def declare_checkpoint(self, path: str, step: int, held: bool, reads: bool) -> None:
        """With `reads`, it waits for the device to read the weights and the optimizer's state."""
        reporter, every = self.reporter, self._options.every
        if not reporter.on or self._weights is None:
            return
        try:
            reads = reads and every[Kind.param] > 0
            saved = self._weights.as_saved(every[Kind.optimizer_state] > 0) if reads else {}
            reporter.collector.declare_checkpoint(
                os.fsencode(path),
                step,
                held,
                list(saved),
                list(saved.values()),
                self._updates.rates(),
                reporter.stream(),
            )
            self._sends_rates = True
        except Exception as error:
            reporter.fail(error)

    def _before_backward(self) -> None:
        try:
            self._optimizers.before_backward()
            if self._leftovers is not None:
                self._leftovers.before_backward()
        except Exception as error:
            self.reporter.fail(error)

    def _objective(self) -> Objective:
        given = self._options.objective
        inferred = given is Objective.unknown and self._optimizers.has_rival
        return Objective.likely_other if inferred else given

    def _before_update(
        self, optimizer: torch.optim.Optimizer, args: object, kwargs: object
    ) -> None:
        if self._weights is None or not self.reporter.collector.sends(Kind.clipped_grad):
            return
        try:
            self._weights.observe_clipped(optimizer)
        except Exception as error:
            self.reporter.fail(error)

    def close(self, last: Outcome, ending: Ending) -> None:
        reporter, cleared = self.reporter, False
        try:
            self._hooks.close()
            if reporter.on:
                self._own.flush()
                cleared = self.passes.ledger.gradients_were_cleared()
                self.passes.ledger.discard_abandoned(ending=True)
                self.passes.ledger.close()
                self._stage_last_reading()
        finally:
            reporter.close(last, ending, cleared)

    def _stage_last_reading(self) -> None:
        """What the last checkpoint may hold, and no step has shown."""
        if self._weights is None:
            return
        if self._options.every[Kind.param]:
            self._weights.stage_parameters()
            self._weights.stage_optimizer_state(self._options.every[Kind.optimizer_state] > 0)
            self.reporter.collector.set_rates(self._updates.rates())
        if self._buffers.any_saved:
            self._buffers.stage()
