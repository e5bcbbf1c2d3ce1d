"""The real daemon under load, over gRPC. Every tensor is a shard, so every row is merged.

With --quick, the long run has 5,000 steps in place of 100,000.
"""

import contextlib
import math
import os
import random
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from scoreboard import ROOT, Scoreboard

from harness import wire
from harness.daemon import Daemon

RANKS, TENSORS, RATE = 8, 2000, 10
MIB = 1 << 20


class Job:
    """Ranks that each send one batch a step, as shims do when they keep up."""

    def __init__(self, daemon: Daemon, streams: list[wire.Stream], tensors: int) -> None:
        self.daemon, self.streams, self.steps = daemon, streams, 0
        self.summaries = len(streams) * tensors
        self._rows = wire.summaries(tensors)
        for rank, stream in enumerate(streams):
            stream.send(hello=wire.hello(rank, len(streams)), tensors=wire.table(tensors, rank))

    def post(self, bad: bool = False) -> None:
        for rank, stream in enumerate(self.streams):
            fault = rank == 3 if bad else None
            stream.post(steps=[wire.step(self.steps, len(self.streams), self._rows, bad=fault)])
        self.steps += 1

    def settle(self) -> None:
        for stream in self.streams:
            next(stream.acks)

    def run(self, steps: int, rate: float = math.inf) -> float:
        """Returns the CPU seconds for each summary. At a finite rate, scrapes once a second."""
        before, start = self.cpu_seconds(), time.monotonic()
        for step in range(1, steps + 1):
            self.post()
            self.settle()
            if step % rate == 0:
                self.daemon.get("/metrics")
            time.sleep(max(0, start + step / rate - time.monotonic()))
        return (self.cpu_seconds() - before) / (steps * self.summaries)

    def cpu_seconds(self) -> float:
        user, system = of_process(self.daemon, "stat").split()[13:15]
        return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def of_process(daemon: Daemon, name: str) -> str:
    return Path(f"/proc/{daemon.process.pid}/{name}").read_text()


def mebibytes(daemon: Daemon, key: str) -> float:
    return int(re.search(rf"{key}:\s+(\d+)", of_process(daemon, "status"))[1]) / 1024


def written(daemon: Daemon, key: str = "write_bytes") -> int:
    return int(re.search(rf"{key}: (\d+)", of_process(daemon, "io"))[1])


@contextlib.contextmanager
def on_disk(*flags: str) -> Iterator[Daemon]:
    """A daemon that has not started, with its data on the checkout's disk: /tmp may be memory."""
    with (
        tempfile.TemporaryDirectory(dir=ROOT / "build") as data,
        tempfile.TemporaryDirectory() as folder,
    ):
        daemon = Daemon(Path(folder), *flags)
        daemon.data = Path(data)
        try:
            yield daemon
        finally:
            daemon.stop()


@contextlib.contextmanager
def loaded(ranks: int, tensors: int, *flags: str) -> Iterator[Job]:
    with contextlib.ExitStack() as stack:
        daemon = stack.enter_context(on_disk(*flags)).start()
        streams = [stack.enter_context(wire.Stream(daemon.address)) for _ in range(ranks)]
        job = Job(daemon, streams, tensors)
        yield job
        for stream in streams:
            stream.send(goodbye={})
        assert daemon.metric("steps_total") == job.steps
        assert daemon.metric("summaries_total") == job.steps * job.summaries
        assert daemon.metric("store_healthy") == 1


