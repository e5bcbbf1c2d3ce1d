"""A few values of a few weights, by which to know a model again, or to see it change."""

import functools
import math
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

from gradwatch._torch.model.tensors import lies_ready, unwrapped

_Item = TypeVar("_Item")

WITNESSES = 8
_HEAD = 16
SAMPLES = 1024
_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def spread(items: Sequence[_Item], most: int = WITNESSES) -> list[_Item]:
    """Evenly, with the first and the last."""
    if len(items) <= most:
        return list(items)
    return [items[number * (len(items) - 1) // (most - 1)] for number in range(most)]


def head_of(tensor: Tensor | None, dtype: torch.dtype | None = None) -> str | None:
    """Its first values. It begins with the head of its first shard. As text, NaNs are equal.

    It waits for the device.
    """
    if tensor is None or nn.parameter.is_lazy(tensor) or tensor.is_meta or not lies_ready(tensor):
        return None
    values = unwrapped(tensor).detach()
    while values.dim() > 1 and values.shape[0] and values.numel() >= _HEAD * values.shape[0]:
        values = values[0]  # So that nothing large is copied.
    values = values[:_HEAD] if values.dim() else values
    return "".join(
        f"{each} " for each in values.flatten()[:_HEAD].to(dtype or values.dtype).tolist()
    )


@functools.lru_cache(1024)
def stride_of_sample(count: int) -> int:
    """It shares no factor with the count, so the sample is not a few columns."""
    strides = range(max(count // SAMPLES, 1), 0, -1)
    return next(each for each in strides if math.gcd(each, count) == 1)


def is_one_run(value: Tensor | None) -> bool:
    if value is None or type(value) not in (Tensor, nn.Parameter) or value.dtype not in _TYPES:
        return False
    return (
        value.layout == torch.strided
        and value.numel() > 0
        and (value.is_contiguous() or value.is_contiguous(memory_format=torch.channels_last))
    )


def sample_of(value: Tensor, most: int = SAMPLES) -> Tensor:
    """A copy in float32 of the same few elements at each call, of a tensor that `is_one_run`."""
    count = value.numel()
    view = value.detach().as_strided((min(count, most),), (stride_of_sample(count),))
    return view.to(torch.float32, copy=True)
