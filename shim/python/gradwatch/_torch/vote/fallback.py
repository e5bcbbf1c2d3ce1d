"""A ballot from plain PyTorch operations, for where the kernels cannot serve.

It has the flag, the norm and the loss, so the vote stays right; it has no statistics.
"""

import collections
import math
from collections.abc import Iterable

import torch
from torch import Tensor

from gradwatch import _core
from gradwatch._torch import private
from gradwatch._torch.model.tensors import Scale, stored_values, unwrapped, why_opaque

# A gradient, the number of ranks that hold it, and its loss scale.
Held = tuple[Tensor | None, int, Scale]

_PLAIN = {torch.float32, torch.bfloat16, torch.float16, torch.float64}
# On the CPU, PyTorch's norm loses digits on more elements than this, and copies 16-bit ones.
_CPU_CHUNK = 1 << 18


def scale_of_each(scales: Scale | list[Scale], count: int) -> list[Scale]:
    return scales if isinstance(scales, list) else [scales] * count


def abstain(ballot: Tensor) -> None:
    """Fills `ballot` for a rank that cannot say anything about its gradients."""
    ballot.zero_()
    for entry in (_core.VOTERS, _core.UNMEASURED):
        ballot[entry].fill_(1)


def void(ballot: Tensor, condition: Tensor | None = None) -> None:
    """Marks the ballot as unmeasured, always or on `condition`. Its flag stays, its norm goes."""
    if condition is None:
        ballot[_core.UNMEASURED].fill_(1)
    else:
        ballot[_core.UNMEASURED].masked_fill_(condition.to(ballot.device), 1)


def cast(ballot: Tensor, gradients: Iterable[Held], loss: Tensor | None) -> None:
    """Fills `ballot` from all of this rank's gradients, and its loss."""
    ballot.zero_()[_core.VOTERS].fill_(1)
    add(ballot, gradients)
    if loss is not None and loss.numel() > 0:
        mean = stored_values(loss)[0].to(ballot.device).double().mean()
        ballot[_core.WITH_LOSS].fill_(1)
        ballot[_core.BAD_LOSS] = ~mean.isfinite()
        ballot[_core.LOSS_SUM] = mean.nan_to_num(0, 0, 0).clamp(
            -_core.LARGEST_VOTED, _core.LARGEST_VOTED
        )


def add(ballot: Tensor, gradients: Iterable[Held]) -> None:
    """Adds gradients to the flag and the norm of a ballot that has been filled without them."""
    ballot[_core.UNCHECKED].fill_(1)
    for values, copies, scale in _grouped(gradients):
        norms, bad = _measure(values)
        norm = torch.linalg.vector_norm(norms.to(ballot.device).double())
        if bad is not None:
            bad = bad.to(ballot.device)
            ballot[_core.BAD_GRADIENT].masked_fill_(bad, 1)
            if not norms.is_cpu:  # Finite values whose squares overflow: the norm is not known.
                void(ballot, ~bad & ~norm.isfinite())
        if scale is not None:
            norm /= _divisor(scale, ballot)
        norm.nan_to_num_(0).clamp_(max=_core.LARGEST_VOTED)
        total = ballot[_core.SQUARED_NORM].addcmul_(norm, norm, value=1 / copies)
        total.clamp_(max=_core.LARGEST_VOTED**2)


def _divisor(scale: Tensor | float, like: Tensor) -> Tensor:
    value = scale.to(like).reshape(()) if isinstance(scale, Tensor) else like.new_full((), scale)
    return torch.where((value > 0) & value.isfinite(), value, 1.0)


def _grouped(gradients: Iterable[Held]) -> list[tuple[list[Tensor], int, Scale]]:
    """Lists of dense, real tensors, each of which one call can measure."""
    groups: dict[object, list[Tensor]] = collections.defaultdict(list)
    shared: dict[object, tuple[int, Scale]] = {}
    for values, copies, scale in gradients:
        if values is None:
            continue
        if (
            type(values) is not Tensor
            or values.dtype not in _PLAIN
            or values.layout != torch.strided
        ):
            values = _dense(values)
        key = type(values), values.device, values.dtype, copies, id(scale)
        shared[key] = copies, scale
        count = values.numel()
        if count > _CPU_CHUNK and values.is_cpu and type(values) is Tensor:
            groups[key] += _chunks(values.detach())
        elif count > 0:
            groups[key].append(values)
    return [(values, *shared[key]) for key, values in groups.items()]


def _dense(gradient: Tensor) -> Tensor:
    values = stored_values(gradient)[0]
    return values.float() if values.element_size() == 1 and not why_opaque(values) else values


def _chunks(values: Tensor) -> tuple[Tensor, ...]:
    """Views, in memory order."""
    values = values.permute(sorted(range(values.dim()), key=values.stride, reverse=True))
    if values.is_contiguous():
        return torch.split(values.view(-1), _CPU_CHUNK)
    return torch.split(values, max(_CPU_CHUNK * len(values) // values.numel(), 1))


@torch.no_grad()
def _measure(values: list[Tensor]) -> tuple[Tensor, Tensor | None]:
    """Each tensor's norm, and whether any element is not finite, or None if surely none is."""
    norms = _norms(values, 2)
    if norms.is_cpu and math.isfinite(norms.sum()):
        return norms, None
    peaks = _norms(values, math.inf)
    bad = ~peaks.isfinite().all() | norms.isnan().any()
    if norms.is_cpu and not bad:  # Only the squares overflowed.
        peaks = peaks.double().clamp_(min=1).log2_().floor_().exp2_()  # Dividing by these is exact.
        small = [_norms([part / float(peak)], 2) for part, peak in zip(values, peaks, strict=True)]
        norms = torch.cat(small).double() * peaks
    return norms, bad


def _norms(values: list[Tensor], order: float) -> Tensor:
    wide = torch.float64 if values[0].dtype == torch.float64 else torch.float32
    if type(values[0]) is Tensor:
        return torch.stack(private.foreach_norm(values, order, dtype=wide))
    # A wrapper may lack the other operation, and may wrap the result.
    each = (torch.linalg.vector_norm(part, order, dtype=wide) for part in values)
    return torch.stack([unwrapped(norm) for norm in each])
