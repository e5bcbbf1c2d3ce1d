"""Observing from inside a torch.compile graph, through an operator that the compiler cannot open.

The operator is an ordered side effect, so it is neither dropped, reordered nor recomputed. It is
told where it is by a tensor, not a number, so that blocks that share code also share one graph.

That tensor is on the CPU, and is the first argument, from which Inductor takes the operator's
device. So every version keeps the operator out of its CUDA graphs, though not all heed the tag.
"""

import contextlib
import itertools
from collections.abc import Callable

import torch
from torch import Tensor

from gradwatch._torch import private

# Takes the tensor, the rest of its name, whether it is a gradient, and whether gradients were on.
Receiver = Callable[[Tensor, str, bool, bool], None]

_receivers: dict[int, Receiver] = {}
_numbers = itertools.count()


def _deliver(token: Tensor, tensor: Tensor, path: str, is_grad: bool, grad_enabled: bool) -> None:
    # A graph may outlive the Watch that it was compiled under.
    if (receiver := _receivers.get(int(token))) is not None:
        receiver(tensor, path, is_grad, grad_enabled)


def _define() -> torch.library.Library:
    library = torch.library.Library("gradwatch", "DEF")
    library.define(
        "observe(Tensor token, Tensor tensor, str path, bool is_grad, bool grad_enabled) -> ()",
        tags=(torch.Tag.flexible_layout, torch.Tag.cudagraph_unsafe),
    )
    library.impl("observe", _deliver, "CompositeExplicitAutograd")
    torch.library.register_fake("gradwatch::observe", lambda *arguments: None, lib=library)
    private.order_effects(library, "gradwatch::observe")
    return library


_library = None
# 2.10 has such operators, but cannot trace a gradient hook that calls one.
with contextlib.suppress(AttributeError, ImportError):
    _library = _define() if torch.__version__ >= "2.11.0a0" else None
available = _library is not None


def register(receiver: Receiver) -> Tensor:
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


def _plain(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    return tensor.to_local() if hasattr(tensor, "placements") else tensor  # type: ignore[attr-defined]
