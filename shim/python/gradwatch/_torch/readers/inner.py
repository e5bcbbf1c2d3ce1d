"""Reads what enters and leaves the layers inside blocks, now and then.

A block's own output never shows how near the values inside it are to the top of a format. The
largest is often no module's output: a gated MLP's product is only its last layer's input.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from gradwatch._core import Kind
from gradwatch._torch import private
from gradwatch._torch.model import names
from gradwatch._torch.patches import takes_hooks
from gradwatch._torch.readers.reader import Reader


class InnerValues(Reader):
    """Has hooks only during the steps that are due. Unless asked, reads only fp16 values."""

    what = "values inside blocks"

    def start(self) -> None:
        self._asked = self.job.options.reads_inner
        self._layers: list[names.Branch] = []
        self._observed: set[int] = set()  # The modules whose outputs are read anyway.
        self._compiled = False

    def follow(self, blocks: Sequence[names.Branch], roots: object) -> None:
        job, self._observed = self.job, set(map(id, blocks))
        inside = {id(each): each for block in blocks for each in block.walk()}
        self._layers = [
            each
            for key, each in inside.items()
            if self._asked or (job.options.activations == "blocks" and key not in self._observed)
            if multiplies(each) and job.may_hook(each)
        ]

    def note_compiled(self) -> None:
        """Hooks that come and go could make a graph be compiled again."""
        self._compiled = True

    def begin_step(self) -> None:
        if self.patches.hooks:
            self.patches.close()
        if not self._compiled and self.rank.sends(Kind.inner_activation):
            self.job.visitors.append(self)

    def enter(self, name: str) -> None:
        """From inside a module's forward pass, where autocast is on if it ever is."""
        device = self.job.device.type
        reads = self._asked or (
            torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == torch.float16
        )
        for each in self._layers if reads and not (self.patches.hooks or self._compiled) else ():
            self._hook(each)

    def _hook(self, branch: names.Branch) -> None:
        layer, reads_output = branch.layers[-1], id(branch) not in self._observed

        def after(module: nn.Module, args: tuple[object, ...], output: object) -> None:
            if torch.compiler.is_compiling() or module is not layer:
                return
            if self.job.in_first_forward():
                self._read(f"{branch.name}[input]", args[0] if args else None)
                if reads_output:
                    self._read(branch.name, output)

        self.patches.after_forward(layer, after)

    def _read(self, name: str, value: object) -> None:
        if type(value) is Tensor and (
            value.is_floating_point() if self._asked else value.dtype == torch.float16
        ):
            self.rank.observe(self.rank.id_of(Kind.inner_activation, name), value)


def multiplies(branch: names.Branch) -> bool:
    module = branch.layers[-1]
    weight = private.parameter_table(module).get("weight") if takes_hooks(module) else None
    matrix = weight is not None and not nn.parameter.is_lazy(weight) and weight.dim() > 1
    return matrix or isinstance(module, nn.Linear)
