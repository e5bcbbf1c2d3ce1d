"""Statistics of tensors, with no daemon."""

import dataclasses
from collections.abc import Iterable

import torch
from torch import Tensor

from gradwatch import _core
from gradwatch._torch.model import devices
from gradwatch._torch.model.tensors import plain, unwrapped, why_opaque


@dataclasses.dataclass(frozen=True, slots=True)
class Summary:
    """One tensor's statistics.

    The fields from `norm` to `abs_max` cover the finite elements, and are 0 if there are none. An
    index is row-major whatever the strides, is the first on a tie, and is None if there is no such
    element.
    """

    count: int
    nan: int
    pos_inf: int
    neg_inf: int
    zeros: int
    near_zero: int
    underflow: int
    norm: float
    rms: float
    mean: float
    abs_mean: float
    std: float
    min: float
    max: float
    abs_min: float
    abs_max: float
    abs_argmin: int | None
    abs_argmax: int | None
    first_nonfinite: int | None
    fingerprint: int
    # On request: the finite, non-zero elements counted by floor(log2 |x|).
    histogram: dict[int, int] | None = dataclasses.field(default=None, hash=False)


def narrow_format(dtype: torch.dtype) -> _core.Narrow:
    name = str(dtype).removeprefix("torch.")
    if not isinstance(dtype, torch.dtype) or name not in _core.Narrow.__members__:
        choices = ", ".join(f"torch.{choice}" for choice in _core.Narrow.__members__)
        raise ValueError(f"underflow must be one of {choices}, not {dtype!r}")
    return _core.Narrow[name]


def summarize(
    tensors: Tensor | Iterable[Tensor | None],
    *,
    scale: float = 1.0,
    underflow: torch.dtype = torch.float16,
    histogram: bool = False,
) -> list[Summary | None]:
    """Summarizes each tensor in one pass over its memory; None gives None.

    Args:
        tensors: Floating-point tensors with any strides, or one such tensor. Of a DTensor, this
            rank's part is summarized.
        scale: A loss scale that the tensors carry, to be divided out.
        underflow: The format in which `Summary.underflow` counts what would round to zero.
        histogram: Also count binary exponents, in a second pass on the CPU.
    """
    narrow = narrow_format(underflow)
    if not 0 < scale < float("inf"):
        raise ValueError(f"scale must be positive and finite, not {scale!r}")
    given = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    by_device: dict[torch.device, dict[int, Tensor]] = {}
    for position, tensor in enumerate(given):
        if tensor is None:
            continue
        if not isinstance(tensor, Tensor) or not (
            tensor.is_floating_point() or tensor.is_complex()
        ):
            what = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
            raise TypeError(f"tensors[{position}] must be a floating-point tensor, not {what}")
        if reason := why_opaque(tensor):
            raise TypeError(f"tensors[{position}] cannot be read: {reason}")
        tensor = unwrapped(tensor)
        if tensor.layout != torch.strided and not tensor.is_nested:
            tensor = tensor.to_dense()  # So that the indices are right.
        by_device.setdefault(tensor.device, {})[position] = tensor

    summaries: list[Summary | None] = [None] * len(given)
    for device, group in by_device.items():
        # Tensors on a device that the kernels cannot serve are copied to the CPU.
        on = torch.device("cpu") if devices.why_not_served(device) else device
        index, stream = devices.index_of(on), devices.stream_finder(on)()
        threads = torch.get_num_threads()
        there = [tensor if tensor.is_meta else tensor.to(on) for tensor in group.values()]
        rows = _core.summarize(there, scale, narrow, index, threads, stream, plain)
        for position, fields in zip(group, rows, strict=True):
            exponents = (
                _core.count_exponents(group[position].cpu(), scale, plain) if histogram else None
            )
            summaries[position] = Summary(*fields, exponents)  # type: ignore[call-arg]
    return summaries
