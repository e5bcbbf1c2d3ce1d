"""Which calls bring values into the range of an fp8 format, and how many they cut off."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gradwatch._torch.readers.sightings import argument

_CLAMPS = (
    torch.clamp,
    torch.clip,
    torch.clamp_,
    Tensor.clamp,
    Tensor.clip,
    Tensor.clamp_,
    Tensor.clip_,
)
CASTS = frozenset((*_CLAMPS, Tensor.to, Tensor.type))

_FORMATS = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
_LARGEST = {each: torch.finfo(each).max for each in _FORMATS}
# A scale that is a power of two cuts off values up to 1.14 times the largest, by design.
_FAR = 1.25
# Scaling by blocks of 32 puts one value of each at the limit. Far more have been clamped somehow.
_CROWDED = 0.1


def limit_of(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> float | None:
    """The format's largest value, if the call casts to fp8, or clamps to that format's range."""
    if not args or type(args[0]) is not Tensor or args[0].dtype in _LARGEST:
        return None
    if func not in _CLAMPS:
        given = (each for each in (*args[1:], kwargs.get("dtype")) if isinstance(each, torch.dtype))
        return _LARGEST.get(next(given, torch.float32))
    low, high = argument(args, kwargs, 1, "min"), argument(args, kwargs, 2, "max")
    are_numbers = isinstance(low, (int, float)) and isinstance(high, (int, float))
    return high if are_numbers and low == -high and high in _LARGEST.values() else None


def saturated_share(values: Tensor, limit: float) -> Tensor:
    sizes, count = values.detach().abs(), max(values.numel(), 1)
    far, at_limit = (
        torch.count_nonzero(each) / count for each in (sizes > _FAR * limit, sizes >= limit)
    )
    return torch.where(at_limit > _CROWDED, at_limit, far)
