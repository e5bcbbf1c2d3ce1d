"""A Watch's options, from GRADWATCH_OPTIONS."""

import gc
import json
import os
import pkgutil
import sys
from typing import Any

import torch

from gradwatch._rank.scalars import Log


def given() -> dict[str, Any]:
    options = json.loads(os.environ.get("GRADWATCH_OPTIONS") or "{}")
    if not isinstance(options, dict):
        raise ValueError("GRADWATCH_OPTIONS must be a JSON object")
    return options


def read() -> dict[str, Any]:
    options = given()
    for name, value in options.items():
        if name in ("job", "capture") and isinstance(value, (int, float)):
            options[name] = str(value)
        elif not isinstance(value, str):
            continue
        elif name == "underflow":
            options[name] = getattr(torch, value.removeprefix("torch."), value)
        elif name == "log" and value in _TRACKERS:
            options[name] = _TRACKERS[value]
        elif name in ("on_incident", "log"):
            options[name] = pkgutil.resolve_name(value)
        elif name in ("group", "replicas"):
            options[name] = pkgutil.resolve_name(value)()
    return options


def _to_wandb(values: dict[str, float], step: int) -> None:
    if run := getattr(sys.modules.get("wandb"), "run", None):
        run.log(values | {"gradwatch/step": step}, commit=False)


def _to_mlflow(values: dict[str, float], step: int) -> None:
    if (mlflow := sys.modules.get("mlflow")) and mlflow.active_run():
        mlflow.log_metrics(values, step=step)


class _ToTensorBoard:
    _MOST_SEARCHES = 3  # Each looks at all of Python's objects.

    def __init__(self) -> None:
        self._writer: Any = None
        self._searches = 0

    def __call__(self, values: dict[str, float], step: int) -> None:
        if self._writer is None and self._searches < self._MOST_SEARCHES:
            self._searches += 1
            found = (each for each in gc.get_objects() if type(each).__name__ == "SummaryWriter")
            self._writer = next(found, None)
        if self._writer is not None:
            for key, value in values.items():
                self._writer.add_scalar(key, value, step)
            if any(key.count("/") > 1 for key in values):  # An incident, perhaps as the job ends.
                self._writer.flush()


_TRACKERS: dict[str, Log] = {
    "wandb": _to_wandb,
    "mlflow": _to_mlflow,
    "tensorboard": _ToTensorBoard(),
}
