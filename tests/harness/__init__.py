"""What the Python tests run against: a real daemon, real ranks, and a float64 oracle."""

import json
import shutil
import subprocess
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def needs(*programs):
    """Skips a test unless these are on PATH."""
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {missing}, which `make test` installs")


def run(*command, **options):
    """The standard output of a command that must succeed."""
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def eventually(condition, timeout=30.0):
    """Polls until `condition` gives something true, and returns that."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still {value!r} after {timeout} s"
        time.sleep(0.02)
    return value


def printed_objects(output):
    """The lines that are JSON objects. In some releases, Gloo prints others."""
    return [json.loads(line) for line in output.splitlines() if line.startswith("{")]
