"""The state of the generators that a step may draw from."""

import ctypes
import dataclasses
import random
import sys
import zlib
from typing import Any

import torch
from torch import Tensor

from gradwatch._torch.model import devices


@dataclasses.dataclass(frozen=True)
class RandomState:
    cpu: Tensor
    gpu: Tensor | None
    python: Any
    numpy: Any

    @staticmethod
    def now(device: torch.device) -> "RandomState":
        """It does not wait for the device, whose generator lives on the host."""
        on_gpu = devices.is_gpu(device) and torch.cuda.is_initialized() and not devices.capturing()
        numpy = sys.modules.get("numpy.random")
        return RandomState(
            torch.get_rng_state(),
            torch.cuda.get_rng_state(device) if on_gpu else None,
            random.getstate(),
            numpy and numpy.get_state(legacy=False),
        )

    def restore(self, device: torch.device) -> None:
        torch.set_rng_state(self.cpu)
        if self.gpu is not None and devices.is_gpu(device):
            torch.cuda.set_rng_state(self.gpu, device)
        random.setstate(self.python)
        if self.numpy is not None and (numpy := sys.modules.get("numpy.random")):
            numpy.set_state(self.numpy)

    def digest(self) -> int:
        """A digest of the generator that dropout draws from. Never 0."""
        state = self.cpu if self.gpu is None else self.gpu
        return zlib.crc32(ctypes.string_at(state.data_ptr(), state.numel())) or 1

    def to_plain(self) -> dict[str, Any]:
        """In the types that `weights_only` loads."""
        return {
            "cpu": self.cpu,
            "gpu": self.gpu,
            "python": self.python,
            "numpy": _as_lists(self.numpy),
        }


def _as_lists(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_lists(item) for key, item in value.items()}
    return value.tolist() if hasattr(value, "tolist") else value
