"""Commands that see other mounts than the rest of the machine, in a namespace of their own."""

import subprocess

import pytest

_UNSHARE = ["unshare", "--map-root-user", "--mount"]


def with_mounts(script, *flags):
    """What to put before a command so that `script` runs first. Skips the test if it cannot."""
    tried = subprocess.run([*_UNSHARE, *flags, "sh", "-ec", script], capture_output=True, text=True)
    if tried.returncode != 0:
        pytest.skip(f"this machine does not let a test mount: {tried.stderr.strip()}")
    return [*_UNSHARE, *flags, "sh", "-ec", f'{script}; exec "$@"', "sh"]
