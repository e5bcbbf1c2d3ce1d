"""Tells an operation that moves the rows of a batch, as sorting them by length does."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gradwatch._torch import private
from gradwatch._torch.readers.sightings import argument

_BY_INDEX = (torch.index_select, Tensor.index_select, torch.gather, Tensor.gather)
_FLIPS, _ROLLS = (torch.flip, Tensor.flip), (torch.roll, Tensor.roll)
MOVERS = (Tensor.__getitem__, *_BY_INDEX, *_FLIPS, *_ROLLS)


def _has_first(dims: Any) -> bool:
    return 0 in (dims if isinstance(dims, (list, tuple)) else [dims])


def _length_of(index: Any) -> object:
    """Of a list, an array or a tensor of positions. None for any other index."""
    if isinstance(index, list):
        return len(index)
    is_positions = "int" in str(getattr(index, "dtype", "")) and index.ndim > 0
    return index.shape[0] if is_positions else None


def rows_of(inputs: Iterable[object]) -> set[str]:
    """The sizes that the batch may have. One row has no other order."""
    tensors = (each for each in inputs if isinstance(each, Tensor) and not each.is_nested)
    batches = (each for each in tensors if each.dim() and not isinstance(each, nn.Parameter))
    return {str(each.shape[0]) for each in batches} - {"1"}


def rows_moved_by_call(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str | None:
    """How many rows one of the MOVERS puts in another order. As text, a symbolic size can be
    compared without adding a guard to a graph."""
    source = argument(args, kwargs, 0, "input")
    if not isinstance(source, Tensor) or isinstance(source, nn.Parameter) or source.is_nested:
        return None
    rows = str(source.shape[0]) if source.dim() else None
    if func in _FLIPS:
        return rows if _has_first(argument(args, kwargs, 1, "dims")) else None
    if func in _ROLLS:
        return rows if _has_first(argument(args, kwargs, 2, "dims")) else None
    if func in _BY_INDEX:
        index = argument(args, kwargs, 2, "index")
        takes_rows = _has_first(argument(args, kwargs, 1, "dim"))
    else:
        index, *rest = args[1] if isinstance(args[1], tuple) and args[1] else [args[1]]
        # `x[arange(rows), last]` picks a position in each row, and keeps their order.
        takes_rows = all(isinstance(each, slice) or each is ... for each in rest)
        takes_rows &= getattr(index, "ndim", 1) == 1
    return rows if takes_rows and str(_length_of(index)) == rows else None


def rows_moved_by_node(node: Any) -> str | None:
    """The same, for a node of autograd's graph."""
    name = type(node).__name__
    if name not in ("IndexBackward0", "IndexSelectBackward0", "FlipBackward0", "RollBackward0"):
        return None
    dims, before, after = private.dims_and_shapes_of(node)
    return str(after[0]) if list(dims) == [0] and before in (None, after) else None
