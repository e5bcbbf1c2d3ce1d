"""The arguments of Watch, checked. A wrong one raises at once, and is named."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from gradwatch import _core
from gradwatch._core import Kind
from gradwatch._torch.model import names
from gradwatch._torch.model.devices import distributed

_MODULE_SETS = ("blocks", "all", "none")


@dataclasses.dataclass(frozen=True)
class Options:
    models: list[nn.Module]
    optimizers: list[torch.optim.Optimizer]
    scaler: Any
    job: str | None
    address: str
    activations: str | list[str]
    every: dict[Kind, int]
    reads_inner: bool  # In any format, because `every` names inner_activation.
    histogram_every: int
    audit_every: int
    include: list[str]
    exclude: list[str]
    narrow: _core.Narrow
    group: Any
    replicas: dict[str, Any]
    timeout: float | None
    objective: _core.Objective
    stop_on: str | None
    on_incident: Callable[[Any], object] | None
    capture: Path | None
    log: Callable[[dict[str, float], int], object] | None
    resumed_from: str | None

    def reports(self, name: str) -> bool:
        included = not self.include or names.matches(name, self.include)
        return included and not names.matches(name, self.exclude)


def _wrong(argument: str, wanted: str, value: object) -> TypeError:
    return TypeError(f"{argument} must be {wanted}, not {type(value).__name__}")


def one_or_many(argument: str, value: object, kind: type, wanted: str) -> list[Any]:
    items = list(value) if isinstance(value, (list, tuple)) else [value]
    for item in items:
        if not isinstance(item, kind):
            raise _wrong(argument, f"{wanted} or a list of them", item)
    return items


def check_optimizers(optimizer: object) -> tuple[list[torch.optim.Optimizer], Any]:
    """Returns the optimizers out of Accelerate's wrappers, and the wrappers' loss scaler."""
    given = [] if optimizer is None else optimizer
    optimizers = one_or_many("optimizer", given, torch.optim.Optimizer, "a torch.optim.Optimizer")
    scaler = None
    for i, each in enumerate(optimizers):
        while type(each).__name__ == "AcceleratedOptimizer":
            scaler = scaler or vars(each).get("scaler")
            optimizers[i] = each = each.optimizer
    return optimizers, scaler


def check_scaler(scaler: object, optimizers: Sequence[object]) -> Any:
    """None for a scaler that is switched off."""
    if scaler is None:
        return None
    if not isinstance(scaler, torch.amp.GradScaler):
        raise _wrong("scaler", "a torch.amp.GradScaler", scaler)
    if not optimizers:
        raise ValueError("scaler needs optimizer, to tell whether gradients are already unscaled")
    return scaler if scaler.is_enabled() else None


def check_text(argument: str, text: object) -> str | None:
    if text is not None and not isinstance(text, str):
        raise _wrong(argument, "a string", text)
    if text == "":
        raise ValueError(f"{argument} must not be empty")
    return text


def check_globs(argument: str, globs: object) -> list[str]:
    return [] if globs is None else one_or_many(argument, globs, str, "a name glob")


def check_activations(activations: object) -> str | list[str]:
    if not isinstance(activations, str):
        return one_or_many("activations", activations, str, "'blocks', 'all', 'none'")
    if activations not in _MODULE_SETS:
        raise ValueError(
            f"activations must be 'blocks', 'all', 'none' or a list of globs, not {activations!r}"
        )
    return activations


def check_objective(objective: object) -> _core.Objective:
    if objective not in (None, "minimize", "other"):
        raise ValueError(f"objective must be 'minimize', 'other' or None, not {objective!r}")
    return _core.Objective[str(objective or "unknown")]


def check_stop_on(stop_on: str | None) -> str | None:
    if stop_on not in (None, "critical", "warning"):
        raise ValueError(f"stop_on must be 'critical', 'warning' or None, not {stop_on!r}")
    return stop_on


def check_function(argument: str, function: Any) -> Any:
    if function is not None and not callable(function):
        raise _wrong(argument, "a function", function)
    return function


def check_flag(argument: str, flag: object) -> bool:
    if not isinstance(flag, bool):
        raise TypeError(f"{argument} must be True or False, not {flag!r}")
    return flag


def check_path(argument: str, path: object) -> str:
    """In the one spelling that all of a file's names share, unless it is a URL."""
    if not isinstance(path, (str, os.PathLike)):
        raise _wrong(argument, "a path", path)
    text = os.fsdecode(path)
    if not text or "\0" in text:
        raise ValueError(f"{argument} must be a path, not {text!r}")
    text = text if "://" in text else os.path.realpath(text)
    if len(os.fsencode(text)) > _core.MAX_PATH_BYTES:
        raise ValueError(f"{argument} must have at most {_core.MAX_PATH_BYTES} bytes")
    return text


def check_every(every: object) -> dict[Kind, int]:
    if every is not None and not isinstance(every, Mapping):
        raise _wrong("every", "a dict from kind to number of steps", every)
    intervals = dict(_core.DEFAULT_EVERY)
    kinds = [kind.name for kind in intervals]
    for name, steps in (every or {}).items():
        if name not in kinds:
            raise ValueError(f"every has the unknown kind {name!r}; kinds are {', '.join(kinds)}")
        intervals[Kind[name]] = check_steps(f"every[{name!r}]", steps)
    return intervals


def check_steps(argument: str, steps: object) -> int:
    if not isinstance(steps, int) or steps < 0:
        raise ValueError(f"{argument} must be a number of steps or 0, not {steps!r}")
    return steps


def check_group(argument: str, group: object) -> Any:
    if group is not None and not (distributed() and isinstance(group, dist.ProcessGroup)):
        raise _wrong(argument, "a process group that has this rank", group)
    return group


def check_replicas(replicas: object) -> dict[str, Any]:
    if replicas is None:
        return {}
    if not isinstance(replicas, Mapping):
        return {"*": check_group("replicas", replicas)}
    globs = check_globs("replicas' keys", list(replicas))
    return {glob: check_group(f"replicas[{glob!r}]", replicas[glob]) for glob in globs}


def check_positive(argument: str, value: object) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        raise _wrong(argument, "a number", value)
    if not value > 0:
        raise ValueError(f"{argument} must be positive, not {value!r}")
    return float(value)