def at_a_real_rate(board: Scoreboard) -> None:
    """A minute with the default flags and a scrape a second, then faults at random moments."""
    with loaded(RANKS, TENSORS) as job:
        job.run(200)  # Fills the ring.
        cpu, before, start = job.cpu_seconds(), written(job.daemon), time.monotonic()
        job.run(60 * RATE, RATE)
        elapsed = time.monotonic() - start
        what = f"{RANKS} ranks x {TENSORS} tensors x {RATE} steps/s"
        board.at_most(f"{what}: % of a core", 100 * (job.cpu_seconds() - cpu) / elapsed, 10)
        board.at_most(f"{what}: peak MiB", mebibytes(job.daemon, "VmHWM"), 150)
        board.note(f"{what}: MiB/s written", (written(job.daemon) - before) / elapsed / MIB)

        delays, chance = [], random.Random(0)
        for faults in range(1, 21):
            job.run(chance.randint(12, 20), RATE)  # Enough for the last incident to close.
            sent, origin = time.monotonic(), f'tensor="blocks.3".*}} {job.steps}\n'
            job.post(bad=True)
            while not re.search(origin, scrape := job.daemon.get("/metrics")):
                assert time.monotonic() < sent + 30
            delays.append(1000 * (time.monotonic() - sent))
            job.settle()
            assert job.daemon.metric("overflow_steps_total") == faults
        board.note("ms from a fault's record to /metrics, median of 20", statistics.median(delays))
        board.at_most("the same, the longest", max(delays), 250)
        board.at_most("series of the job", scrape.count('training_job="job"'), 2000)
        board.note(
            "series of the daemon itself", len(re.findall(r"(?m)^g(?!.*training_job)", scrape))
        )
        board.note("KiB in a scrape", len(scrape) / 1024)


def scaling(board: Scoreboard) -> None:
    """The three take turns, so that a busy machine slows all alike."""
    sizes = {
        "base": (RANKS, TENSORS),
        "ranks": (10 * RANKS, TENSORS),
        "tensors": (RANKS, 10 * TENSORS),
    }
    with contextlib.ExitStack() as stack:
        jobs = {
            k: stack.enter_context(loaded(*size, "--max-rate=64GiB")) for k, size in sizes.items()
        }
        for job in jobs.values():
            job.run(150)
        paced = [{name: job.run(5 * RATE, RATE) for name, job in jobs.items()} for _ in range(7)]
        flat_out = [
            {name: job.run(300 if name == "base" else 30) for name, job in jobs.items()}
            for _ in range(7)
        ]
        for name in ("ranks", "tensors"):
            usual, fastest = (
                10 * statistics.median(costs[name] / costs["base"] for costs in rounds)
                for rounds in (paced, flat_out)
            )
            board.at_most(f"ten times the {name}, {RATE} steps/s: times the CPU", usual, 10)
            board.at_most("the same, as fast as it goes", fastest, 10)
            memory = mebibytes(jobs[name].daemon, "VmHWM") / mebibytes(jobs["base"].daemon, "VmHWM")
            board.at_most(f"ten times the {name}: times the memory", memory, 10)


def long_run(board: Scoreboard, steps: int) -> None:
    with loaded(RANKS, TENSORS, "--max-rate=64GiB") as job:
        start = time.monotonic()
        costs, sizes = zip(
            *[(job.run(steps // 10), mebibytes(job.daemon, "VmRSS")) for _ in range(10)],
            strict=True,
        )
        board.note(f"{steps} steps: steps a second", steps / (time.monotonic() - start))
        board.at_least("million summaries a CPU-second", 1e-6 / statistics.mean(costs), 2)
        board.at_most("peak MiB", mebibytes(job.daemon, "VmHWM"), 150)
        board.at_most("memory at the end, over that after a tenth", sizes[-1] / sizes[0], 1.1)
        board.note("CPU in the last tenth, over that in the first", costs[-1] / costs[0])
        board.at_most(
            "MiB on disk", sum(p.stat().st_size for p in job.daemon.data.iterdir()) / MIB, 2048
        )


def measure(board: Scoreboard) -> None:
    at_a_real_rate(board)
    scaling(board)
    long_run(board, 5000 if "--quick" in sys.argv else 100_000)


if __name__ == "__main__":
    Scoreboard.run(measure)
