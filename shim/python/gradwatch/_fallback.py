"""A ballot from plain PyTorch operations, for where the kernels cannot serve.

It has the flag, the norm and the loss, so the vote stays right; it has no statistics.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from gradwatch import _core
from gradwatch._tensors import stored_values

Scale = Tensor | float | None


def scale_of_each(scales: Scale | list[Scale], count: int) -> list[Scale]:
    return scales if isinstance(scales, list) else [scales] * count


def abstain(ballot: Tensor) -> None:
    """Fills `ballot` for a rank that cannot say anything about its gradients."""
    ballot.zero_()
    for entry in (_core.VOTERS, _core.UNMEASURED):
        ballot[entry].fill_(1)


def _divisor(scale: Scale, like: Tensor) -> Tensor:
    value = (
        scale.to(like).reshape(()) if isinstance(scale, Tensor) else like.new_full((), scale or 1)
    )
    return torch.where((value > 0) & value.isfinite(), value, 1.0)


def cast(
    ballot: Tensor, gradients: Iterable[tuple[Tensor, int, Scale]], loss: Tensor | None
) -> None:
    """Fills `ballot` from each gradient, the number of ranks that hold it, and its loss scale."""
    ballot.zero_()
    for entry in (_core.VOTERS, _core.UNCHECKED):
        ballot[entry].fill_(1)
    for gradient, copies, scale in gradients:
        values = stored_values(gradient)[0]
        if values.device.type == "mps":
            values = values.cpu()  # It has no float64.
        if values.element_size() == 1:
            values = values.float()
        norm = torch.linalg.vector_norm(values, dtype=torch.float64).to(ballot)
        # Only the norm of float64 values can overflow by itself.
        finite = values.isfinite().all() if values.dtype == torch.float64 else norm.isfinite()
        ballot[_core.BAD_GRADIENT] += ~finite.to(ballot.device)
        norm = (norm / _divisor(scale, ballot)).nan_to_num(0).clamp(max=_core.LARGEST_VOTED)
        ballot[_core.SQUARED_NORM] += norm * norm / copies
    ballot[_core.BAD_GRADIENT].clamp_(max=1)
    ballot[_core.SQUARED_NORM].clamp_(max=_core.LARGEST_VOTED**2)
    if loss is not None and loss.numel() > 0:
        mean = stored_values(loss)[0].to(ballot.device).double().mean()
        ballot[_core.WITH_LOSS].fill_(1)
        ballot[_core.BAD_LOSS] = ~mean.isfinite()
        ballot[_core.LOSS_SUM] = mean.nan_to_num(0, 0, 0).clamp(
            -_core.LARGEST_VOTED, _core.LARGEST_VOTED
        )
