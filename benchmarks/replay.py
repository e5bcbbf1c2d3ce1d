"""`gradwatch replay` on a million rows, and on ten million."""

import random
import subprocess
import tempfile
import time
from pathlib import Path

from scoreboard import Scoreboard

from harness.daemon import BINARY

MILLION = 1_000_000
FORMATS = {
    "CSV": ("step,loss,grad_norm\n", "{},{:.5f},{:.5f}\n"),
    "JSON Lines": ("", '{{"step": {}, "loss": {:.5f}, "grad_norm": {:.5f}}}\n'),
    "text": ("", "iteration {}/ 9 | lm loss: {:.6E} | loss scale: 1.0 | grad norm: {:.3f} |\n"),
}


def replay(folder: Path, name: str, rows: int) -> tuple[float, float]:
    """The best seconds of three, and the peak MiB."""
    header, line = FORMATS[name]
    rng = random.Random(0)
    with (folder / "log").open("w") as file:
        file.write(header)
        for step in range(rows):
            norm = 50 if step % 5000 == 4000 else 0.5 + rng.random() / 5
            file.write(line.format(step, 2 + 50 / (10 + step) + rng.random() / 9, norm))
    # GNU time, since a child of this process would start with this process's peak memory.
    command = ["/usr/bin/time", "-f", "%M", BINARY, "replay", folder / "log"]
    best = float("inf")
    for _ in range(3):
        start = time.perf_counter()
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        best = min(best, time.perf_counter() - start)
    assert f"read {rows} rows" in done.stderr
    return best, int(done.stderr.split()[-1]) / 1024


def measure(board: Scoreboard) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for name in FORMATS:
            seconds, memory = replay(Path(folder), name, MILLION)
            board.at_most(f"{name}: seconds for a million rows", seconds, 2)
            board.at_most(f"{name}: MiB", memory, 100)
            if name == "CSV":
                longer, memory = replay(Path(folder), name, 10 * MILLION)
                board.at_most(f"{name}: ten million rows over one million", longer / seconds, 12)
                board.note(f"{name}: MiB for ten million", memory)


if __name__ == "__main__":
    Scoreboard.run(measure)
