import os
import sys
import tempfile
from pathlib import Path

import pytest
import torch

pytest.register_assert_rewrite("harness")

from harness.daemon import Daemon  # noqa: E402

torch.set_num_threads(1)
os.environ["DS_ACCELERATOR"] = "cpu"  # Also for the servers that ranks are forked from.
if torch.__version__ < "2.7.0":  # The Transformers of its day cannot resume without this.
    os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"
os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)  # For helm.


@pytest.fixture
def folder():
    """Like tmp_path, but short enough for a socket."""
    with tempfile.TemporaryDirectory(prefix="gw", dir="/tmp") as path:
        yield Path(path)


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch, folder):
    """No test reaches the user's daemon or data."""
    for name in [name for name in os.environ if name.startswith(("GRADWATCH_", "SLURM_", "AWS_"))]:
        if name != "GRADWATCH_BINARY":
            monkeypatch.delenv(name)
    monkeypatch.setenv("GRADWATCH_ADDRESS", f"unix:{folder}/socket")
    monkeypatch.setenv("GRADWATCH_JOB", "job")
    monkeypatch.setenv("XDG_STATE_HOME", str(folder / "state"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.fixture
def stopped_daemon(folder):
    daemon = Daemon(folder)
    yield daemon
    daemon.stop()


@pytest.fixture
def daemon(stopped_daemon):
    return stopped_daemon.start()


@pytest.fixture
def never_compiled(monkeypatch):
    """Whatever earlier tests of this process have compiled."""
    monkeypatch.setattr("gradwatch._torch.private.graphs_compiled", lambda: 0)
