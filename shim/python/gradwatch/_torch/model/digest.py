"""Tells equal tensors from unequal ones, to find which ranks hold copies.

It uses PyTorch's operations, so that it also works where the kernels are off, and it copies no
tensor.
"""

import dataclasses

import torch
from torch import Tensor, nn

from gradwatch._torch.model.tensors import stored_values, why_opaque

_SAMPLES = 64
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclasses.dataclass(frozen=True)
class Digest:
    count: int
    values: tuple[int, ...]  # The least bit pattern, the greatest, their sum, and some samples.

    @property
    def constant(self) -> bool:
        return self.count == 0 or self.values[0] == self.values[1]


def digest_of(tensor: Tensor | None) -> Digest | None:
    """None if there are no values to read. Waits for the device."""
    if tensor is None or nn.parameter.is_lazy(tensor) or tensor.is_meta or why_opaque(tensor):
        return None
    values = stored_values(tensor)[0]
    count = values.numel()
    if count == 0:
        return Digest(0, ())
    bits = values.view(_INTEGERS[values.element_size()])
    places = torch.arange(_SAMPLES, device=bits.device) * (count - 1) // (_SAMPLES - 1)
    totals = torch.stack([bits.amin(), bits.amax(), bits.sum(dtype=bits.dtype)])
    # Not `take`, which some devices lack.
    samples = bits[torch.unravel_index(places, bits.shape)] if bits.dim() else bits[None]
    return Digest(count, tuple(torch.cat([totals, samples]).tolist()))
