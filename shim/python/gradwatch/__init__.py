"""Numerical telemetry for distributed training."""

# PyTorch first, so that the process runs on the C++ library that PyTorch was built for.
import torch  # noqa: F401

from gradwatch import _core
from gradwatch._result import StepResult
from gradwatch._summary import Summary, summarize
from gradwatch._watch import Watch

__all__ = ["StepResult", "Summary", "Watch", "summarize"]
__version__: str = _core.VERSION
