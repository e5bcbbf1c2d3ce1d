"""Notices when a parameter's own hook changes its gradient, which hides the true norm."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradwatch._torch import private
from gradwatch._torch.model import devices
from gradwatch._torch.model.tensors import local
from gradwatch._torch.patches import Patches

# Hooks are compared for this many steps after their number has changed, and now and then.
_FIRST_STEPS = 20
_EVERY = 100


def _peak(gradient: Tensor | None) -> Tensor | None:
    """Code that goes through `.data` leaves no trace but in the values."""
    if gradient is None or gradient.is_sparse or local(gradient).numel() == 0:
        return None
    peak: Tensor = torch.linalg.vector_norm(local(gradient).detach(), math.inf)
    return peak


class UserHooks:
    """`changed` is a flag on the device. The host reads a copy with no wait, perhaps late."""

    def __init__(self, patches: Patches, device: torch.device) -> None:
        self.changed: Tensor | None = None
        self._compares = True  # In this step. Otherwise, hooks that have only read cost nothing.
        self._patches, self._device = patches, device
        self._writes = False
        self._count, self._counted_at = 0, 0
        self._on_host = devices.host_mirror(torch.zeros((), dtype=torch.bool, device=device))

    def has_changed(self) -> bool:
        return self.changed is not None and bool(
            self._on_host.copy_(self.changed, non_blocking=True)
        )

    def follow(self, parameters: Sequence[Tensor], step: int) -> None:
        """Before each backward pass."""
        tables = itertools.chain(
            map(private.gradient_hooks, parameters), map(private.accumulation_hooks, parameters)
        )
        if (count := sum(map(len, filter(None, tables)))) != self._count:
            self._count, self._counted_at = count, step
        self._compares = step - self._counted_at < _FIRST_STEPS or step % _EVERY == 0
        for parameter in parameters if self._compares else ():
            for table in (private.gradient_hooks, private.accumulation_hooks):
                for key, hook in list((hooks := table(parameter) or {}).items()):
                    owner = getattr(getattr(hook, "func", hook), "__module__", None) or ""
                    if not owner.startswith(("gradwatch.", "torch.")):
                        followed = functools.partial(
                            self._run, table is private.gradient_hooks, hook
                        )
                        # As for PyTorch's own, pickling a parameter drops it without a word.
                        self._patches.replace(
                            hooks, key, torch.utils.hooks.unserializable_hook(followed)
                        )

    def _run(self, gets_gradient: bool, hook: Callable[[Any], Any], given: Tensor) -> Any:
        gradient = given if gets_gradient else given.grad
        before = _peak(gradient) if self._compares or self._writes else None
        result = hook(given)
        self._writes |= result is not None
        if before is None:
            return result
        after = _peak((given if result is None else result) if gets_gradient else given.grad)
        if after is not None:  # A NaN that has spread is no sign of clipping.
            changed = ((before != after) & after.isfinite()).to(self._device, non_blocking=True)
            self.changed = changed if self.changed is None else self.changed | changed
        return result
