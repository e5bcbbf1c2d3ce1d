"""Trains small models, healthy and not, and prints how early warnings come, and how often wrongly.

The peer is `gradwatch replay` of the same run's loss and norm. The limits were chosen on seeds
below 2000, so the default seeds are held out. `--seed N` starts from another.

Each run is made in eager mode under AdamW, then compiled, and then compiled under Muon.
"""

import argparse
import concurrent.futures
import dataclasses
import functools
import json
import multiprocessing
import os
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from scoreboard import Scoreboard
from torch import nn
from torch._dynamo.utils import counters

import gradwatch
from foresight_models import CNN, DEPTH, Pretrained, Transformer
from harness.daemon import Daemon
from harness.daemon import gradwatch as command

LEAD = 50  # Steps.
SAME_LEAD = 10  # Steps, as between two readings of attention.
CRITICAL_WITHIN = 5  # Steps from a tenfold loss.
RAMP = 1.2  # Times the rate, at each step.
BASE = "eager"
SETUPS = {BASE: "eager, AdamW", "compiled": "compiled, AdamW", "muon": "compiled, Muon"}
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
    ramp_from: int | None = None
    expected: tuple[str, ...] = ()

    def rate_factor(self, step: int) -> float:
        ramped = 0 if self.ramp_from is None else max(0, step - self.ramp_from)
        return min(1, (step + 1) / self.warm_up) * RAMP**ramped


class Trace(NamedTuple):
    """What the oracle knows of each step."""

    losses: list[float]
    added: dict[str, list[float]]  # The RMS of what each block added to its input.
    graphs: int


