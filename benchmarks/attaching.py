"""What `--attach` adds to a Python that never imports PyTorch, and to a step."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from scoreboard import Race, Scoreboard

from harness.daemon import gradwatch

STEPS = """
import statistics, sys, time, torch
from torch import nn
torch.set_num_threads(1)
model = nn.Sequential(*(nn.Sequential(*(nn.Linear(8, 8) for _ in range(4))) for _ in range(32)))
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
end = __import__("gradwatch").Watch(model, optimizer).step if sys.argv[1] == "explicit" else id
times = []
for _ in range(400):
    started = time.perf_counter()
    loss = model(torch.ones(2, 8)).sum()
    loss.backward()
    end(loss)
    optimizer.step()
    optimizer.zero_grad()
    times.append(time.perf_counter() - started)
print(statistics.median(times))
"""


def child_starts() -> None:
    """Runs under `gradwatch run --attach`."""
    plain = {
        key: value
        for key, value in os.environ.items()
        if key not in ("PYTHONPATH", "GRADWATCH_ATTACH")
    }
    command = [sys.executable, "-c", ""]
    race = Race(
        {
            "attached": lambda: subprocess.run(command, check=True),
            "plain": lambda: subprocess.run(command, check=True, env=plain),
        },
        41,
    )
    print(race.extra("attached", "plain"))


def measure(board: Scoreboard) -> None:
    with tempfile.TemporaryDirectory() as folder:

        def run(*words: str | Path) -> float:
            return float(gradwatch("run", "--data", folder, "--http=127.0.0.1:0", *words).stdout)

        added = run("--attach", "--", sys.executable, __file__, "child")
        board.at_most("milliseconds added to the start of a Python", 1e3 * added, 10)
        attached = run("--attach", "--", sys.executable, "-c", STEPS, "unedited")
        explicit = run("--", sys.executable, "-c", STEPS, "explicit")
        board.note(
            "256 tiny parameters: a step, over one with an explicit Watch", attached / explicit
        )


if __name__ == "__main__":
    child_starts() if sys.argv[1:] == ["child"] else Scoreboard.run(measure)
