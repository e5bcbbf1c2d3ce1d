"""`gradwatch run` between a scheduler and a launcher."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from harness import ROOT, eventually
from harness.daemon import BINARY, gradwatch

# It notes each signal, takes a step at each line of its input, and exits with the first number.
RANK = """
import os, signal, sys
from harness import wire
for number in (signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, lambda number, _: os.write(1, b"%d\\n" % number))
with wire.Stream(os.environ["GRADWATCH_ADDRESS"]) as stream:
    stream.send(hello=wire.hello(pid=os.getpid()))
    print("ready", flush=True)
    for number, line in enumerate(sys.stdin):
        if line.strip():
            stream.send(goodbye={})
            os._exit(int(line))  # grpcio can deadlock while Python shuts down.
        stream.send(steps=[wire.step(number)])
"""
LAUNCHER = "import subprocess, sys; subprocess.run(sys.argv[1:], start_new_session=True)"


def family_of(pid):
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return [pid, *(each for child in children for each in family_of(int(child)))]


@pytest.mark.parametrize("status", [0, 7])
@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGTERM])
@pytest.mark.parametrize("to_all", [False, True], ids=["to the task", "to every process"])
def test_a_rank_gets_a_signal_once_and_is_watched_to_its_end(folder, to_all, number, status):
    """The launcher has no handler, and dies of any signal that it gets."""
    command = [BINARY, "run", "--http=127.0.0.1:0", "--", sys.executable, "-c", LAUNCHER]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [*command, sys.executable, "-c", RANK], cwd=ROOT / "tests", **pipes
    ) as run:
        assert run.stdout.readline() == "ready\n"
        family = family_of(run.pid)
        for pid in reversed(family) if to_all else [run.pid]:
            os.kill(pid, number)
        assert run.stdout.readline() == f"{number.value}\n"
        run.stdin.write("\n" * 3)
        run.stdin.flush()
        eventually(lambda: len(gradwatch("export").stdout.splitlines()) == 1 + 3)
        with contextlib.suppress(subprocess.TimeoutExpired):
            run.wait(0.3)
        assert run.communicate(f"{status}\n")[0] == ""
    # A launcher that dies of USR1 has not failed the job.
    ended = status if number == signal.SIGUSR1 else 128 + number
    assert run.returncode == (ended if to_all or number == signal.SIGTERM else 0)
    assert not [pid for pid in family if Path(f"/proc/{pid}/exe").exists()]
