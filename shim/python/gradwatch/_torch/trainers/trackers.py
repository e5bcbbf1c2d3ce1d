"""Overhears the numbers that a script gives TensorBoard, Weights & Biases or MLflow."""

import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from gradwatch._torch.patches import Call, Patches

Values = Iterable[tuple[Any, Any]]


def _of_writer(call: Call) -> Values:
    return [(call.argument(1, "tag"), call.argument(2, "scalar_value"))]


def _of_writers_group(call: Call) -> Values:
    return flattened(call.argument(2, "tag_scalar_dict"), f"{call.argument(1, 'main_tag')}/")


def flattened(values: object, prefix: str = "", depth: int = 3) -> Values:
    """Nested names are joined by dots, as Weights & Biases shows them."""
    for name, value in values.items() if isinstance(values, Mapping) and depth else ():
        if isinstance(value, Mapping):
            yield from flattened(value, f"{prefix}{name}.", depth - 1)
        else:
            yield f"{prefix}{name}", value


# Methods of classes, which every way of importing or calling the tracker comes to.
_METHODS: dict[tuple[str, str, str], Callable[[Call], Values]] = {
    ("torch.utils.tensorboard.writer", "SummaryWriter", "add_scalar"): _of_writer,
    ("tensorboardX.writer", "SummaryWriter", "add_scalar"): _of_writer,
    ("torch.utils.tensorboard.writer", "SummaryWriter", "add_scalars"): _of_writers_group,
    ("tensorboardX.writer", "SummaryWriter", "add_scalars"): _of_writers_group,
    ("wandb.sdk.wandb_run", "Run", "_log"): lambda call: flattened(call.argument(1, "data")),
    ("mlflow.tracking.client", "MlflowClient", "log_metric"): lambda call: [
        (call.argument(2, "key"), call.argument(3, "value"))
    ],
    ("mlflow.tracking.client", "MlflowClient", "log_batch"): lambda call: [
        (each.key, each.value) for each in call.argument(2, "metrics") or ()
    ],
}


class Trackers:
    """`receive` gets what each call logs, on the caller's thread."""

    def __init__(self, patches: Patches, receive: Callable[[Values], None]) -> None:
        self._patches, self._receive = patches, receive
        self._unpatched = dict(_METHODS)

    def follow_imports(self) -> None:
        """A script may import its tracker at any time."""
        for key in [each for each in self._unpatched if each[0] in sys.modules]:
            owner = getattr(sys.modules[key[0]], key[1], None)
            if owner is not None and key[2] in vars(owner):
                self._patch(owner, key[2], self._unpatched.pop(key))

    def _patch(self, owner: type, method: str, values_of: Callable[[Call], Values]) -> None:
        self._patches.patch(owner, method, lambda call: self._receive(values_of(call)))
