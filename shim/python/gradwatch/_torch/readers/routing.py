"""The load on each expert, from the choices that a router makes."""

import torch
from torch import Tensor, nn

from gradwatch._torch import private

# Fewer choices than this for each expert could leave one idle by chance.
_FEWEST_CHOICES = 32
_MOST_EXPERTS = 1 << 16


def _own_shapes(module: nn.Module, dims: int) -> list[torch.Size]:
    built = (each for each in module.parameters(recurse=False) if not nn.parameter.is_lazy(each))
    return [each.shape for each in built if each.dim() == dims]


def expert_counts(module: nn.Module) -> set[int]:
    """How many experts a router inside `module` may choose from. Empty if it has no experts."""
    counts: set[object] = set()
    has_experts = False
    for path, each in module.named_modules():
        name = path.rpartition(".")[2].lower()
        keys = " ".join([name, type(each).__name__, *private.parameter_table(each)]).lower()
        if "expert" in keys or "moe" in keys:
            has_experts = True
            counts |= {shape[0] for shape in _own_shapes(each, 3)}
            # Any other number could be that of the groups, which some routers choose from first.
            if isinstance(each, (nn.ModuleList, nn.ModuleDict)):
                counts.add(len(each))
        # Under expert parallelism, only the router knows how many there are.
        if "router" in path.lower() or name in ("gate", "gating"):
            has_experts |= "router" in name
            for layer in each.modules():
                own = map(min, _own_shapes(layer, 2))
                counts |= {layer.out_features} if hasattr(layer, "out_features") else {*own}
        counts.add(getattr(each, "num_experts", None))
    found = {count for count in counts if isinstance(count, int) and 2 <= count <= _MOST_EXPERTS}
    return found if has_experts else set()


class Load:
    """Adds up one module's choices, over as many passes as it takes to have enough."""

    def __init__(self) -> None:
        self._tokens: Tensor | None = None
        self._choices = 0

    def add(self, indices: Tensor, experts: int) -> None:
        if self._tokens is None or len(self._tokens) != experts:
            self._tokens = torch.zeros(experts, dtype=torch.int64, device=indices.device)
            self._choices = 0
        chosen = indices.flatten()
        self._tokens.scatter_add_(0, chosen, torch.ones_like(chosen))
        self._choices += len(chosen)

    def take(self) -> Tensor | None:
        """Each expert's tokens, over an even share."""
        if self._tokens is None or self._choices < _FEWEST_CHOICES * len(self._tokens):
            return None
        tokens, self._tokens = self._tokens, None
        return tokens.float() * (len(tokens) / self._choices)
