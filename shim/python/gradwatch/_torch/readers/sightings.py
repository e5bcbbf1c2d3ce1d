"""Which calls may be attention or routing. Their arguments are tensors, or a graph's nodes."""

import enum
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_SOFTMAXES = (F.softmax, torch.softmax, Tensor.softmax)
_TOP_K = (torch.topk, Tensor.topk)
_MAXIMA = (torch.max, Tensor.max, torch.amax, Tensor.amax)
_CHOICES = (*_TOP_K, torch.argmax, Tensor.argmax, torch.max, Tensor.max)
WATCHED = frozenset(
    (
        F.scaled_dot_product_attention,
        F.multi_head_attention_forward,
        *_SOFTMAXES,
        *_MAXIMA,
        *_CHOICES,
    )
)


class Sight(enum.IntEnum):
    """Compilers' caches keep these numbers."""

    QUERY_AND_KEY = 0
    SOFTMAX = 1
    ROW_MAXIMA = 2
    TOP_K = 3
    BEST = 4
    SPLIT_HEADS = 5  # Attention of which this rank has only a part.
    RECIPE = 6  # A softmax. In place of its logits comes a function that makes them.


CHOICES = (Sight.TOP_K, Sight.BEST)


class Sighting(NamedTuple):
    sight: Sight
    tensor: Any = None  # The query, the logits, or the experts that were chosen.
    key: Any = None
    scale: Any = None
    experts: Any = 0


def argument(args: Sequence[Any], kwargs: Mapping[str, Any], position: int, name: str) -> Any:
    return args[position] if position < len(args) else kwargs.get(name)


def subject(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return argument(args, kwargs, 0, "query" if func is F.scaled_dot_product_attention else "input")


def sights(
    func: Any, args: Sequence[Any], kwargs: Mapping[str, Any], dims: int, in_layer: bool = False
) -> list[Sight]:
    """`dims` are the subject's. nn.MultiheadAttention, the layer, puts its heads in the batch."""
    if func is F.scaled_dot_product_attention:
        return [Sight.QUERY_AND_KEY]
    dim = argument(args, kwargs, 2 if func in _TOP_K else 1, "dim")
    dim = -1 if dim is None and func in _TOP_K else dim
    if not isinstance(dim, int) or dim not in (-1, dims - 1):
        return []
    found = []
    if dims >= (3 if in_layer else 4):
        if func in _SOFTMAXES:
            found.append(Sight.SOFTMAX)
        elif func in _MAXIMA and argument(args, kwargs, 2, "keepdim"):
            found.append(Sight.ROW_MAXIMA)
    if dims > 1 and func in _CHOICES and argument(args, kwargs, 3, "largest") is not False:
        found.append(Sight.TOP_K if func in _TOP_K else Sight.BEST)
    return found


def attention_layer(**replaced: Callable[..., Any]) -> Callable[..., Any]:
    """nn.MultiheadAttention's function, without the first lines that hand it over to a mode."""
    func = F.multi_head_attention_forward
    known = func.__globals__ | {"has_torch_function": lambda arguments: False} | replaced
    body = types.FunctionType(func.__code__, known, argdefs=func.__defaults__)
    body.__kwdefaults__ = func.__kwdefaults__
    return body
