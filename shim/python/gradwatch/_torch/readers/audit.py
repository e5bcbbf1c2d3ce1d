"""Reads what enters and leaves each matrix layer, in both runs of activation checkpointing.

The sender thread compares the two. A block's own output would not do, since the second run stops
as soon as it has all that the backward pass needs.
"""

import functools
from collections.abc import Sequence

from torch import Tensor, nn
from torch.compiler import is_compiling

from gradwatch._core import AUDITS_TO_TRUST, Kind, on_error
from gradwatch._torch import private
from gradwatch._torch.model import names
from gradwatch._torch.readers.inner import multiplies
from gradwatch._torch.readers.reader import Reader

_MOST_READINGS = 16384  # In a step. Later ones are left out.


class Audit(Reader):
    """Has hooks only in the steps that are due, unless removing them could recompile a graph."""

    what, sleeps = "the two runs of activation checkpointing", True

    def start(self) -> None:
        self._every, self._step, self._readings = self.job.options.audit_every, -1, 0
        self._layers: list[tuple[nn.Module, str]] = []
        self.job.wake(self, self._every > 0)

    def follow(self, observed: object, roots: Sequence[names.Branch]) -> None:
        job = self.job
        self._layers = [
            (layer.layers[-1], f"{block.name or 'model'}[{_inside(block, layer)}")
            for block in (names.select(roots, "blocks") if self._every else ())
            for layer in block.walk()
            if multiplies(layer) and job.may_hook(layer) and job.options.reports(block.name)
            if not isinstance(layer.layers[-1], (nn.Embedding, nn.EmbeddingBag))
        ]
        self.patches.close()

    def begin_step(self) -> None:
        """The first audits come at once, to learn which blocks repeat."""
        self._step, self._readings = self._step + 1, 0
        is_due = self._step % self._every == 0 or self._step <= AUDITS_TO_TRUST
        self.rank.audited = is_due and self._step > 0
        if self.rank.audited and not self.patches.hooks:
            for layer, name in self._layers:
                self._hook(layer, name)
        elif not self.rank.audited and self.patches.hooks and not private.graphs_compiled():
            self.patches.close()

    def fail(self, error: Exception) -> None:
        self.rank.audited = False
        super().fail(error)

    def _hook(self, layer: nn.Module, name: str) -> None:
        read_input, read_output = (
            functools.partial(self._read, self.rank.id_of(Kind.audited, name + end))
            for end in (" input]", "]")
        )

        def before(module: nn.Module, args: tuple[object, ...], kwargs: object = None) -> None:
            if not is_compiling() and module is layer and args:
                read_input(args[0])

        def after(module: nn.Module, args: object, output: object) -> None:
            if not is_compiling() and module is layer:
                read_output(output[0] if isinstance(output, tuple) and output else output)

        self.patches.before_forward(layer, before)
        self.patches.after_forward(layer, after)

    def _read(self, key: int, value: object) -> None:
        with on_error(self.fail):
            if not self.rank.audited or self._readings == _MOST_READINGS or private.is_tracing():
                return
            second = private.graph_task_id() != -1
            if isinstance(value, Tensor) and value.is_floating_point():
                if second and private.replays_products():
                    why = "selective checkpointing does not compute all products again"
                    self.rank.note_unseen("some wrong bits", why)
                if second or self.job.is_training(grad_enabled=True):
                    self._readings += 1
                    self.rank.observe(key, value, None, second)


def _inside(block: names.Branch, layer: names.Branch) -> str:
    return layer.name.removeprefix(block.name).removeprefix(".")
