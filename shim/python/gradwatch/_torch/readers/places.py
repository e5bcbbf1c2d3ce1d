"""The modules to which attention and routing are ascribed, and what is known of each."""

import inspect
import itertools
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from gradwatch._core import Kind
from gradwatch._torch import private
from gradwatch._torch.readers import attention, routing


def callers() -> Iterator[Any]:
    """The modules whose calls this thread is in, innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == private.MODULE_CALL:
            yield frame.f_locals.get("self")
        frame = frame.f_back


def _routers(module: nn.Module) -> Iterator[nn.Module]:
    """The largest parts of the module that may route, and do not attend."""
    for child in module.children():
        if attention.attends(child) or type(child).forward is nn.Module.forward:
            yield from _routers(child)
        elif routing.expert_counts(child):
            yield child


class Place:
    """An observed module, or the model, which has no name."""

    def __init__(self, name: str, module: nn.Module, reported: bool) -> None:
        self.name = name
        self.reported = reported
        self.modules = list(module.modules())
        self.layers = [each for each in self.modules if isinstance(each, nn.MultiheadAttention)]
        self.attends = attention.attends(module)
        self.expert_counts = routing.expert_counts(module)
        self.routers = list(_routers(module)) if name and self.expert_counts else []
        self.found: list[Kind] = []
        self.holder: nn.Module | None = None  # The one submodule that showed all of `found`.
        self.load = routing.Load()
        self.uses_top_k = False
        self.shifted: torch.Size | None = None  # The shape of logits whose maximum has been taken.
        self.has_run = False  # With no mode, which shows whether it compiles anything.
        self.searched = False  # In this step.
        self.searches = 0
        self.has_split_heads = False
        self.is_in_graph = False  # With its hooks, so that the compiler has seen all of it.

    def seems_to_have(self, kind: Kind) -> bool:
        return self.attends if kind is Kind.attention_logit else bool(self.expert_counts)

    def is_nested_with(self, other: "Place") -> bool:
        ours, theirs = f"{self.name}.", f"{other.name}."
        return not other.name or ours.startswith(theirs) or theirs.startswith(ours)

    def compiles(self, compiling: set[type]) -> bool:
        children = itertools.chain.from_iterable(map(private.module_table, self.modules))
        return (
            not compiling.isdisjoint(map(type, self.modules))
            or private.COMPILED in children
            or any(map(private.compiled_call, self.modules))
        )

    def has_fast_path(self) -> bool:
        """A function mode would take an attention layer in eval mode off its fast path."""
        return not all(map(operator.attrgetter("training"), self.layers))

    def note(self, kind: Kind) -> None:
        """Called from inside the call that has shown the kind."""
        holder = next(callers(), None)
        # One holder will do, if the call is in a part of this module. A cast may be in its hook.
        is_part = kind is not Kind.saturation and any(holder is it for it in self.modules[1:])
        is_only = not self.found or self.holder is holder
        self.holder = holder if self.name and is_part and is_only else None
        self.found += [kind] * (kind not in self.found)

    def suspects(self) -> set[type]:
        """The classes that may have compiled a graph, which their other instances will run."""
        inner = (type(each) for each in self.modules[1:] if self.name)
        return {type(self.modules[0]), *(c for c in inner if not c.__module__.startswith("torch."))}
