"""The archive of 2,048 nodes of 8 ranks: its size, reading it, and what writing it costs."""

import contextlib
import os
import signal
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from scoreboard import Scoreboard

from harness.archived_fleet import ORDINARY, make_archived_fleet
from harness.daemon import BINARY, get, gradwatch
from load import MIB, RANKS, RATE, TENSORS, loaded

NODES, CULPRIT = 2048, 123
ORIGIN = f"rank {(CULPRIT + 1) * RANKS - 1} on node-{CULPRIT}"

Reading = Callable[[Path, Sequence[str]], str]


def command(name: str) -> Reading:
    return lambda archive, prefix: (
        gradwatch(name, "--archive", archive, "--owner=ada", prefix=prefix).stdout
    )


def page(archive: Path, prefix: Sequence[str]) -> str:
    """From the server's start."""
    words = [*prefix, BINARY, "view", f"--archive={archive}", "--http=127.0.0.1:0"]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True, start_new_session=True) as view:
        try:
            return str(get(view.stderr.readline().split()[-1]))
        finally:
            os.killpg(view.pid, signal.SIGTERM)


def seconds_of(read: Reading, archive: Path) -> float:
    def once() -> float:
        start = time.monotonic()
        read(archive, ())
        return time.monotonic() - start

    return statistics.median(once() for _ in range(5))


def reading(board: Scoreboard, folder: Path) -> None:
    large, small = (
        make_archived_fleet(folder / str(count), count, RANKS, TENSORS, CULPRIT)
        for count in (NODES, NODES // 10)
    )
    sizes = {}
    for head in large.glob("*/*/*/heads/*"):
        objects = head.parents[1].glob(f"nodes/{head.name.split('_')[1]}/*")
        node = int(head.name.split("-")[0]) // RANKS
        sizes[node] = sum(each.stat().st_size for each in (head, *objects)) / MIB
    board.at_most("an ordinary node: MiB", sizes[ORDINARY], 2)
    board.note("the largest node: MiB", max(sizes.values()))
    board.note(f"all {len(sizes)} nodes: MiB", sum(sizes.values()))

    trace = folder / "trace"
    for name, read, right in (
        ("explain", command("explain"), ORIGIN),
        ("checkpoint", command("checkpoint"), "checkpoint-120"),
        ("the page", page, ORIGIN),
    ):
        board.holds(
            f"{name} is right", right in read(large, ["strace", "-fzeopenat", f"-o{trace}"])
        )
        opened = [line for line in trace.read_text().splitlines() if str(large) in line]
        board.at_most("objects read", sum("O_DIRECTORY" not in line for line in opened), 100)
        seconds = seconds_of(read, large)
        board.at_most("seconds", seconds, 3)
        board.at_most("over that for a tenth of the nodes", seconds / seconds_of(read, small), 10)


def writing(board: Scoreboard, folder: Path) -> None:
    """Two daemons take the same steps in turn. That with rank 0 has the most to archive."""
    with contextlib.ExitStack() as stack:
        flags = [(), (f"--archive={folder}/written",)]
        jobs = [stack.enter_context(loaded(RANKS, TENSORS, *each)) for each in flags]
        before, start = [job.cpu_seconds() for job in jobs], time.monotonic()
        for step in range(1, 120 * RATE + 1):
            for job in jobs if step % 2 else jobs[::-1]:
                job.post()
                job.settle()
            time.sleep(max(0, start + step / RATE - time.monotonic()))
        plain, archiving = (
            job.cpu_seconds() - then for job, then in zip(jobs, before, strict=True)
        )
        board.holds("it has archived", jobs[1].daemon.metric("archive_writes_total") >= 6)
    board.at_most("a daemon's CPU with an archive, over that without", archiving / plain, 1.1)


def measure(board: Scoreboard) -> None:
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        reading(board, Path(folder))
        writing(board, Path(folder))


if __name__ == "__main__":
    Scoreboard.run(measure)
