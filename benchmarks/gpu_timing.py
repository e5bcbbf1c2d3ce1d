"""What the GPU benchmarks share: a daemon, a clock for the device, and the rehearsal."""

import logging
import logging.handlers
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from scoreboard import Scoreboard

from harness.accelerator import ABSENT, ON_GPU, sized
from harness.daemon import Daemon

Measure = Callable[[Scoreboard, Daemon], None]

_WARM_UPS, _ROUNDS = sized((3, 15), (1, 2))
_HEAD_START_CYCLES = 40_000_000  # About 20 ms, in which the host must launch all of the work.


def _once(work: Callable[[], object]) -> float:
    if not ON_GPU:
        started = time.perf_counter()
        work()
        return time.perf_counter() - started
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(_HEAD_START_CYCLES)  # noqa: SLF001
    start.record()
    work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def device_seconds(work: Callable[[], object], after: Callable[[], object] = tuple) -> float:
    """The median of the device's time alone. `after` follows each round, and is not timed."""
    times = []
    for _ in range(_WARM_UPS + _ROUNDS):
        times.append(_once(work))
        after()
    return statistics.median(times[_WARM_UPS:])


def run(measures: Iterable[Measure]) -> None:
    """Gives each a daemon of its own. Exits with 1 if a target was missed."""

    def measure_all(board: Scoreboard) -> None:
        if ABSENT:
            board.skip("all of it", "there is no GPU")
            return
        board.judges_speed = ON_GPU
        print(f"  {torch.cuda.get_device_name() if ON_GPU else 'A rehearsal on the CPU'}")
        # A Watch that has switched itself off is very fast, and only its log says so.
        log = logging.handlers.BufferingHandler(capacity=1000)
        logging.getLogger("gradwatch").handlers = [log, logging.StreamHandler()]
        for measure in measures:
            with tempfile.TemporaryDirectory(dir="/tmp") as folder, Daemon(Path(folder)) as daemon:
                os.environ.update(GRADWATCH_ADDRESS=daemon.address, GLOO_SOCKET_IFNAME="lo")
                measure(board, daemon)
        if log.buffer:
            board.holds(f"gradwatch logs nothing ({log.buffer[0].getMessage()})", False)

    Scoreboard.run(measure_all)
