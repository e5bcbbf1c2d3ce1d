"""The size of attention's logits, for each head, from what an attention call was given."""

import math

import torch
from torch import Tensor, nn

from gradwatch._torch.model.tensors import local

# More than float32 can lose in two norms, so that the bound holds even where it is tight.
_ROUNDING = 1 + 2e-5


def attends(module: nn.Module) -> bool:
    words = (
        f"{name.rpartition('.')[2]} {type(each).__name__}" for name, each in module.named_modules()
    )
    return any("attn" in text.lower() or "attention" in text.lower() for text in words)


def _largest_of_each_head(values: Tensor, dims_in_head: int) -> Tensor:
    """`values` is [..., head, ...]. With no batch dimension first, `head` may be something else."""
    head = values.dim() - 1 - dims_in_head
    if head < 1:
        return values.amax().reshape(1)
    return values.amax([*range(head), *range(head + 1, values.dim())])


def splits_heads(tensor: Tensor) -> bool:
    """Under context parallelism, a rank has only a part of each head."""
    return hasattr(tensor, "placements") and not all(
        each.is_replicate() or (each.is_shard() and each.dim < tensor.dim() - 2)
        for each in tensor.placements
    )


def are_readable(*tensors: Tensor) -> bool:
    for tensor in tensors:
        own = tensor if type(tensor) is Tensor else local(tensor)
        if type(own) not in (Tensor, nn.Parameter) or own.is_nested or own.numel() == 0:
            return False
    return True


def logit_bound(query: Tensor, key: Tensor, scale: float | None) -> Tensor:
    """The longest query, times the longest key, times the scale. No logit is larger."""
    longest = []
    for tensor in (query, key):
        rows = (tensor if type(tensor) is Tensor else local(tensor)).detach()
        dtype = torch.promote_types(rows.dtype, torch.float32)
        norms = torch.linalg.vector_norm(rows, dim=-1, dtype=dtype)
        longest.append(_largest_of_each_head(norms, 1))
    queries, keys = longest
    factor = _ROUNDING * (1 / math.sqrt(query.shape[-1]) if scale is None else abs(scale))
    if queries.numel() % keys.numel():
        keys = keys.amax().reshape(1)
    # Neighbouring query heads may share a key head.
    return (queries.view(keys.numel(), -1) * (keys[:, None] * factor)).flatten()


def largest_logits(logits: Tensor) -> Tensor:
    """Where attention is written out, its softmax is given the logits themselves."""
    return _largest_of_each_head(local(logits).detach(), 2).float()
