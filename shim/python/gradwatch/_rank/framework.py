"""Where a framework differs from PyTorch."""

import dataclasses
from collections.abc import Callable

from torch import nn

from gradwatch._torch.model import names
from gradwatch._torch.model.pieces import Piece
from gradwatch._torch.model.updates import Updates


@dataclasses.dataclass(frozen=True)
class Framework:
    """A framework that keeps the gradients gives `find_pieces`, and its model must not change."""

    updates: Updates | None = None
    find_pieces: Callable[[], list[Piece]] | None = None
    choose_pieces: Callable[[list[Piece]], list[Piece]] = list  # From those that PyTorch shows.
    rename: Callable[[nn.Module, str], str] | None = None  # From a model, and a name in it.
    may_hook: Callable[[names.Branch], bool] = lambda branch: True
    batch_first: bool = True

    def roots_of(self, models: list[nn.Module]) -> list[names.Branch]:
        roots = [names.tree(model) for model in models]
        for model, root in zip(models, roots, strict=True):
            for branch in root.walk() if self.rename else ():
                branch.name = self.rename(model, branch.name)  # type: ignore[misc]
        return roots


PYTORCH = Framework()
