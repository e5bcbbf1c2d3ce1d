"""Finds out whether the model reorders its batch. A row's number would then name another sample.

The first training pass is followed call by call, unless something may be compiled, since a function
mode would make it compile twice. Autograd's graph and the compiler's graphs show the rest.
"""

import contextlib
import functools
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from gradwatch._torch import private
from gradwatch._torch.model import names
from gradwatch._torch.model.tensors import leaves, nodes_of
from gradwatch._torch.patches import Patches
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


class RowOrder(Reader):
    what, sleeps = "the batch's rows", True

    def start(self) -> None:
        self._pass = Patches(self.fail)
        self.patches.on_close(self._pass.close)
        self._rows: set[str] = set()  # The first dimensions of the model's inputs.
        self._mode = _Mode()
        self.job.wake(self, self.rank.names_rows and self.job.options.activations != "none")

    def see_inputs(self, args: object, kwargs: object) -> None:
        self._pass.close()
        inputs = (each for _, each in leaves((args, kwargs), any_type=True))
        self._rows = reordering.rows_of(inputs)
        modules = names.modules_of(self.job.find_roots())
        # A mode would take an attention layer in eval mode off its fast path.
        if not private.may_compile() and all(each.training for each in modules):
            private.push_function_mode(self._mode)
            self._pass.on_close(functools.partial(private.remove_function_mode, self._mode))
            self._pass.patch(torch, "compile", lambda call: self._pass.close())

    def see_output(self, output: object) -> None:
        self._pass.close()
        self.job.wake(self, False)
        in_graph = map(reordering.rows_moved_by_node, nodes_of(output, _MOST_NODES))
        if self._rows & {*self._mode.moved, *in_graph}:
            self.job.name_no_rows()
