"""Reads fp16 outputs inside blocks, now and then.

Under autocast a pre-norm block returns fp32, so its own output never shows how near the values
inside it are to the top of fp16.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from gradwatch._core import Kind
from gradwatch._torch import private
from gradwatch._torch.model import names
from gradwatch._torch.patches import takes_hooks
from gradwatch._torch.readers.reader import Reader


class InnerOutputs(Reader):
    """It has hooks only during the steps that are due, and only in a job that uses fp16."""

    what = "outputs inside blocks"

    def start(self) -> None:
        self._layers: list[names.Branch] = []
        self._compiled = False

    def follow(self, blocks: Sequence[names.Branch], roots: object) -> None:
        observed = set(map(id, blocks)) if self.job.options.activations == "blocks" else set()
        inside = (branch for block in blocks if id(block) in observed for branch in block.walk())
        self._layers = [each for each in inside if id(each) not in observed and _multiplies(each)]

    def note_compiled(self) -> None:
        """Hooks that come and go could make a graph be compiled again."""
        self._compiled = True

    def begin_step(self) -> None:
        self.patches.close()
        if not self._compiled and self.rank.sends(Kind.inner_activation):
            self.job.visitors.append(self)

    def enter(self, name: str) -> None:
        """From inside a module's forward pass, where autocast is on if it ever is."""
        device = self.job.device.type
        is_half = (
            torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == torch.float16
        )
        for each in self._layers if is_half and not (self.patches.hooks or self._compiled) else ():
            self._hook(self.rank.id_of(Kind.inner_activation, each.name), each.layers[-1])

    def _hook(self, output_id: int, layer: nn.Module) -> None:
        def after(module: nn.Module, args: object, output: object) -> None:
            if torch.compiler.is_compiling() or module is not layer or type(output) is not Tensor:
                return
            if output.dtype == torch.float16 and self.job.in_first_forward():
                self.rank.observe(output_id, output)

        self.patches.after_forward(layer, after)


def _multiplies(branch: names.Branch) -> bool:
    module = branch.layers[-1]
    weight = private.parameter_table(module).get("weight") if takes_hooks(module) else None
    matrix = weight is not None and not nn.parameter.is_lazy(weight) and weight.dim() > 1
    return matrix or isinstance(module, nn.Linear)
