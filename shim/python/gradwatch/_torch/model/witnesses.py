"""A few values of a few weights, by which to know a model again. Reading them waits."""

from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

from gradwatch._torch.model.tensors import lies_ready, unwrapped

_Item = TypeVar("_Item")

WITNESSES = 8
_HEAD = 16


def spread(items: Sequence[_Item], most: int = WITNESSES) -> list[_Item]:
    """Evenly, with the first and the last."""
    if len(items) <= most:
        return list(items)
    return [items[number * (len(items) - 1) // (most - 1)] for number in range(most)]


def head_of(tensor: Tensor | None, dtype: torch.dtype | None = None) -> str | None:
    """Its first values. It begins with the head of its first shard. As text, NaNs are equal."""
    if tensor is None or nn.parameter.is_lazy(tensor) or tensor.is_meta or not lies_ready(tensor):
        return None
    values = unwrapped(tensor).detach()
    while values.dim() > 1 and values.shape[0] and values.numel() >= _HEAD * values.shape[0]:
        values = values[0]  # So that nothing large is copied.
    values = values[:_HEAD] if values.dim() else values
    return "".join(
        f"{each} " for each in values.flatten()[:_HEAD].to(dtype or values.dtype).tolist()
    )
