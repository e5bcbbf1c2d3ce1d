"""Makes the logits of written-out attention again, so that a graph need not hand them over.

Inductor replaces such attention with a fused kernel, unless something else uses a value inside it.
A recipe is the part of the graph from the queries and keys to the logits. It is text, since a
compiler's cache keeps it for other processes.
"""

import json
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from gradwatch._torch import private

_PRODUCTS = ("matmul", "bmm")
_OPERATORS = {name: getattr(operator, name) for name in ("mul", "truediv", "add", "sub", "matmul")}
_BEFORE = ("transpose", "permute", "getattr", "mul", "div", "truediv", "to", "float")
_AFTER = (*_BEFORE, "add", "sub", "masked_fill", "view", "reshape")


def write(logits: fx.Node) -> tuple[str, list[fx.Node]] | None:
    """The recipe and its inputs. None unless the logits come straight from a product."""
    inputs: list[fx.Node] = []

    def part(value: Any, is_before: bool) -> Any:
        if isinstance(value, torch.dtype):
            return {"dtype": str(value).removeprefix("torch.")}
        if not isinstance(value, fx.Node):
            return value
        if not (_is_step(value, _BEFORE) if is_before else _leads_to_product(value)):
            inputs.append(value)
            return {"input": len(inputs) - 1}
        name = _name(value)
        is_before |= name in _PRODUCTS
        return {
            "call": name,
            "args": [part(each, is_before) for each in value.args],
            "kwargs": {key: part(each, is_before) for key, each in value.kwargs.items()},
            "gives": part(value.meta[private.EXAMPLE].dtype, is_before),
        }

    return (json.dumps(part(logits, False)), inputs) if _leads_to_product(logits) else None


def follow(recipe: str, inputs: Sequence[Tensor]) -> Tensor:
    def make(part: Any) -> Any:
        if not isinstance(part, dict):
            return part
        if "call" not in part:
            return inputs[part["input"]] if "input" in part else getattr(torch, part["dtype"])
        args, dtype = list(map(make, part["args"])), make(part["gives"])
        if part["call"] in _PRODUCTS:  # As autocast has done.
            args = [each.to(dtype) for each in args]
        kwargs = {key: make(each) for key, each in part["kwargs"].items()}
        return _function(part["call"], kwargs)(*args, **kwargs)

    logits: Tensor = make(json.loads(recipe))
    return logits


def _function(name: str, kwargs: dict[str, Any]) -> Callable[..., Any]:
    if name in _OPERATORS and not kwargs:  # Their first argument may be a number.
        function: Callable[..., Any] = _OPERATORS[name]
        return function
    return getattr if name == "getattr" else getattr(Tensor, name)


def _name(node: fx.Node) -> str:
    """Empty for a function that only shares its name with one of PyTorch's or Python's."""
    if node.op == "call_method":
        return str(node.target)
    name = getattr(node.target, "__name__", "")
    known = getattr(torch, name, None), _OPERATORS.get(name), getattr
    return name if any(node.target is each for each in known) else ""


def _is_tensor(value: object) -> bool:
    return isinstance(value, fx.Node) and isinstance(value.meta.get(private.EXAMPLE), Tensor)


def _is_step(node: fx.Node, names: Sequence[str]) -> bool:
    """A value with a second user may be changed in place, and is kept by the compiler anyway."""
    given = [*node.args, *node.kwargs.values()]
    return (
        _name(node) in names
        and _is_tensor(node)
        and len(node.users) == 1
        and all(_is_tensor(each) or _is_constant(each) for each in given)
    )


def _is_constant(value: object) -> bool:
    if isinstance(value, (tuple, list)):
        return all(isinstance(each, int) for each in value)
    return isinstance(value, (int, float, str, torch.dtype))


def _leads_to_product(node: fx.Node) -> bool:
    return _is_step(node, _PRODUCTS) or (
        _is_step(node, _AFTER) and any(map(_leads_to_product, node.all_input_nodes))
    )