class Result(NamedTuple):
    right: bool
    lead: int = 0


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
]
# In eager mode alone, since Muon's step for matrices of this size is slow on a CPU.
PRETRAINED = [
    Run(name, functools.partial(Pretrained, name), 5e-5, warm_up=10, steps=110, beta2=0.999)
    for name in ("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
]
RAMPS = [
    Run(f"{name}, fast ramp", model, steps=280, ramp_from=200)
    for name, model in (("GPT", Transformer), ("MoE", balanced), ("CNN", CNN))
]
RUNS = [*GROWING, *OTHERS, *HEALTHY, *PRETRAINED, *RAMPS]  # A run's place gives its seed.


def make_optimizers(run: Run, seed: int, model: nn.Module, muon: bool) -> list[Any]:
    """Muon takes only matrices, so convolutions and stacked experts stay with AdamW."""
    prefix = run.hot.format(seed % DEPTH) or "-"
    adam, matrices = ([{"params": []}, {"params": [], "lr": run.hot_rate}] for _ in range(2))
    for name, parameter in model.named_parameters():
        is_matrix = muon and name.startswith("blocks.") and parameter.dim() == 2
        (matrices if is_matrix else adam)[name.startswith(prefix)]["params"].append(parameter)
    made = [torch.optim.AdamW(adam, run.rate, (0.9, run.beta2), weight_decay=run.decay, fused=True)]
    if matrices := [group for group in matrices if group["params"]]:
        # With this scaling, a rate gives steps of about the size that it does under AdamW.
        made.append(torch.optim.Muon(matrices, run.rate, run.decay, adjust_lr_fn="match_rms_adamw"))
    return made


def train(setup: str, backend: str, run: Run, seed: int) -> Trace:
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    model = run.model().to(run.dtype)
    optimizers = make_optimizers(run, seed, model, setup == "muon")
    schedules = [torch.optim.lr_scheduler.LambdaLR(each, run.rate_factor) for each in optimizers]
    sizes: dict[str, torch.Tensor] = {}
    for number, block in enumerate(getattr(model, "blocks", ())):
        size = sizes[f"blocks.{number}"] = torch.zeros(1, dtype=torch.float64)

        def note(_: nn.Module, x: Any, y: torch.Tensor, size: torch.Tensor = size) -> None:
            size.copy_((y - x[0]).detach().double().square().mean().sqrt())

        block.register_forward_hook(note)
    torch.compiler.reset()
    counters.clear()
    if setup != BASE:
        model.compile(backend=backend, fullgraph=True)
    losses, added = [], {name: [] for name in sizes}
    with gradwatch.Watch(model, optimizers, job=f"{setup}-{seed}") as watch:
        for step in range(run.steps):
            loss = model()
            heavier = run.weight_from is not None and step >= run.weight_from
            (10 * loss if heavier else loss).backward()
            watch.step(loss, step)
            nn.utils.clip_grad_norm_(model.parameters(), run.clip)
            for optimizer, schedule in zip(optimizers, schedules, strict=True):
                optimizer.step()
                schedule.step()
            if run.clears:
                model.zero_grad()
            losses.append(loss.item())
            for name, size in sizes.items():
                added[name].append(size.item())
    return Trace(losses, added, counters["stats"]["unique_graphs"])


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


def judge_ramp(run: Run, start: int, incidents: list[Any], losses: list[float]) -> Result:
    """Tenfold is against the median of the 25 steps before the ramp."""
    bar = 10 * statistics.median(losses[start - 25 : start])
    tenfold = next((step for step in range(start, run.steps) if not losses[step] < bar), None)
    critical = first([each for each in incidents if each["severity"] == "critical"])
    print(f"  {run.name:<32} loss tenfold at {tenfold}; critical: {shown(critical)}", flush=True)
    if critical is None or tenfold is None:
        return Result(False)
    return Result(start < critical["raised_step"] <= tenfold + CRITICAL_WITHIN)


def judge(daemon: Daemon, setup: str, run: Run, seed: int, trace: Trace) -> Result:
    """Whether a sick run was warned rightly and in time, or a healthy one left alone."""
    job = ("--job", f"{setup}-{seed}")
    incidents = json.loads(daemon.run("incidents", "--json", *job))
    if run.ramp_from is not None:
        return judge_ramp(run, run.ramp_from, incidents, trace.losses)
    if not run.expected:
        print(f"  {run.name:<40} {shown(first(incidents))}", flush=True)
        return Result(not incidents)
    log = daemon.run("export", *job)
    peer = json.loads(command("replay", "-", "--json", "--learning-rate", "none", input=log).stdout)
    critical = first([each for each in peer if each["severity"] == "critical"])
    ours = first([each for each in incidents if each["kind"] in run.expected])
    right = ours is not None and is_right_layer(run, seed, ours, trace.added)
    # Where the loss and the norm never tell, the lead is at least the rest of the run.
    lead = (
        (first(peer) or {"raised_step": run.steps})["raised_step"] - ours["raised_step"]
        if ours
        else 0
    )
    where = f" in {ours['origin']['tensor']}{'' if right else ' (WRONG)'}" if ours else ""
    print(
        f"  {run.name:<32} {shown(ours) + where:<44} lead {lead:>4}{' ' if peer else '+'}",
        f"loss and norm: {shown(first(peer))}; critical: {shown(critical)}",
        flush=True,
    )
    return Result(right and (lead >= LEAD or run not in GROWING), lead)


def score(board: Scoreboard, ours: dict[Run, Result], base: dict[Run, Result] | None) -> None:
    def right(runs: list[Run], results: dict[Run, Result] = ours) -> int:
        return sum(results[run].right for run in runs)

    board.at_least(
        f"of 10 growing runs: warned {LEAD} steps ahead, in the right layer", right(GROWING), 9
    )
    board.note("their median lead", statistics.median(ours[run].lead for run in GROWING))
    board.at_least("of 4 other faults: warned", right(OTHERS), 4)
    healthy = [run for run in HEALTHY + PRETRAINED if run in ours]
    board.at_most(f"of {len(healthy)} healthy runs: warned", len(healthy) - right(healthy), 1)
    board.at_least(
        f"of 3 fast ramps: critical within {CRITICAL_WITHIN} steps of a tenfold loss",
        right(RAMPS),
        3,
    )
    if base is not None:
        board.at_least(
            f"of 10 growing runs: eager AdamW's lead, less at most {SAME_LEAD} steps",
            sum(ours[run].lead >= base[run].lead - SAME_LEAD for run in GROWING),
            10,
        )
        board.at_most(
            "false alarms, beyond eager AdamW's", right(HEALTHY, base) - right(HEALTHY), 0
        )


def measure(board: Scoreboard) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=2000)
    parser.add_argument("--keep", type=Path, help="keep the daemon's data in this folder")
    parser.add_argument("--no-pretrained", action="store_true", help="download nothing")
    parser.add_argument("--setups", nargs="+", choices=SETUPS, default=list(SETUPS))
    parser.add_argument("--backend", default="aot_eager", help="torch.compile's")
    arguments = parser.parse_args()
    results: dict[str, dict[Run, Result]] = {}
    with tempfile.TemporaryDirectory() as folder, Daemon(arguments.keep or Path(folder)) as daemon:
        os.environ["GRADWATCH_ADDRESS"] = daemon.address
        spawn = multiprocessing.get_context("spawn")
        with concurrent.futures.ProcessPoolExecutor(2, spawn) as pool:
            for setup in filter(arguments.setups.__contains__, SETUPS):
                print(SETUPS[setup], flush=True)
                downloads = setup == BASE and not arguments.no_pretrained
                runs = [run for run in RUNS if downloads or run not in PRETRAINED]
                seeds = [arguments.seed + RUNS.index(run) for run in runs]
                traces = pool.map(functools.partial(train, setup, arguments.backend), runs, seeds)
                ours, graphs = {}, set()
                for run, seed, trace in zip(runs, seeds, traces, strict=True):
                    ours[run] = judge(daemon, setup, run, seed, trace)
                    graphs.add(trace.graphs)
                if setup != BASE:
                    board.holds("each run was one graph", graphs == {1})
                score(board, ours, results.get(BASE))
                results[setup] = ours


if __name__ == "__main__":
    Scoreboard.run(measure)
