"""Whether a spike's origin names the bad row, and names none when the optimizer is the cause."""

import argparse
import os
import tempfile
from pathlib import Path

import torch
from scoreboard import Scoreboard
from torch import Tensor

import gradwatch
from harness.daemon import Daemon
from spike_jobs import Training, draw, spoil

PRETRAINING, CALM_STEPS = 1000, 12
# Few single rows in 128 raise the norm sixfold. With this, a spike is about 2.4 times the norm.
CONFIG = "grad_spike_factor: 1.2\n"
LEAST_SPIKE, MOST_DRAWS = 3, 500

Batch = tuple[Tensor, Tensor]


def bad_batch(training: Training, rows: int, packed: bool, usual: float) -> tuple[Batch, int]:
    """Draws bad rows until one has enough gradient of its own for a spike, or takes the worst."""
    tokens, lengths = draw(rows, packed)
    row = int(torch.randint(rows, ()))
    worst, most = tokens, 0.0
    for _ in range(MOST_DRAWS):
        spoil(spoiled := tokens.clone(), lengths, row, packed)
        own = training.norm(spoiled[row : row + 1], lengths[row : row + 1])
        if own > most:
            worst, most = spoiled, own
        if most * lengths[row] / lengths.sum() > LEAST_SPIKE * usual:
            break
    return (worst, lengths), row


def trial(training: Training, job: str, rows: int, packed: bool, by_row: bool) -> int | None:
    """Runs a job that ends in one fault. Returns the bad row, if that is the fault."""
    with gradwatch.Watch(training.model, training.optimizer, job=job) as watch:
        norms: list[float] = []

        def read(loss: Tensor) -> None:
            norms.append(watch.step(loss).grad_norm.item())

        for step in range(CALM_STEPS):
            if step == CALM_STEPS - 1 and not by_row:
                training.upset()
            training.step(*draw(rows, packed), read)
        batch, row = draw(rows, packed), None
        if by_row:
            batch, row = bad_batch(training, rows, packed, sum(norms) / len(norms))
        training.step(*batch, read)
    return row


def measure(board: Scoreboard, seed: int, trials: int) -> None:
    training = Training(seed)
    for step in range(PRETRAINING):
        training.set_rate(3e-3 * min(1, 0.01 ** (5 * step / PRETRAINING - 4)))
        training.step(*draw(16, packed=step % 2 == 1))
    restore = training.save()
    by_optimizer: list[int | None] = []
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        (config := Path(name) / "config.yml").write_text(CONFIG)
        with Daemon(Path(name), "--config", config) as daemon:
            os.environ["GRADWATCH_ADDRESS"] = daemon.address
            for rows, packed in ((16, False), (16, True), (128, False), (128, True)):
                planted = {}
                for number in range(2 * trials):
                    restore()
                    training.step(*draw(16, packed))  # So that no two jobs begin alike.
                    job = f"{rows}-{packed}-{number}"
                    planted[job] = trial(training, job, rows, packed, by_row=number < trials)
                named = {
                    each["job"]: spike["origin"]["sample"]
                    for each in daemon.incidents()
                    for spike in each["spikes"]
                    if each["job"] in planted and spike["step"] == CALM_STEPS
                }
                right = [named[job] == planted[job] for job in named if planted[job] is not None]
                by_optimizer += [named[job] for job in named if planted[job] is None]
                what = f"{rows} rows, {'packed' if packed else 'padded'}"
                board.holds(
                    f"{what}: {len(right)} of {trials} bad rows spiked", 2 * len(right) > trials
                )
                board.at_least(
                    f"{what}: share of those named", sum(right) / max(len(right), 1), 0.9
                )
    wrong = sum(each is not None for each in by_optimizer)
    board.holds(f"the optimizer made {len(by_optimizer)} spikes", len(by_optimizer) > trials)
    board.at_most("share of those in which a row is named", wrong / max(len(by_optimizer), 1), 0.05)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=100, help="the limits were chosen on 0 and 1")
    parser.add_argument("--trials", type=int, default=20, help="of each cause, for each batch")
    options = parser.parse_args()
    torch.set_num_threads(1)
    Scoreboard.run(lambda board: measure(board, options.seed, options.trials))
