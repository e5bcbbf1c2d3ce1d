"""Numerical telemetry for distributed training."""

import importlib
from typing import Any

from gradwatch._releases import refuse_old
from gradwatch._stored import load

__all__ = ["Guard", "StepResult", "Summary", "Watch", "load", "load_capture", "summarize"]

try:
    # PyTorch first, so that the process runs on the C++ library that PyTorch was built for.
    import torch
except ImportError as error:
    _without_torch = str(error)  # As on a login node, where `load` is all that is needed.
else:
    _without_torch = ""
    refuse_old("torch", torch.__version__)  # Before any import that an older PyTorch may lack.

    from gradwatch import _core
    from gradwatch._guard import Guard
    from gradwatch._result import StepResult
    from gradwatch._summary import Summary, summarize
    from gradwatch._torch.rerun.capture import load_capture
    from gradwatch._watch import Watch

    __version__: str = _core.VERSION


def __getattr__(name: str) -> Any:
    if _without_torch and name in __all__:
        raise ImportError(f"gradwatch.{name} needs PyTorch ({_without_torch})")
    # Each adapter imports its framework, so it is imported only on use.
    if name in ("accelerate", "deepspeed", "lightning", "megatron", "transformers"):
        return importlib.import_module(f"gradwatch.{name}")
    raise AttributeError(f"module 'gradwatch' has no attribute {name!r}")
