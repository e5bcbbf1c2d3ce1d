"""Observing from inside a torch.compile graph, through operators that the compiler cannot open.

Each is an ordered side effect, so it is neither dropped, reordered nor recomputed. It is
told where it is by a tensor, not a number, so that blocks that share code also share one graph.

That tensor is on the CPU, and is the first argument, from which Inductor takes the operator's
device. So every version keeps the operator out of its CUDA graphs, though not all heed the tag.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradwatch._torch import private
from gradwatch._torch.readers import recipes
from gradwatch._torch.readers.sightings import Sight, Sighting

# Takes the tensor, the rest of its name, whether it is a gradient, and whether gradients were on.
Receiver = Callable[[Tensor, str, bool, bool], None]

# Takes whether a module is entered or left, and whether gradients were on.
MarkReceiver = Callable[[bool, bool], None]

# A sighting has no token, so all onlookers get it.
onlookers: list[Callable[[Sighting], None]] = []
_receivers: dict[int, Callable[..., None]] = {}
_numbers = itertools.count()


def _deliver(token: Tensor, *arguments: Any) -> None:
    # A graph may outlive the Watch that it was compiled under.
    if (receiver := _receivers.get(int(token))) is not None:
        receiver(*arguments)


def _show(host: Tensor, sight: int, *arguments: Any) -> None:
    sighting = Sighting(Sight(sight), *arguments)
    for onlooker in onlookers:
        onlooker(sighting)


def _show_recipe(host: Tensor, recipe: str, inputs: list[Tensor]) -> None:
    _show(host, Sight.RECIPE, functools.partial(recipes.follow, recipe, inputs))


_OPERATORS: dict[str, Callable[..., None]] = {
    "observe(Tensor token, Tensor tensor, str path, bool is_grad, bool grad_enabled)": _deliver,
    "mark(Tensor token, bool enters, bool grad_enabled, bool stays)": (
        lambda token, enters, grad_enabled, stays: _deliver(token, enters, grad_enabled)
    ),
    "see(Tensor host, int sight, Tensor? tensor, Tensor? key, float? scale, SymInt experts)": _show,
    "see_recipe(Tensor host, str recipe, Tensor[] inputs)": _show_recipe,
}


def _define() -> torch.library.Library:
    library = torch.library.Library("gradwatch", "DEF")
    tags = torch.Tag.flexible_layout, torch.Tag.cudagraph_unsafe
    for schema, body in _OPERATORS.items():
        name = library.define(f"{schema} -> ()", tags=tags)
        library.impl(name, body, "CompositeExplicitAutograd")
        torch.library.register_fake(f"gradwatch::{name}", lambda *arguments: None, lib=library)
        private.order_effects(library, f"gradwatch::{name}")
    return library


_library = None
# 2.10 has such operators, but cannot trace a gradient hook that calls one.
with contextlib.suppress(AttributeError, ImportError):
    _library = _define() if torch.__version__ >= "2.11.0a0" else None
available = _library is not None


def register(receiver: Receiver | MarkReceiver) -> Tensor:
    """Returns the token to observe with."""
    number = next(_numbers)
    _receivers[number] = receiver
    return torch.tensor(number, device="cpu")


def unregister(token: Tensor) -> None:
    del _receivers[int(token)]


def observe(tensor: Tensor, token: Tensor, path: str, values: bool, grads: bool) -> None:
    """While the compiler traces."""
    if values:
        torch.ops.gradwatch.observe(token, _plain(tensor), path, False, torch.is_grad_enabled())
    if grads and tensor.requires_grad and not isinstance(tensor, torch.nn.Parameter):

        def hook(grad: Tensor) -> None:
            torch.ops.gradwatch.observe(token, _plain(grad), path, True, True)

        tensor.register_hook(hook)


def mark(token: Tensor, enters: bool, stays: bool) -> None:
    """While the compiler traces, at the start and the end of a module.

    Unless `stays` is set, the mark is taken out of the graph if nothing in the module is read.
    """
    torch.ops.gradwatch.mark.default(token, enters, torch.is_grad_enabled(), stays)


def _plain(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    return tensor.to_local() if hasattr(tensor, "placements") else tensor  # type: ignore[attr-defined]
