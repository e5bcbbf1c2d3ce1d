"""The one place that changes what is not ours: functions, methods, attributes and hooks.

Our code in a patch cannot raise into the job, and every change is undone by `close`. Copies,
pickles and scripts of a patched object have none of it.
"""

import collections
import contextlib
import dataclasses
import functools
import sys
import types
import weakref
from collections.abc import Callable, Iterable, MutableMapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from gradwatch._core import on_error
from gradwatch._torch import private

# PyTorch, copy and pickle look these up on the instance, so ours can leave the hooks out.
_FILTERS = ("__getstate__", "__prepare_scriptable__")
_NOTHING = object()


@dataclasses.dataclass
class Call:
    """One call of a patched function. `before` may change its arguments, and `after` its result."""

    original: Callable[..., Any]
    args: tuple[Any, ...]  # A method that was patched on its class gets `self` first.
    kwargs: dict[str, Any]
    result: Any = None
    skipped: bool = False  # Set it to leave out the original, and `after`.
    contexts: contextlib.ExitStack = dataclasses.field(default_factory=contextlib.ExitStack)

    def argument(self, position: int, name: str) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name)


Action = Callable[[Call], object]


class Switch(NamedTuple):
    module: nn.Module
    key: int
    hook: Callable[..., None]


def set_switches(switches: Iterable[Switch], states: Iterable[bool]) -> None:
    """Takes each switch's pre-hook out of its module, or puts it back before all other hooks."""
    for (module, key, hook), on in zip(switches, states, strict=False):
        table = vars(module)[private.PRE_HOOKS]
        table[key] = hook
        table.move_to_end(key, last=False) if on else table.pop(key)


