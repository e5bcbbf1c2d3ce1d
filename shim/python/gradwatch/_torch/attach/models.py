"""Finds the model that an optimizer or a backward pass trains."""

import gc
from collections.abc import Sequence

from torch import Tensor, nn

from gradwatch._torch import private
from gradwatch._torch.model import names


def ids_in(module: nn.Module) -> set[int]:
    return set(map(id, module.parameters()))


def _is_sharded(module: nn.Module) -> bool:
    return any("FSDP" in type(each).__name__ for each in module.modules())


def smallest_holder(model: nn.Module, parameters: Sequence[Tensor]) -> nn.Module:
    """It does not look inside a wrapper, which may reduce the gradients."""
    wanted, branch = set(map(id, parameters)) & ids_in(model), names.tree(model)
    inner = (each.layers[0] for each in branch.children if wanted <= ids_in(each.layers[0]))
    child = next(inner, None) if wanted and len(branch.layers) == 1 else None
    return model if child is None or _is_sharded(model) else smallest_holder(child, parameters)


def model_of(called: nn.Module, parameters: Sequence[Tensor]) -> list[nn.Module]:
    """`called` is the first module that has been called with any of these parameters in it."""
    # FSDP shows other objects than the optimizer's while a module is gathered.
    if _is_sharded(called) or set(map(id, parameters)) <= ids_in(called):
        return [called]
    return holders_of(parameters)


def holders_of(parameters: Sequence[Tensor]) -> list[nn.Module]:
    wanted = set(map(id, parameters))
    holders = [
        each
        for each in gc.get_objects()
        if issubclass(type(each), nn.Module)
        and private.MODULES in vars(each)
        and ids_in(each) & wanted
    ]
    inner = {id(child) for each in holders for child in each.children()}
    outermost = [each for each in holders if id(each) not in inner]
    # Every rank must come to the same order.
    places = {id(each): place for place, each in enumerate(parameters)}
    outermost.sort(
        key=lambda each: (
            min(places[key] for key in ids_in(each) & wanted),
            -len(ids_in(each) & wanted),
        )
    )
    parts: dict[str, nn.Module] = {}
    for each in outermost:
        if ids_in(each) & wanted:
            wanted -= ids_in(each)
            name = type(each).__name__
            parts[f"{name}_{len(parts)}" if name in parts else name] = each
    models: list[nn.Module] = list(parts.values()) if len(parts) == 1 else [nn.ModuleDict(parts)]
    loose = nn.Module()  # Such as a learned temperature. It need not be a Parameter.
    for place, each in enumerate(parameters):
        if id(each) in wanted:
            private.parameter_table(loose)[f"parameter_{place}"] = each
    if not wanted:
        return models
    return [*models, loose] if parts else [loose]
