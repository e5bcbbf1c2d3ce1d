"""Hooks that leave no trace in copies and pickles of a module."""

import collections
import functools
from collections.abc import Callable
from typing import Any

from torch import nn

_HOOK_TABLES = (
    "_forward_hooks",
    "_forward_hooks_always_called",
    "_forward_hooks_with_kwargs",
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
)


def _state_without(module: nn.Module, hook_ids: set[int]) -> dict[str, Any]:
    getstate = getattr(type(module), "__getstate__", vars)
    state = dict(getstate(module))
    state.pop("__getstate__", None)
    for table in _HOOK_TABLES:
        if table in state:
            kept = (item for item in state[table].items() if item[0] not in hook_ids)
            state[table] = collections.OrderedDict(kept)
    return state


class Hooks:
    """Owns hooks on modules and tensors, until `close`."""

    def __init__(self) -> None:
        self._handles: list[Any] = []
        self._on_modules: list[tuple[nn.Module, int]] = []

    def keep(self, handle: Any) -> None:
        self._handles.append(handle)

    def after(self, module: nn.Module, hook: Callable[..., None], *, always: bool = False) -> None:
        self._hide(module, module.register_forward_hook(hook, always_call=always))

    def before(self, module: nn.Module, hook: Callable[..., None]) -> None:
        self._hide(module, module.register_forward_pre_hook(hook, with_kwargs=True))

    def _hide(self, module: nn.Module, handle: Any) -> None:
        # copy and pickle look `__getstate__` up on the instance, so this one can filter its hooks.
        getstate = vars(module).setdefault(
            "__getstate__", functools.partial(_state_without, module, set())
        )
        getstate.args[1].add(handle.id)
        self._on_modules.append((module, handle.id))
        self.keep(handle)

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()
        for module, hook_id in self._on_modules:
            hook_ids = vars(module)["__getstate__"].args[1]
            hook_ids.remove(hook_id)
            if not hook_ids:
                del vars(module)["__getstate__"]
        self._handles, self._on_modules = [], []
