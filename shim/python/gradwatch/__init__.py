"""Numerical telemetry for distributed training."""

import importlib
from types import ModuleType

# PyTorch first, so that the process runs on the C++ library that PyTorch was built for.
import torch

from gradwatch._releases import refuse_old

refuse_old("torch", torch.__version__)  # Before anything that an older one may lack.

# ruff: noqa: E402
from gradwatch import _core
from gradwatch._act.capture import load_capture
from gradwatch._guard import Guard
from gradwatch._result import StepResult
from gradwatch._summary import Summary, summarize
from gradwatch._watch import Watch

__all__ = ["Guard", "StepResult", "Summary", "Watch", "load_capture", "summarize"]
__version__: str = _core.VERSION


def __getattr__(name: str) -> ModuleType:
    # Each adapter imports its framework, so it is imported only on use.
    if name in ("deepspeed", "lightning", "megatron", "transformers"):
        return importlib.import_module(f"gradwatch.{name}")
    raise AttributeError(f"module 'gradwatch' has no attribute {name!r}")