class _StandIn:
    def __init__(self, owner: Any, name: str, actions: list[Action | None], fail: Any) -> None:
        self.earlier = vars(owner).get(name, _NOTHING)
        self.actions = actions  # Empty once it has been undone.
        self.owner: Callable[[], Any] = weakref.ref(owner)
        self._name = name
        self._fail = fail

    def _original(self) -> Any:
        if self.earlier is not _NOTHING:
            return self.earlier
        return types.MethodType(getattr(type(self.owner()), self._name), self.owner())

    @private.compile_only_beneath
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._original()(*args, **kwargs)
        call = self._begin(args, kwargs)
        try:
            if not call.skipped:
                call.result = call.original(*call.args, **call.kwargs)
        except BaseException as error:
            self._end(call, error)
            raise
        return self._end(call, None)

    @private.never_compile_alone
    def _begin(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        call = Call(self._original(), args, kwargs)
        with on_error(self._fail):
            if self.actions and (before := self.actions[0]):
                before(call)
        return call

    @private.never_compile_alone
    def _end(self, call: Call, error: BaseException | None) -> Any:
        with on_error(self._fail):
            if error is None:
                call.contexts.close()
            else:
                call.contexts.__exit__(type(error), error, error.__traceback__)
            if error is None and not call.skipped and self.actions and (after := self.actions[1]):
                after(call)
        return call.result

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        # A copy of the owner, as a spawned data loader may get, has the plain method.
        original = self._original()
        if self.earlier is _NOTHING:
            return functools.partial, (original.__func__, original.__self__)
        return functools.partial, (original,)


def _as_function(stand_in: _StandIn) -> Callable[..., Any]:
    original = stand_in.earlier

    @private.compile_only_beneath
    def patched(*args: Any, **kwargs: Any) -> Any:
        return (original if torch.compiler.is_compiling() else stand_in)(*args, **kwargs)

    vars(functools.update_wrapper(patched, original))["gradwatch"] = stand_in
    return patched


def _stand_in_of(value: Any) -> _StandIn | None:
    found = vars(value).get("gradwatch") if isinstance(value, types.FunctionType) else value
    is_ours = isinstance(found, _StandIn) and (found is value or found.earlier is value.__wrapped__)
    return found if is_ours else None


def _undo(alive: "weakref.ref[_StandIn]", name: str) -> None:
    """A patch that lies under a later patch stays, and does nothing, until the later one goes."""
    if (stand_in := alive()) is None or (owner := stand_in.owner()) is None:
        return
    stand_in.actions = []
    while (top := _stand_in_of(vars(owner).get(name))) is not None and not top.actions:
        _put(owner, name, top.earlier)


def _put(owner: Any, name: str, value: object) -> None:
    if isinstance(owner, type):
        setattr(owner, name, value)
    elif value is _NOTHING:
        del vars(owner)[name]
    else:
        vars(owner)[name] = value


class Patches:
    """`fail` gets each error that our code in a patch, or in an optimizer's hook, has raised."""

    def __init__(self, fail: Callable[[Exception], object]) -> None:
        self.fail = fail
        self._undos: list[Callable[[], object]] = []
        self.hooks: dict[int, Callable[..., None]] = {}  # On modules, by their keys.

    def patch(
        self,
        owner: Any,
        name: str,
        before: Action | None = None,
        after: Action | None = None,
        *,
        aliases: Iterable[Any] = (),
        hold: bool = False,
    ) -> None:
        """Patches a function of a module or a class, and its `aliases`, or a method of one object.

        With `hold` that method keeps its object alive, as a bound one would in `make().method()`.
        """
        stand_in = _StandIn(owner, name, [before, after], self.fail)
        if hold:
            stand_in.owner = lambda: owner
        is_shared = isinstance(owner, (type, types.ModuleType))
        _put(owner, name, _as_function(stand_in) if is_shared else stand_in)
        self.on_close(functools.partial(_undo, weakref.ref(stand_in), name))
        for alias in aliases:
            self.replace(vars(alias), name, vars(owner)[name])

    def replace(self, table: MutableMapping[Any, Any], key: object, value: object) -> None:
        earlier, table[key] = table[key], value
        self.on_close(lambda: table.update({key: earlier}) if table.get(key) is value else None)

    def shadow(self, owner: object, name: str, value: object) -> None:
        """A quick patch with no guard, for a method that the object has only from its class."""
        vars(owner)[name] = value
        self._undos.append(functools.partial(vars(owner).pop, name, None))

    def on_close(self, action: Callable[[], object]) -> None:
        self._undos.append(action)

    def keep(self, handle: Any) -> None:
        self.on_close(handle.remove)

    def around_optimizer_steps(
        self, before: Callable[..., None], after: Callable[..., None]
    ) -> None:
        """Hears the steps of every optimizer in the process, except in compiled code."""
        listener = [before, after, self.fail]
        _step_hooks.add(listener)
        self.on_close(functools.partial(_step_hooks.remove, listener))

    def before_forward(
        self, module: nn.Module, hook: Callable[..., None], *, first: bool = False
    ) -> Switch:
        """Hooks on modules run too often for a guard here, so each must have its own."""
        hook = private.never_compile_alone(hook)
        handle = module.register_forward_pre_hook(hook, prepend=first, with_kwargs=True)
        self._hide(module, hook, handle)
        return Switch(module, handle.id, hook)

    def after_forward(
        self, module: nn.Module, hook: Callable[..., None], *, always: bool = False
    ) -> None:
        hook = private.never_compile_alone(hook)
        self._hide(module, hook, module.register_forward_hook(hook, always_call=always))

    def _hide(self, module: nn.Module, hook: Callable[..., None], handle: Any) -> None:
        state = vars(module)
        hidden = state.setdefault("__getstate__", functools.partial(_state, module, set())).args[1]
        state["__prepare_scriptable__"] = functools.partial(_scriptable, module)
        hidden.add(handle.id)
        self.hooks[handle.id] = hook

        def remove() -> None:
            handle.remove()
            hidden.remove(handle.id)
            for name in () if hidden else _FILTERS:
                del vars(module)[name]

        self.on_close(remove)

    def remove_copies(self, modules: Iterable[nn.Module]) -> None:
        """Quantization swaps a module for another, and copies the old module's hooks to it."""
        ours = {id(hook): key for key, hook in self.hooks.items()}
        for table in (vars(each).get(name, {}) for each in modules for name in private.HOOK_TABLES):
            for key in [key for key, hook in table.items() if ours.get(id(hook), key) != key]:
                del table[key]

    def close(self) -> None:
        self.hooks = {}
        while self._undos:
            self._undos.pop()()


class _StepHooks:
    """One pair for all listeners. An optimizer that is running its hooks raises if they change."""

    def __init__(self) -> None:
        self._listeners: list[list[Any]] = []
        self._handles: list[Any] = []

    @private.never_compile_alone
    def _tell(self, which: int, optimizer: Any, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling():
            return
        for listener in self._listeners:  # This includes a listener that is added meanwhile.
            if listener:
                with on_error(listener[2]):
                    listener[which](optimizer, args, kwargs)

    def add(self, listener: list[Any]) -> None:
        self._listeners.append(listener)
        self._handles = self._handles or [
            register_optimizer_step_pre_hook(functools.partial(self._tell, 0)),
            register_optimizer_step_post_hook(functools.partial(self._tell, 1)),
        ]

    def remove(self, listener: list[Any]) -> None:
        """Inside an optimizer's step the listener is only emptied, and goes at the next call."""
        listener.clear()
        frames: list[Any] = list(sys._current_frames().values())  # noqa: SLF001
        for frame in frames:
            if frame.f_globals.get("__name__") == "torch.optim.optimizer":
                return
            frames += filter(None, [frame.f_back])
        self._listeners = list(filter(None, self._listeners))
        while self._handles and not self._listeners:
            self._handles.pop().remove()


_step_hooks = _StepHooks()


def takes_hooks(module: nn.Module) -> bool:
    return not isinstance(module, getattr(torch.jit, "ScriptModule", ()))


def _without(state: dict[str, Any], hidden: set[int]) -> dict[str, Any]:
    state = {key: value for key, value in state.items() if key not in _FILTERS}
    for table in state.keys() & {*private.HOOK_TABLES, *private.HOOK_FLAGS}:
        state[table] = collections.OrderedDict(
            each for each in state[table].items() if each[0] not in hidden
        )
    return state


def _state(module: nn.Module, hidden: set[int]) -> dict[str, Any]:
    return _without(getattr(type(module), "__getstate__", vars)(module), hidden)


def _bare_tree(module: Any, made: dict[int, Any]) -> Any:
    """New modules, with the same tensors and none of our hooks."""
    if module is None or not takes_hooks(module):
        return module
    if id(module) not in made:
        made[id(module)] = bare = object.__new__(type(module))
        ours = vars(module).get("__getstate__")
        vars(bare).update(_without(vars(module), ours.args[1] if ours else set()))
        children = private.module_table(module).items()
        vars(bare)[private.MODULES] = {name: _bare_tree(child, made) for name, child in children}
    return made[id(module)]


def _scriptable(module: nn.Module) -> nn.Module:
    """TorchScript would try to compile the hooks, and it replaces the children of what it gets."""
    bare: nn.Module = _bare_tree(module, {})
    return getattr(bare, "__prepare_scriptable__", lambda: bare)()
