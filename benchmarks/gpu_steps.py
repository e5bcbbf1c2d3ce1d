"""Whole training steps on a GPU, watched against not: time, memory, weights, and a planted NaN."""

import argparse
import dataclasses
import functools
import math
import os
from collections.abc import Callable

import torch
import torch.nn.functional as F
from scoreboard import Race, Scoreboard
from torch import Tensor, nn

import gpu_timing
import gradwatch
from gpt import GPT
from harness.accelerator import DEVICE, ON_GPU, sized, why_no_compile
from harness.daemon import Daemon
from harness.models import place, wire_fault
from resnet import ResNet

MOST_PERCENT = 2
FIRST_STEPS = 3
# A round is a whole cycle of what is sampled, which a median of shorter ones would pass over.
ROUNDS, STEPS_IN_A_ROUND = sized((5, 20), (2, 1))


@dataclasses.dataclass
class Task:
    model: nn.Module
    inputs: Tensor
    targets: Tensor
    fault: Tensor  # Inside blocks.1.


def gpt2() -> Task:
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = GPT(**sized({}, {"vocabulary": 99, "width": 16, "heads": 2, "depth": 2}))
        tokens = torch.randint(model.tokens.num_embeddings, sized((12, 1025), (2, 17)))
    fault = wire_fault(model.blocks[1].down, DEVICE)
    return Task(model, tokens[:, :-1].contiguous(), tokens[:, 1:].flatten(), fault)


def resnet50() -> Task:
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = ResNet(width=sized(64, 2)).to(memory_format=torch.channels_last)
        images = torch.randn(sized((256, 3, 224, 224), (4, 3, 32, 32)))
        labels = torch.randint(1000, images.shape[:1])
    fault = wire_fault(model.blocks[1].mix, DEVICE)
    return Task(model, images.contiguous(memory_format=torch.channels_last), labels, fault)


class Training:
    """Mixed precision with a fused AdamW: in bf16, or in fp16 with a loss scale and clipping."""

    def __init__(self, task: Task, scaled: bool = False) -> None:
        self.task = task
        self.optimizer = torch.optim.AdamW(task.model.parameters(), lr=1e-4, fused=True)
        self.scaler = torch.amp.GradScaler(DEVICE, init_scale=256, enabled=scaled)
        self.update: Callable[[Tensor], object] = self._stock_update
        self.steps = 0

    def _stock_update(self, loss: Tensor) -> None:
        if self.scaler.is_enabled():
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.task.model.parameters(), 1.0)
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def watch(self) -> gradwatch.Watch:
        watch = gradwatch.Watch(self.task.model, self.optimizer)
        self.update = lambda loss: (watch.step(loss), self._stock_update(loss))
        return watch

    def run(self, steps: int = STEPS_IN_A_ROUND) -> float:
        """Returns the last loss, and so waits for the device."""
        dtype = torch.float16 if self.scaler.is_enabled() else torch.bfloat16
        for _ in range(steps):
            with torch.autocast(DEVICE, dtype):
                logits = self.task.model(self.task.inputs)
                loss = F.cross_entropy(logits.flatten(0, -2), self.task.targets)
            self.scaler.scale(loss).backward()
            self.update(loss)
            self.optimizer.zero_grad()
        self.steps += steps
        return loss.item()

    def weights(self) -> Tensor:
        return torch.cat([each.detach().flatten() for each in self.task.model.parameters()])


def race(watched: Training, plain: Training) -> tuple[float, float]:
    """The ratio of their times, and the milliseconds of a plain step."""
    times = Race({"watched": watched.run, "plain": plain.run}, ROUNDS)
    return times.ratio("watched", "plain"), 1e3 * times.seconds("plain") / STEPS_IN_A_ROUND


def peak_bytes(training: Training) -> int:
    torch.cuda.reset_peak_memory_stats()
    training.run(1)
    return torch.cuda.max_memory_allocated()


