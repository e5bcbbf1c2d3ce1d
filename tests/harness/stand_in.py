"""A device "sim", on which the package takes its GPU branches. See tests/stand_in/device.cc.

It cannot be taken out of a process again. As a plugin of pytest's it becomes the default device.
"""

import atexit
import contextlib
import ctypes
import subprocess
import tempfile
import traceback
import types
from pathlib import Path

import pytest
import torch

from gradwatch._torch.model import devices
from harness import ROOT, ranks

waits = []  # Each time that CUDA would have made the host wait: why, and Python's stack.


def _build():
    source, theirs = ROOT / "tests/stand_in/device.cc", Path(torch.__file__).parent
    library = ROOT / f"build/stand-in-{torch.__version__}.so"
    if not library.exists() or library.stat().st_mtime < source.stat().st_mtime:
        command = ["g++", "-std=c++20", "-shared", "-fPIC", "-isystem", theirs / "include", source]
        command += [f"-L{theirs}/lib", "-lc10", "-ltorch_cpu"]
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:
            subprocess.run([*command, "-o", f"{folder}/so"], check=True)
            Path(folder, "so").rename(library)
    return ctypes.CDLL(library)


@ctypes.CFUNCTYPE(None, ctypes.c_char_p)
def _on_wait(why):
    waits.append((why.decode(), "".join(traceback.format_stack(limit=6))))


_library = _build()
_library.stand_in_on_wait(_on_wait)
atexit.register(_library.stand_in_on_wait, None)
take_peak = _library.stand_in_take_peak  # The most bytes in use since the last call.
take_peak.restype = ctypes.c_long

torch.utils.rename_privateuse1_backend("sim")
_module = types.ModuleType("sim")
vars(_module).update(
    is_available=lambda: True,
    is_initialized=lambda: True,
    device_count=lambda: 1,
    current_device=lambda: 0,
    _is_in_bad_fork=lambda: False,
    manual_seed_all=lambda seed: None,
    get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    device=lambda device: contextlib.nullcontext(),
    get_rng_state=lambda device=None: torch.get_rng_state(),
    set_rng_state=lambda state, device=None: torch.set_rng_state(state),
)
torch._register_device_module("sim", _module)
DEVICE = torch.device("sim", 0)

devices.is_gpu = lambda device: device.type == "sim"
devices.why_not_served = lambda device: None
torch.Tensor.get_device = lambda self: -1  # The CPU's kernels then read its memory.


@pytest.fixture(autouse=True)
def _on_the_stand_in(monkeypatch):
    monkeypatch.setattr(ranks.Ranks, "__init__", lambda *_, **__: pytest.skip("it has one rank"))
    with DEVICE:
        yield
