"""The options of an adapter, and the checks that come before it attaches."""

import contextlib
import dataclasses
import importlib.metadata
from collections.abc import Iterable
from typing import Any, NoReturn

from torch import nn

from gradwatch._options import Options, check_flag
from gradwatch._watch import Watch


@dataclasses.dataclass(frozen=True)
class TrainerOptions:
    """Those that adapters have beside the options of `Watch`."""

    skip_overflow: bool = False
    rerun: bool = False

    @staticmethod
    def take_from(options: dict[str, Any]) -> "TrainerOptions":
        names = [field.name for field in dataclasses.fields(TrainerOptions)]
        return TrainerOptions(*(check_flag(name, options.pop(name, False)) for name in names))


class _Checked(Exception):
    pass


class _UnopenedWatch(Watch):
    def _open(self, options: Options) -> NoReturn:
        raise _Checked


def check_options(options: dict[str, Any], no_rerun_under: str = "") -> None:
    """Raises now what `Watch` would raise for these, perhaps much later."""
    for name in options.keys() & {"model", "optimizer", "scaler"}:
        raise TypeError(f"{name} is not an option of an adapter, which finds it in the framework")
    options = dict(options)
    if TrainerOptions.take_from(options).rerun and no_rerun_under:
        raise ValueError(f"rerun=True cannot work under {no_rerun_under}")
    with contextlib.suppress(_Checked):
        _UnopenedWatch(nn.Module(), **options)


def require(package: str, owner: object, attributes: Iterable[str]) -> None:
    """Refuses a release that no longer has what its adapter relies on."""
    for attribute in attributes:
        if not hasattr(owner, attribute):
            raise RuntimeError(
                f"gradwatch cannot measure {package} {importlib.metadata.version(package)}: "
                f"its {type(owner).__name__} has no {attribute}"
            )
