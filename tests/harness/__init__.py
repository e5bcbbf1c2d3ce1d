"""What the Python tests run against: a real daemon, real ranks, and a float64 oracle."""

import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def eventually(condition, timeout=30.0):
    """Polls until `condition` gives something true, and returns that."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still {value!r} after {timeout} s"
        time.sleep(0.02)
    return value
