"""Whether the audit finds single flipped bits, and is silent without them."""

import functools
import os
import random
import tempfile
from pathlib import Path

import torch
from scoreboard import Scoreboard
from torch import Tensor, nn

from audit_job import Training
from harness.daemon import Daemon

CLEAN_STEPS, FLIPS, FIRST_STEPS = 5000, 300, 10


class Flipper:
    """Flips one bit of one layer's product, in its first or its second run of a step."""

    def __init__(self, model: nn.Module) -> None:
        self.random = random.Random(0)
        self.layers = [name for name, each in model.named_modules() if isinstance(each, nn.Linear)]
        self.runs: dict[str, int] = {}  # In this step.
        self.target: tuple[str, int] | None = None
        for name in self.layers:
            model.get_submodule(name).register_forward_hook(functools.partial(self._after, name))

    def _after(self, name: str, layer: nn.Module, args: object, product: Tensor) -> None:
        self.runs[name] = self.runs.get(name, 0) + 1
        if self.target == (name, self.runs[name]):
            bits = product.data.view(torch.int16).view(-1)
            bit = torch.ones((), dtype=torch.int16) << self.random.randrange(16)
            bits[self.random.randrange(len(bits))] ^= bit


def measure(board: Scoreboard) -> None:
    torch.set_num_threads(1)
    training = Training("cpu", width=16, depth=3, batch=(4, 8))
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, Daemon(Path(folder)) as daemon:
        os.environ["GRADWATCH_ADDRESS"] = daemon.address
        with training.watch("clean", 1):
            training.run(CLEAN_STEPS)
            share = daemon.metric("audit_coverage")
        alarms = [each for each in daemon.incidents() if each["kind"] == "corruption"]
        board.at_least("share of the layers that the audit covers", share, 0.5)
        board.at_most(f"alarms in {CLEAN_STEPS} clean steps", len(alarms), 0)

        flipper, planted = Flipper(training.model), {}
        with training.watch("flipped", 1):
            training.run(FIRST_STEPS)
            for step in range(FIRST_STEPS, FIRST_STEPS + 2 * FLIPS, 2):
                name, run = flipper.random.choice(flipper.layers), flipper.random.randint(1, 2)
                flipper.runs, flipper.target = {}, (name, run)
                training.run(1, updates=False)  # A flipped exponent may ruin the gradients.
                if flipper.runs.get(name) == 2:
                    planted[step] = ".".join(name.split(".")[:2])
                flipper.target = None
                training.run(1)
        found = {
            each["first_step"]: each["origin"]["tensor"]
            for each in daemon.incidents()
            if each["kind"] == "corruption"
        }
    board.note("flips in products that are computed twice", len(planted))
    right = sum(found.get(step) == block for step, block in planted.items())
    board.at_least("share of those found, in the right block", right / len(planted), 0.8)
    board.at_most("alarms at other steps", len(found.keys() - planted.keys()), 0)


if __name__ == "__main__":
    Scoreboard.run(measure)
