"""What watching costs the host: many tiny tensors, alone and under DDP; and the kernels off."""

import contextlib
import functools
import os
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from scoreboard import Race, Scoreboard
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel as DDP

import gradwatch
from gpt import GPT, Block
from harness.daemon import Daemon
from harness.ranks import Ranks, run_ranks
from training import stepper

ROUNDS = 400
CYCLE = 20  # Steps in which everything is sampled, with the default intervals.


def tiny() -> GPT:
    model = GPT(vocabulary=8, context=4, width=4, heads=1, depth=32)
    for block in model.blocks:
        block.attn.qkv.bias = block.up.bias = block.down.bias = None
    return model


def with_empty_hooks(model: nn.Module) -> Callable[[Tensor], None]:
    """What PyTorch itself takes to show each block's output and its gradient, and for a vote."""

    def hook(module: nn.Module, args: object, output: Any) -> None:
        output.grad_fn.register_prehook(lambda grads: None)

    for block in model.modules():
        if isinstance(block, Block):
            block.register_forward_hook(hook)
    ballot = torch.zeros(16, dtype=torch.float64)
    return lambda loss: dist.all_reduce(ballot) if dist.get_world_size() > 1 else None


def added_time(rank: int) -> tuple[float, float, float]:
    """The seconds that watching adds to a step, those that empty hooks add, and those of a clip."""
    models = [DDP(tiny()) if dist.get_world_size() > 1 else tiny() for _ in range(3)]
    plain, hooked, watched = models
    parameters, tokens = list(plain.parameters()), torch.randint(8, (1, 4))
    assert len(parameters) == 292
    with gradwatch.Watch(watched) as watch:
        race = Race(
            {
                "plain": stepper(plain, tokens, id),
                "hooked": stepper(hooked, tokens, with_empty_hooks(hooked)),
                "watched": stepper(watched, tokens, watch.step),
                "clip": lambda: nn.utils.clip_grad_norm_(parameters, 1e9),
            },
            ROUNDS,
        )
    return race.extra("watched", "plain"), race.extra("hooked", "plain"), race.seconds("clip")


def added_by_sampling(rank: int) -> float:
    """The seconds that the sampled signals add to a step with AdamW, averaged over a cycle."""
    off = dict.fromkeys(("update", "attention_logit", "expert_load", "leftover_grad"), 0)
    tokens = torch.randint(8, (1, 4))

    def cycle(stack: contextlib.ExitStack, job: str, every: dict[str, int]) -> Callable[[], object]:
        model = tiny()
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        watch = stack.enter_context(gradwatch.Watch(model, optimizer, job=job, every=every))
        step = stepper(model, tokens, watch.step)
        return lambda: [(step(), optimizer.step()) for _ in range(CYCLE)]

    with contextlib.ExitStack() as stack:
        entrants = {"on": cycle(stack, "on", {}), "off": cycle(stack, "off", off)}
        return Race(entrants, ROUNDS // CYCLE).extra("on", "off") / CYCLE


def frames_of_steps(watched: bool) -> list[int]:
    """The Python functions that each of 100 steps calls, after those of the start."""
    model, tokens, counts = tiny(), torch.zeros(1, 4, dtype=torch.long), []
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def count(frame: object, event: str, argument: object) -> None:
        counts[-1] += event == "call"

    with gradwatch.Watch(model, optimizer) if watched else contextlib.nullcontext() as watch:
        step = stepper(model, tokens, watch.step if watched else id)
        for _ in range(2 * CYCLE + 100):
            counts.append(0)
            sys.setprofile(count)
            step()
            optimizer.step()
            sys.setprofile(None)
    return counts[2 * CYCLE :]


def added_frames(rank: int) -> list[int]:
    return [a - b for a, b in zip(frames_of_steps(True), frames_of_steps(False), strict=True)]


def tiny_blocks(board: Scoreboard) -> None:
    (frames,) = run_ranks(added_frames, 1)
    board.at_most("Python frames added to an ordinary step", statistics.median(frames), 450)
    board.at_most("the same, on average over 100 steps", statistics.mean(frames), 600)
    for name, size, target in (("one process", 1, 1), ("DDP", 2, 1.5)):
        added, hooks, clip = max(run_ranks(added_time, size))
        board.note(f"{name}, 32 blocks, 292 parameters: microseconds added", 1e6 * added)
        board.note(f"{name}: that over one clip_grad_norm_", added / clip)
        board.note(f"{name}: the same for empty hooks and a bare vote", hooks / clip)
        board.at_most(f"{name}: clips more than those take", (added - hooks) / clip, target)
    (sampling,) = run_ranks(added_by_sampling, 1)
    board.note("one process: microseconds more for sampled signals, on average", 1e6 * sampling)


def time_without_kernels(rank: int) -> dict[str, float]:
    os.environ["GRADWATCH_DISABLE"] = "1"
    ratios = {}
    for name, model, rounds in (
        ("292 tiny gradients", tiny(), ROUNDS),
        ("GPT-2 in fp32", GPT(), 15),
        ("GPT-2 in bf16", GPT().bfloat16(), 15),
    ):
        for parameter in model.parameters():
            parameter.grad = torch.randn_like(parameter) * 1e-4
        gradients = [parameter.grad for parameter in model.parameters()]
        with gradwatch.Watch(model) as watch:
            norm = functools.partial(nn.utils.get_total_norm, gradients)
            ratios[name] = Race({"step": watch.step, "norm": norm}, rounds).ratio("step", "norm")
    return ratios


def kernels_off(board: Scoreboard) -> None:
    with Ranks(time_without_kernels, 1) as ranks:
        (ratios,) = ranks.results()
        board.holds("the kernels were off", "nothing is observed" in ranks.log(0))
    for name, ratio in ratios.items():
        board.at_most(f"kernels off, {name}: watch.step over get_total_norm", ratio, 3)


def measure(board: Scoreboard) -> None:
    with tempfile.TemporaryDirectory() as folder, Daemon(Path(folder)) as daemon:
        os.environ.update(GRADWATCH_ADDRESS=daemon.address, GLOO_SOCKET_IFNAME="lo")
        tiny_blocks(board)
        kernels_off(board)


if __name__ == "__main__":
    Scoreboard.run(measure)
