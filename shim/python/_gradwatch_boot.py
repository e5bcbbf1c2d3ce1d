"""Runs at Python's start under GRADWATCH_ATTACH=1, and imports nothing before PyTorch."""

from __future__ import annotations

import sys

TYPE_CHECKING = False  # `typing` takes longer to import than all the rest.
if TYPE_CHECKING:
    from typing import Any

_MODULES = (
    "torch",
    "safetensors.torch",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp.sharded_grad_scaler",
    "torch.distributed.pipelining.schedules",
    "accelerate.accelerator",
    "deepspeed.runtime.engine",
    "lightning.pytorch.trainer.trainer",
    "peft.peft_model",
    "pytorch_lightning.trainer.trainer",
    "ray.train.v2._internal.execution.worker_group.thread_runner",
    "transformers.modeling_utils",
    "transformers.trainer",
)


class _Finder:
    """Finds no module itself, and only hears when one of `_MODULES` has been run."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _MODULES or (name.startswith("ray.") and "torch" not in sys.modules):
            return None
        others = (each for each in sys.meta_path if each is not self and hasattr(each, "find_spec"))
        spec: Any = next(
            filter(None, (each.find_spec(name, path, target) for each in others)), None
        )
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader)
        return spec


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        try:
            from gradwatch._torch.attach.imports import patch

            patch(module)
        except Exception as error:  # noqa: BLE001
            sys.meta_path[:] = [each for each in sys.meta_path if not isinstance(each, _Finder)]
            print(
                f"gradwatch: cannot attach ({error!r}), so the job runs unwatched", file=sys.stderr
            )


def install() -> None:
    if not any(isinstance(each, _Finder) for each in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
