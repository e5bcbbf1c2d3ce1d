"""What a step's vote gives the training loop."""

import torch
from torch import Tensor

from gradwatch._torch.vote.tally import norm, overflow, stop


class StepResult:
    """A step's result, the same on every rank. Values are tensors, so nothing waits for the GPU."""

    __slots__ = ("_device", "_stops_on_overflow", "_tally")

    def __init__(
        self, tally: Tensor, device: torch.device, stops_on_overflow: bool = False
    ) -> None:
        self._stops_on_overflow = stops_on_overflow
        self._tally = tally
        self._device = device

    @property
    def overflow(self) -> Tensor:
        """Whether any rank has a non-finite gradient, as a 0-dim bool tensor."""
        return overflow(self._tally).to(self._device)

    @property
    def stop(self) -> Tensor:
        """Whether to end the job now, as a 0-dim bool tensor. Never true without `stop_on`."""
        return stop(self._tally, self._stops_on_overflow).to(self._device)

    @property
    def grad_norm(self) -> Tensor:
        """The job-wide norm of the unscaled gradients, as a 0-dim float64 tensor.

        It is `inf` on an overflow, and NaN if some rank could not be measured.
        """
        value = norm(self._tally)
        return (value.float() if self._device.type == "mps" else value).to(self._device)

    def __repr__(self) -> str:
        return f"StepResult(overflow={bool(self.overflow)}, grad_norm={float(self.grad_norm):.6g})"
