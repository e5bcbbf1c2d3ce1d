"""The one part of gradwatch that changes training."""

import collections
import inspect
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradwatch import _core, _options
from gradwatch._log import warn
from gradwatch._result import StepResult
from gradwatch._torch import private
from gradwatch._torch.model import devices
from gradwatch._torch.model.tensors import local, parameters_of
from gradwatch._torch.model.updates import is_scaled
from gradwatch._torch.vote.tally import blind_ranks, trusted_norm
from gradwatch._watch import Watch, session_of

_CLIP_EPSILON = 1e-6  # The same as in clip_grad_norm_.

# The typical norm is a moving geometric mean over about this many applied steps. Nothing is a spike
# before half of them have been seen.
_TYPICAL_STEPS = 40
# After this many spikes in a row, the new level is taken to be the normal one.
_MOST_SPIKES_IN_A_ROW = 10

# The Guard warns when it has skipped this many steps in a row for want of a measurement.
_MOST_BLIND_STEPS = 5

_STATE = ("skipped_steps", "applied_steps", "log_typical_norm", "spikes_in_a_row")


class Guard:
    """Checks, unscales, clips and steps, and skips a bad step on all ranks alike.

    It stands in for `watch.step`, `scaler.unscale_`, `clip_grad_norm_`, `optimizer.step` and
    `scaler.update`. With a fused optimizer, only its first applied step waits for the device.

    Args:
        watch: A Watch that was given the optimizer, and the scaler if there is one.
        max_norm: Clips the job-wide gradient norm to this.
        spike_factor: Also skips a step whose norm is this many times the recent typical one.
    """

    def __init__(
        self, watch: Watch, max_norm: float | None = None, *, spike_factor: float | None = None
    ) -> None:
        if not isinstance(watch, Watch):
            raise TypeError(f"watch must be a gradwatch.Watch, not {type(watch).__name__}")
        self._watch = watch
        self._session = session = session_of(watch)
        self._max_norm = _options.check_positive("max_norm", max_norm)
        self._spike_factor = _options.check_positive("spike_factor", spike_factor)
        if self._spike_factor is not None and self._spike_factor <= 1:
            raise ValueError(f"spike_factor must be more than 1, not {spike_factor!r}")
        if not session.options.optimizers:
            raise ValueError("watch must have been given an optimizer, for Guard to step")
        self._follow()
        session.updates.guarded = True
        self._state = torch.zeros(len(_STATE), dtype=torch.float64, device=session.group.device)
        self._seen_tally = devices.host_mirror(session.vote.new_ballot())
        self._blind_steps = 0

    def _follow(self) -> None:
        """Called at the start, and whenever the model or the optimizers have changed."""
        session = self._session
        watched = {id(piece.parameter) for piece in session.pieces}
        for optimizer in session.options.optimizers:
            for parameter in parameters_of(optimizer):
                has_gradients = not torch.nn.parameter.is_lazy(parameter) and (
                    parameter.is_floating_point() or parameter.is_complex()
                )
                if has_gradients and id(parameter) not in watched:
                    raise ValueError("watch has an optimizer whose parameters are not the model's")
        self._revision = session.revision
        self._started = False
        self._fused = {id(each) for each in session.options.optimizers if _is_fused(each)}
        self._offloaded = any(piece.parameter.is_cpu for piece in session.pieces)

    @property
    def skipped_steps(self) -> Tensor:
        """How many steps have been skipped, as a 0-dim tensor."""
        return self._state[0].long()

    def state_dict(self) -> dict[str, float]:
        """The Guard's own counters. Save the scaler's and the optimizer's state separately."""
        return dict(zip(_STATE, self._state.tolist(), strict=True))

    def load_state_dict(self, state: Mapping[str, float]) -> None:
        if missing := [key for key in _STATE if key not in state]:
            raise ValueError(f"state lacks {', '.join(missing)}")
        self._state.copy_(self._state.new_tensor([state[key] for key in _STATE]))

    @torch.no_grad()
    def step(self, loss: Tensor | float | None = None, step: int | None = None) -> StepResult:
        """Call it on every rank, after the step's last backward. It does not zero the gradients."""
        session = self._session
        result = self._watch.step(loss, step)
        if not session.vote.possible:
            raise RuntimeError(
                "gradwatch: the all-reduce in watch.step has failed, so no step is known to be safe"
            )
        if self._revision != session.revision:
            self._follow()
        tally: Any = session.latest_tally
        norm = trusted_norm(tally, session.all_replicated)
        skip = self._decide(norm)
        self._notice_blind_steps(tally)

        # A fused optimizer's first step makes its state. Skipping that step on the device would
        # leave the state half made.
        optimizers = session.options.optimizers
        on_device = self._started and all(id(each) in self._fused for each in optimizers)
        if on_device or not skip:
            self._started = True
            clip = torch.ones_like(norm)
            if self._max_norm is not None:
                clip = (self._max_norm / (norm + _CLIP_EPSILON)).clamp(max=1).masked_fill(skip, 1)
            for optimizer in optimizers:
                self._update(optimizer, clip, skip)
        if on_device and self._spike_factor is not None:
            session.loop.outcome = _core.Outcome.unknown
        self._update_scale(result.overflow)
        return result

    def _notice_blind_steps(self, tally: Tensor) -> None:
        """Looks at the last tally that has reached the host, so it never waits."""
        seen = self._seen_tally.copy_(tally, non_blocking=True)
        blind = blind_ranks(seen, self._session.all_replicated)
        self._blind_steps = self._blind_steps + 1 if blind else 0
        if blind and self._blind_steps == _MOST_BLIND_STEPS:
            warn(
                f"rank {self._session.group.rank}: the Guard has skipped {_MOST_BLIND_STEPS} steps "
                f"in a row, because the gradients of {blind[0]} of {blind[1]} ranks could "
                "not be measured. The model is not training. Those ranks' logs give the cause."
            )

    def _decide(self, norm: Tensor) -> Tensor:
        skipped, applied, log_typical, in_a_row = self._state.unbind()
        skip = norm.isinf()
        if self._spike_factor is not None:
            log_norm = norm.log()
            high = ~skip & (log_norm > log_typical + math.log(self._spike_factor))
            high &= applied >= _TYPICAL_STEPS / 2
            in_a_row.copy_(torch.where(skip, in_a_row, (in_a_row + 1) * high))
            new_level = in_a_row > _MOST_SPIKES_IN_A_ROW
            skip |= high & ~new_level
            weight = (1 / (applied + 1)).clamp(min=1 / _TYPICAL_STEPS).masked_fill(new_level, 1)
            moved = log_typical.lerp(log_norm, weight)
            log_typical.copy_(torch.where(~skip & (norm > 0), moved, log_typical))
        skipped += skip
        applied += ~skip
        return skip

    def _update(self, optimizer: Any, clip: Tensor, skip: Tensor) -> None:
        scaler = self._session.options.scaler
        scaled = scaler is not None and is_scaled(scaler, optimizer)
        factor = clip / private.loss_scale(scaler) if scaled else clip
        needed = scaled or self._max_norm is not None
        if id(optimizer) not in self._fused:
            if needed and float(factor) != 1:
                _multiply_gradients(optimizer, factor)
            optimizer.step()
            return
        if self._offloaded:  # The optimizer would copy both to the host, and not wait for the copy.
            factor, skip = factor.cpu(), skip.cpu()
        # The optimizer's kernel divides by `grad_scale`, and does nothing if `found_inf` is set.
        optimizer.grad_scale = (1 / factor).float() if needed else None
        optimizer.found_inf = skip.float()
        try:
            optimizer.step()
        finally:
            del optimizer.grad_scale, optimizer.found_inf

    def _update_scale(self, overflow: Tensor) -> None:
        options = self._session.options
        if options.scaler is None:
            return
        for optimizer in options.optimizers:
            state = private.scaler_states(options.scaler)[id(optimizer)]
            state["found_inf_per_device"] = {overflow.device: overflow.float()}
        options.scaler.update()


def _is_fused(optimizer: Optimizer) -> bool:
    """Whether the optimizer obeys `grad_scale` and `found_inf`.

    An optimizer whose step takes a scaler, as apex's and TransformerEngine's do, asks the scaler
    and ignores both attributes.
    """
    supports = getattr(optimizer, private.TAKES_LOSS_SCALE, False)
    return supports and "grad_scaler" not in inspect.signature(optimizer.step).parameters


def _multiply_gradients(optimizer: Optimizer, factor: Tensor) -> None:
    groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = collections.defaultdict(list)
    for parameter in parameters_of(optimizer):
        if parameter.grad is not None:
            gradient = local(parameter.grad)
            values = private.sparse_values(gradient) if gradient.is_sparse else gradient
            groups[values.device, values.dtype].append(values)
    # The factor is passed as a number, so that it keeps its precision whatever the gradients' type.
    for gradients in groups.values():
        private.foreach_multiply(gradients, float(factor))
