"""What checkpoints and lines of attempts cost: in a GPT-2 step, and in `gradwatch checkpoint`."""

import os
import statistics
import time
from pathlib import Path

import torch
from scoreboard import Race, Scoreboard
from torch import nn

import gradwatch
from gpt import GPT
from harness.daemon import Daemon
from load import on_disk
from training import sender_seconds, stepper

SAVE_EVERY, ROUNDS = 100, 7
ATTEMPTS, STEPS = 1000, 10


def in_a_step(board: Scoreboard, folder: Path) -> None:
    model = GPT()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    passes = stepper(model, torch.randint(50257, (1, 512)), id)
    step = Race({"step": lambda: (passes(), optimizer.step())}, 3).seconds("step")
    torch.save((model.state_dict(), optimizer.state_dict()), path := folder / "gpt2.pt")

    def seconds(saves: bool) -> float:
        """Of a declaration and the vote after it, with the threads that seal and send."""
        started, background = time.perf_counter(), sender_seconds()
        if saves:
            watch.checkpoint(path)
        watch.step(1.0)
        elapsed = time.perf_counter() - started
        time.sleep(0.5)
        return elapsed + sender_seconds() - background

    with gradwatch.Watch(model, optimizer, job="gpt2", stop_on="critical") as watch:
        watch.step(1.0)
        extra = statistics.median(seconds(True) - seconds(False) for _ in range(ROUNDS))
    board.note("GPT-2 124M: seconds of a step", step)
    board.note(f"seconds that a checkpoint of {path.stat().st_size / 2**30:.1f} GiB adds", extra)
    share = 100 * extra / (SAVE_EVERY * step)
    board.at_most(f"percent of a step, with a checkpoint every {SAVE_EVERY} steps", share, 0.1)


def along_a_line(board: Scoreboard, daemon: Daemon, folder: Path) -> None:
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4)))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for attempt in range(ATTEMPTS):
        with gradwatch.Watch(model, optimizer, job="line") as watch:
            for _ in range(STEPS):
                (loss := (model(torch.ones(4)) - torch.randn(64, 4)).square().mean()).backward()
                watch.step(loss)
                optimizer.step()
                optimizer.zero_grad()
            torch.save(model.state_dict(), folder / f"{attempt}.pt")
            watch.checkpoint(folder / f"{attempt}.pt")
    for which, attempt in (("last", ATTEMPTS - 1), ("first", 0)):
        for later in range(attempt + 1, ATTEMPTS):
            (folder / f"{later}.pt").unlink()

        def ask() -> str:
            return daemon.run("checkpoint", "--job", "line")

        board.holds(f"it names the {which} attempt's file", ask() == f"{folder}/{attempt}.pt\n")
        seconds = Race({"ask": ask}, 5).seconds("ask")
        board.at_most(f"seconds for that, on a line of {ATTEMPTS:,} attempts", seconds, 1)


def measure(board: Scoreboard) -> None:
    torch.set_num_threads(1)
    with on_disk() as daemon:
        os.environ["GRADWATCH_ADDRESS"] = daemon.start().address
        in_a_step(board, daemon.data.parent)
        along_a_line(board, daemon, daemon.data.parent)


if __name__ == "__main__":
    Scoreboard.run(measure)
