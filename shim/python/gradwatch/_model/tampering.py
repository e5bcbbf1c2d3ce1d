"""Notices when a script changes its gradients by hand, so that their norm is not the true one."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradwatch._model.tensors import local

_WITNESSES = 3
_SMALL = 1 << 16  # Elements.


def versions(gradients: Sequence[Tensor]) -> list[int]:
    return [each._version for each in gradients]


@torch.no_grad()
def peaks(gradients: Sequence[Tensor], of_all: bool = True) -> Tensor | None:
    """Code that goes through `.data` leaves no trace but in the values."""
    pieces = (local(each) for each in reversed(gradients) if not each.is_sparse)
    # The last layers have the largest gradients, which a clamp meets first.
    filled = itertools.islice(filter(Tensor.numel, pieces), None if of_all else _WITNESSES)
    dense = [each if of_all or each.numel() <= _SMALL else each[0] for each in filled]
    if not dense:
        return None
    found = torch._foreach_norm(dense, float("inf"))
    return torch.stack([each.to(found[0].device, torch.float32) for each in found])


def differ(before: Tensor, after: Tensor) -> Tensor:
    """A NaN that has spread is no sign of clipping."""
    return ((before != after) & after.isfinite()).any()


class HookChanges:
    """Hooks on parameters change gradients inside the backward pass, where no version shows it."""

    def __init__(self) -> None:
        self.found: Tensor | None = None  # A 0-dim flag.
        self.compares = True  # In this step. Otherwise, hooks that have only read cost nothing.
        self._writes = False

    def follow(self, parameters: Sequence[Tensor]) -> None:
        for parameter in parameters:
            for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
                hooks = getattr(parameter, name, None) or {}
                for key, hook in list(hooks.items()):
                    owner = getattr(getattr(hook, "func", hook), "__module__", None) or ""
                    if not owner.startswith(("gradwatch.", "torch.")):
                        followed = functools.partial(self._run, name == "_backward_hooks", hook)
                        # As for PyTorch's own, pickling a parameter drops it without a word.
                        hooks[key] = torch.utils.hooks.unserializable_hook(followed)

    def _run(self, gets_gradient: bool, hook: Callable[[Any], Any], given: Tensor) -> Any:
        gradient = given if gets_gradient else given.grad
        if gradient is None:
            return hook(given)
        before = peaks([gradient]) if self.compares or self._writes else None
        version, result = gradient._version, hook(given)
        self._writes |= result is not None or gradient._version != version
        gradient = (given if result is None else result) if gets_gradient else given.grad
        if before is not None and gradient is not None and (after := peaks([gradient])) is not None:
            changed = differ(before, after)
            self.found = changed if self.found is None else self.found | changed.to(self.found)
        return result
