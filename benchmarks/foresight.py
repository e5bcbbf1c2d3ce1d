"""Trains small models, healthy and not, and prints how early warnings come, and how often wrongly.

The peer is `gradwatch replay` of the same run's loss and norm. The limits were chosen on seeds
below 2000, so the default seeds are held out. `--seed N` starts from another.
"""

import argparse
import concurrent.futures
import dataclasses
import functools
import json
import multiprocessing
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from scoreboard import Scoreboard
from torch import nn

import gradwatch
from foresight_models import CNN, DEPTH, Pretrained, Transformer
from harness.daemon import Daemon
from harness.daemon import gradwatch as command

LEAD = 50  # Steps.
GROWTH = ("activation_growth", "attention_logits")

balanced = functools.partial(Transformer, balance=0.02)


@dataclasses.dataclass(frozen=True)
class Run:
    name: str
    model: Callable[[], nn.Module] = Transformer
    rate: float = 3e-3
    warm_up: int = 50
    steps: int = 400
    beta2: float = 0.95
    decay: float = 0.1
    clip: float = 1.0
    hot: str = ""  # The start of some weights' names, with {} for a block that the seed picks,
    hot_rate: float = 0  # and their own rate.
    dtype: torch.dtype = torch.float32
    clears: bool = True
    weight_from: int | None = None  # The step from which the loss counts ten times.
    expected: tuple[str, ...] = ()


def hot(name: str, **settings: Any) -> Run:
    return Run(name, **{"warm_up": 400, "steps": 500, "decay": 0, "expected": GROWTH} | settings)


GROWING = [
    hot("GPT, queries and keys", hot="blocks.{}.attn_qk", hot_rate=0.3),
    hot("GPT, queries and keys, slower", hot="blocks.{}.attn_qk", hot_rate=0.15, beta2=0.999),
    hot("MoE, queries and keys", model=balanced, hot="blocks.{}.attn_qk", hot_rate=0.3),
    hot("GPT, hot", rate=0.3),
    hot("GPT, hotter", rate=1.0),
    hot("GPT, hot, with weight decay", rate=0.3, decay=0.01, beta2=0.999),
    hot("GPT, one hot block", hot="blocks.{}.", hot_rate=0.3),
    hot("MoE, hot", model=balanced, rate=0.3),
    hot("CNN, hot", model=CNN, rate=1.0),
    hot("CNN, one hot block", model=CNN, hot="blocks.{}.", hot_rate=1.0),
]
OTHERS = [
    Run(
        "MoE, no balancing loss",
        functools.partial(Transformer, balance=0),
        hot="blocks.{}.mlp.router",
        hot_rate=1.0,
        decay=0,
        expected=("router_collapse",),
    ),
    Run(
        "GPT, the loss's weight jumps",
        beta2=0.999,
        clip=1e9,
        weight_from=210,
        expected=("update_spike",),
    ),
    Run("GPT, bf16 weights", rate=3e-4, dtype=torch.bfloat16, expected=("stuck_weights",)),
    Run("GPT, no zero_grad", clears=False, expected=("uncleared_gradients",)),
]
HEALTHY = [
    *(
        Run(f"GPT, rate {rate:g}, beta2 {beta2}", rate=rate, beta2=beta2, decay=decay)
        for rate in (3e-4, 1e-3, 3e-3, 1e-2)
        for beta2, decay in ((0.95, 0.1), (0.999, 0))
    ),
    *(Run(f"MoE, rate {rate:g}", balanced, rate) for rate in (5e-4, 1e-3, 2e-3, 3e-3, 6e-3)),
    *(
        Run(f"CNN, rate {rate:g}", CNN, rate, beta2=0.999, clip=1e9)
        for rate in (3e-4, 1e-3, 3e-3, 1e-2, 3e-2)
    ),
    *(
        Run(name, functools.partial(Pretrained, name), 5e-5, warm_up=10, steps=110, beta2=0.999)
        for name in ("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
    ),
]


def train(run: Run, seed: int) -> dict[str, list[float]]:
    """Returns the RMS of what each block added to its input, at each step, as an oracle."""
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    model = run.model().to(run.dtype)
    prefix = run.hot.format(seed % DEPTH) or "-"
    groups: list[dict[str, Any]] = [{"params": []}, {"params": [], "lr": run.hot_rate}]
    for name, parameter in model.named_parameters():
        groups[name.startswith(prefix)]["params"].append(parameter)
    optimizer = torch.optim.AdamW(
        groups, run.rate, (0.9, run.beta2), weight_decay=run.decay, fused=True
    )
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(1, (step + 1) / run.warm_up)
    )
    added: dict[str, list[float]] = {}
    for number, block in enumerate(getattr(model, "blocks", ())):
        sizes = added.setdefault(f"blocks.{number}", [])
        block.register_forward_hook(
            lambda _, x, y, sizes=sizes: sizes.append(
                (y - x[0]).double().square().mean().item() ** 0.5
            )
        )
    with gradwatch.Watch(model, optimizer, job=f"seed-{seed}") as watch:
        for step in range(run.steps):
            loss = model()
            heavier = run.weight_from is not None and step >= run.weight_from
            (10 * loss if heavier else loss).backward()
            watch.step(loss, step)
            nn.utils.clip_grad_norm_(model.parameters(), run.clip)
            optimizer.step()
            schedule.step()
            if run.clears:
                optimizer.zero_grad()
    return added


