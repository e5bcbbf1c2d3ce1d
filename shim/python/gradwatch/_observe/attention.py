"""The size of attention's logits, for each head, from what an attention call was given."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from gradwatch._model.tensors import local

# More than float32 can lose in two norms, so that the bound is one even where it is tight.
_ROUNDING = 1 + 2e-5


def attends(module: nn.Module) -> bool:
    words = (
        f"{name.rpartition('.')[2]} {type(each).__name__}" for name, each in module.named_modules()
    )
    return any("attn" in text.lower() or "attention" in text.lower() for text in words)


def _largest_of_each_head(values: Tensor, dims_in_head: int) -> Tensor:
    """`values` is [..., head, ...]. With no batch before it, that dimension may not be the heads."""
    head = values.dim() - 1 - dims_in_head
    if head < 1:
        return values.amax().reshape(1)
    return values.amax([dim for dim in range(values.dim()) if dim != head])


def _whole_heads(tensor: Any) -> Tensor | None:
    """This rank's heads, unless it has only a part of each, as under context parallelism."""
    for placement in getattr(tensor, "placements", ()):
        if not placement.is_replicate() and not (
            placement.is_shard() and placement.dim < tensor.dim() - 2
        ):
            return None
    tensor = local(tensor)
    return tensor if type(tensor) is Tensor and not tensor.is_nested and tensor.numel() else None


def logit_bound(query: Tensor, key: Tensor, scale: float | None) -> Tensor | None:
    """The longest query, times the longest key, times the scale. No logit is larger."""
    longest = []
    for tensor in (query, key):
        if (rows := _whole_heads(tensor)) is None:
            return None
        dtype = torch.promote_types(rows.dtype, torch.float32)
        norms = torch.linalg.vector_norm(rows, dim=-1, dtype=dtype)
        longest.append(_largest_of_each_head(norms, 1))
    queries, keys = longest
    factor = _ROUNDING * (1 / math.sqrt(query.shape[-1]) if scale is None else abs(scale))
    if len(queries) % len(keys):
        keys = keys.amax().reshape(1)
    # Neighbouring query heads may share a key head.
    return (queries.view(len(keys), -1) * (keys[:, None] * factor)).flatten()


def largest_logits(logits: Tensor) -> Tensor | None:
    """Where attention is written out, its softmax is given the logits themselves."""
    rows = _whole_heads(logits)
    return None if rows is None else _largest_of_each_head(rows, 2).float()