def bytes_outside_pytorch() -> int:
    free, total = torch.cuda.mem_get_info()
    return total - free - torch.cuda.memory_reserved()


def compare_first_steps(
    board: Scoreboard, name: str, watched: Training, plain: Training, exactly: bool
) -> None:
    # Some of PyTorch's fastest kernels do not give the same bits twice.
    torch.use_deterministic_algorithms(exactly)
    ours, theirs = watched.run(FIRST_STEPS), plain.run(FIRST_STEPS)
    torch.use_deterministic_algorithms(False)
    if exactly:
        board.holds(f"{name}: the weights are equal", watched.weights().equal(plain.weights()))
    else:
        board.holds(f"{name}: the losses are within 1%", math.isclose(ours, theirs, rel_tol=0.01))


def check_origin(board: Scoreboard, name: str, daemon: Daemon, watched: Training) -> None:
    found = [place(incident) for incident in daemon.overflows()]
    print(f"  {name}: overflows began at {found}")
    planted = (watched.steps - 1, 0, "forward", "blocks.1")
    board.holds(f"{name}: a planted NaN is traced to its step and block", found == [planted])


def watched_against_not(
    name: str, build: Callable[[], Task], compiled: bool, board: Scoreboard, daemon: Daemon
) -> None:
    if compiled and (reason := why_no_compile()):
        board.skip(name, reason)
        return
    watched, plain = Training(build()), Training(build())
    if compiled:
        # Or the watched model would be given the plain one's graph, which observes nothing.
        torch._dynamo.config.skip_nnmodule_hook_guards = False  # noqa: SLF001
        for task in (watched.task, plain.task):
            task.model = torch.compile(task.model, fullgraph=True)
    before = bytes_outside_pytorch() if ON_GPU else 0
    with watched.watch():
        held = bytes_outside_pytorch() - before if ON_GPU else 0
        compare_first_steps(board, name, watched, plain, exactly=not compiled)
        ratio, milliseconds = race(watched, plain)
        board.note(f"{name}: milliseconds of a plain step", milliseconds)
        board.at_most(f"{name}: percent added to a step", 100 * (ratio - 1), MOST_PERCENT)
        if ON_GPU:
            added = peak_bytes(watched) - peak_bytes(plain)
            board.note(f"{name}: MiB that Watch() takes", held / 2**20)
            board.note(f"{name}: MiB added to PyTorch's peak", added / 2**20)
        else:
            board.skip(f"{name}: memory", "ran on the CPU, without a count of device memory")
        watched.task.fault.fill_(math.nan)
        watched.run(1)
    check_origin(board, name, daemon, watched)


def guard_against_stock(board: Scoreboard, daemon: Daemon) -> None:
    name = "GPT-2 with the Guard"
    guarded, stock = Training(gpt2(), scaled=True), Training(gpt2(), scaled=True)
    with gradwatch.Watch(guarded.task.model, guarded.optimizer, scaler=guarded.scaler) as watch:
        guarded.update = gradwatch.Guard(watch, max_norm=1.0).step
        compare_first_steps(board, name, guarded, stock, exactly=False)
        ratio, milliseconds = race(guarded, stock)
        board.note("GPT-2 in fp16: milliseconds of a stock step", milliseconds)
        board.at_most(f"{name}: time over a stock step's", ratio, 1)
        before = guarded.weights()
        guarded.task.fault.fill_(math.nan)
        guarded.run(1)
        board.holds(f"{name}: a bad step is skipped", guarded.weights().equal(before))
    check_origin(board, name, daemon, guarded)


MEASURES = {
    "gpt2": functools.partial(watched_against_not, "GPT-2", gpt2, False),
    "resnet": functools.partial(watched_against_not, "ResNet-50", resnet50, False),
    "guard": guard_against_stock,
    "compiled": functools.partial(watched_against_not, "GPT-2 compiled", gpt2, True),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", choices=MEASURES)
    only = parser.parse_args().only
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # For deterministic products.
    gpu_timing.run([MEASURES[only]] if only else MEASURES.values())
