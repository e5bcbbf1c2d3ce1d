"""Finds out whether the model reorders its batch. A row's number would then name another sample.

The first step's forward passes are followed call by call, unless something may be compiled: a
function mode would make that compile twice. The graphs of autograd and the compiler show the rest.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from gradwatch._torch import private
from gradwatch._torch.model import names
from gradwatch._torch.model.tensors import leaves, nodes_of
from gradwatch._torch.patches import Patches, takes_hooks
from gradwatch._torch.readers import reordering
from gradwatch._torch.readers.reader import Reader

_MOST_NODES = 100_000


class _Mode(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.moved: set[str | None] = set()

    @private.never_compile_alone
    def __torch_function__(self, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not is_dynamo_compiling() and func in reordering.MOVERS:
            with contextlib.suppress(Exception):  # The job's own call must not fail.
                self.moved.add(reordering.rows_moved_by_call(func, args, kwargs or {}))
        return result


def _entries(module: nn.Module) -> Iterator[nn.Module]:
    """What a job calls in place of a model that is only a container."""
    for child in module.children() if type(module).forward is nn.Module.forward else ():
        if type(child).forward is nn.Module.forward:
            yield from _entries(child)
        elif list(child.children()) and takes_hooks(child):
            yield child


class RowOrder(Reader):
    what, sleeps = "the batch's rows", True

    def start(self) -> None:
        self._call, self._hooks = Patches(self.fail), Patches(self.fail)
        self.patches.on_close(self._close)
        self._rows: set[str] = set()  # The first dimensions of the outermost call's inputs.
        self._depth = 0
        self._mode = _Mode()
        if self.rank.names_rows and self.job.options.activations != "none":
            self.job.wake(self, True)
            roots = [] if private.may_compile() else self.job.find_roots()
            for module in (each for root in roots for each in _entries(root.layers[-1])):
                self._hooks.before_forward(module, self._before_entry)
                self._hooks.after_forward(module, self._after_entry, always=True)

    def _before_entry(self, module: nn.Module, args: object, kwargs: object = None) -> None:
        if not is_compiling() and self.job.in_first_forward():
            self.job.tell("see_call", args, kwargs)

    def _after_entry(self, module: nn.Module, args: object, output: object) -> None:
        if not is_compiling() and self.job.in_first_forward():
            self.job.tell("see_output", output)

    def see_inputs(self, args: object, kwargs: object) -> None:
        self._depth += 1
        if self._depth > 1:
            return
        self._rows = reordering.rows_of(it for _, it in leaves((args, kwargs), any_type=True))
        modules = names.modules_of(self.job.find_roots())
        # A mode would take an attention layer in eval mode off its fast path.
        layers = (each for each in modules if isinstance(each, nn.MultiheadAttention))
        if not private.may_compile() and all(each.training for each in layers):
            private.push_function_mode(self._mode)
            self._call.on_close(functools.partial(private.remove_function_mode, self._mode))
            self._call.patch(torch, "compile", lambda call: self._call.close())

    see_call = see_inputs

    def see_output(self, output: object) -> None:
        self._depth = max(self._depth - 1, 0)
        if self._depth == 0:
            self._call.close()
            in_graph = map(reordering.rows_moved_by_node, nodes_of(output, _MOST_NODES))
            if self._rows & {*self._mode.moved, *in_graph}:
                self.job.name_no_rows()

    def before_vote(self) -> None:
        self._close()
        self.job.wake(self, False)

    def _close(self) -> None:
        self._call.close()
        self._hooks.close()