def is_right_layer(run: Run, seed: int, warning: Any, added: dict[str, list[float]]) -> bool:
    """The block that was given its own rate. With none, one that itself adds ten times as much as
    it first did, and does not only pass on what it gets."""
    layer = warning["origin"]["tensor"]
    if run.hot:
        return bool(layer == f"blocks.{seed % DEPTH}")
    if warning["kind"] not in GROWTH:
        return True
    return layer in added and added[layer][warning["raised_step"]] > 10 * added[layer][0]


def first(incidents: list[Any]) -> Any:
    return min(incidents, key=lambda each: each["raised_step"], default=None)


def shown(incident: Any) -> str:
    return f"{incident['kind']} at {incident['raised_step']}" if incident else "nothing"


def judge(daemon: Daemon, run: Run, seed: int, added: dict[str, list[float]]) -> bool:
    """Whether a sick run was warned rightly and in time, or a healthy one left alone."""
    job = ("--job", f"seed-{seed}")
    incidents = json.loads(daemon.run("incidents", "--json", *job))
    if not run.expected:
        print(f"  {run.name:<40} {shown(first(incidents))}", flush=True)
        return not incidents
    log = daemon.run("export", *job)
    peer = json.loads(command("replay", "-", "--json", "--learning-rate", "none", input=log).stdout)
    page = first([each for each in peer if each["severity"] == "critical"])
    ours = first([each for each in incidents if each["kind"] in run.expected])
    right = ours is not None and is_right_layer(run, seed, ours, added)
    # Where the loss and the norm never tell, the lead is at least the rest of the run.
    lead = (
        (first(peer) or {"raised_step": run.steps})["raised_step"] - ours["raised_step"]
        if ours
        else 0
    )
    where = f" in {ours['origin']['tensor']}{'' if right else ' (WRONG)'}" if ours else ""
    print(
        f"  {run.name:<32} {shown(ours) + where:<44} lead {lead:>4}{' ' if peer else '+'}",
        f"loss and norm: {shown(first(peer))}; page: {shown(page)}",
        flush=True,
    )
    return right and (lead >= LEAD or run not in GROWING)


def measure(board: Scoreboard) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=2000)
    parser.add_argument("--keep", type=Path, help="keep the daemon's data in this folder")
    parser.add_argument("--no-pretrained", action="store_true", help="download nothing")
    arguments = parser.parse_args()
    runs = [*GROWING, *OTHERS, *HEALTHY[: -2 if arguments.no_pretrained else None]]
    seeds = range(arguments.seed, arguments.seed + len(runs))
    with tempfile.TemporaryDirectory() as folder, Daemon(arguments.keep or Path(folder)) as daemon:
        os.environ["GRADWATCH_ADDRESS"] = daemon.address
        spawn = multiprocessing.get_context("spawn")
        with concurrent.futures.ProcessPoolExecutor(2, spawn) as pool:
            results = zip(runs, seeds, pool.map(train, runs, seeds), strict=True)
            right = {run.name: judge(daemon, run, seed, added) for run, seed, added in results}
    board.at_least(
        f"of 10 growing runs: warned {LEAD} steps ahead, in the right layer",
        sum(right[run.name] for run in GROWING),
        9,
    )
    board.at_least("of 4 other faults: warned", sum(right[run.name] for run in OTHERS), 4)
    healthy = [right[run.name] for run in HEALTHY if run in runs]
    board.at_most(f"of {len(healthy)} healthy runs: warned", healthy.count(False), 1)


if __name__ == "__main__":
    Scoreboard.run(measure)
