"""What watching costs a training step, against the stock calls and against other monitors."""

import cProfile
import math
import os
import pstats
import resource
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from scoreboard import Race, Scoreboard
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel as DDP

import gradwatch
from gpt import GPT
from harness.daemon import Daemon
from harness.ranks import run_ranks

# How many steps of each kind come in a cycle of 20, with the default intervals.
PLAIN, SAMPLED, UPDATE = "a plain step", "a step that reads attention", "one that reads the update"
CYCLE = {PLAIN: 17, SAMPLED: 2, UPDATE: 1}
# The first two sampled steps search the whole model, which a long run hardly ever does.
WARM_UPS = (0, 1, 10, 19, 20, 27)
MEASURED = {28: PLAIN, 29: PLAIN, 30: SAMPLED, 31: PLAIN, 39: UPDATE, 40: SAMPLED}
WAY_BACK = ("note", "checkpoint", "stop")  # Beside all of actions.py and capture.py.


class Idle(torch.optim.Optimizer):
    """Takes no time, so that only the check, the unscaling and the clipping count."""

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        pass


def guard_against_stock(board: Scoreboard) -> None:
    model = GPT()
    parameters = list(model.parameters())
    optimizer = Idle(parameters, {})
    # A scale and a limit that leave the gradients about as they are, and yet make each a multiply.
    scaler = torch.amp.GradScaler("cpu", init_scale=1.001)
    scaler.scale(torch.ones(()))
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter) * 1e-4

    def stock() -> None:
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(parameters, 1.0)
        scaler.step(optimizer)
        scaler.update()

    with gradwatch.Watch(model, optimizer, scaler=scaler) as watch:
        race = Race({"guard": gradwatch.Guard(watch, 1.0).step, "stock": stock}, 15)
    board.at_most("Guard's time over the stock calls'", race.ratio("guard", "stock"), 0.75)


def stepper(
    model: nn.Module, tokens: Tensor, end: Callable[[Tensor], object]
) -> Callable[[], None]:
    def step() -> None:
        model.zero_grad()
        loss = F.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
        loss.backward()
        end(loss)

    return step


def gpt2_under_ddp(rank: int, captures: str | None) -> tuple[dict[str, float], int]:
    """gradwatch's share of each kind of step and of a whole cycle; and the peak memory.

    Its time comes from a profile of its own calls. Steps with no pass hurry the count along.
    """
    model = DDP(GPT())
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)  # So that it stays healthy.
    options: dict[str, Any] = {"stop_on": "critical", "on_incident": print, "capture": captures}
    watch = gradwatch.Watch(model, optimizer, **options) if captures else None

    def end(loss: Tensor) -> None:
        if watch:
            watch.note(id=torch.arange(32))
            bool(watch.step(loss).stop)
            if MEASURED.get(number) == UPDATE:  # Once in a cycle. It reads all the weights.
                watch.checkpoint("declared")

    passes = stepper(model, torch.randint(50257, (1, 512)), end)
    spent: dict[str, list[tuple[float, float, float]]] = {kind: [] for kind in CYCLE}
    for number in range(max(MEASURED) + 1 if watch else 5):
        if watch and number in MEASURED:
            spent[MEASURED[number]].append(profiled(passes, optimizer.step))
        elif not watch or number in WARM_UPS:
            passes()
            optimizer.step()
        else:
            watch.step()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    if not watch:
        return {}, peak
    means = {kind: torch.tensor(times).mean(0) for kind, times in spent.items()}
    means["cycle"] = torch.stack([CYCLE[kind] * means[kind] for kind in CYCLE]).sum(0)
    shares = {kind: float(ours / whole) for kind, (ours, _, whole) in means.items()}
    return shares | {"acting": float(means["cycle"][1] / means["cycle"][2])}, peak


def profiled(*parts: Callable[[], object]) -> tuple[float, float, float]:
    """The seconds that gradwatch takes of them, the part of those for the way back, and all."""
    started, background = time.perf_counter(), sender_seconds()
    with cProfile.Profile() as profile:
        for part in parts:
            part()
    elapsed = time.perf_counter() - started
    timings = pstats.Stats(profile).stats  # type: ignore[attr-defined]
    # The time in every call that enters the package from outside it. The function mode is left
    # out, since it runs the job's own operations; what it does with their results is counted.
    ours = {each for each in timings if "python/gradwatch/" in each[0]}
    mode = {each for each in ours if each[2] in ("__torch_function__", "_run_under_mode")}
    inside = sum(timings[each][2] for each in mode) + sum(
        timing[3]
        for function in ours - mode
        for caller, timing in timings[function][4].items()
        if caller not in ours - mode
    )
    acting = {
        each
        for each in ours
        if each[0].endswith(("/actions.py", "/capture.py")) or each[2] in WAY_BACK
    }
    for_acting = sum(
        timing[3]
        for function in acting
        for caller, timing in timings[function][4].items()
        if caller not in acting
    )
    return inside + sender_seconds() - background, for_acting, elapsed


def sender_seconds() -> float:
    tasks = Path("/proc/self/task").iterdir()
    ours = [task for task in tasks if (task / "comm").read_text().startswith(("gradwatch", "grpc"))]
    return sum(int((task / "schedstat").read_text().split()[0]) for task in ours) / 1e9


def real_step(board: Scoreboard, captures: Path) -> None:
    watched = run_ranks(gpt2_under_ddp, 2, str(captures))
    plain = run_ranks(gpt2_under_ddp, 2, None)
    # The faster rank also waits for the slower one in the vote, as it would have soon after.
    shares, waiting = sorted((each for each, _ in watched), key=lambda each: each["cycle"])
    board.at_most("GPT-2 124M under DDP: percent of a step, over 20", 100 * shares["cycle"], 2)
    for kind in CYCLE:
        board.note(f"percent of {kind}", 100 * shares[kind])
    board.note("over 20 steps, on the rank that waits for the other", 100 * waiting["cycle"])
    acting = max(shares["acting"], waiting["acting"])
    board.at_most("percent for stopping, notes, checkpoints and capture", 100 * acting, 0.5)
    board.at_most("files that capture wrote", len(list(captures.glob("*"))), 0)
    added = max(peak for _, peak in watched) - max(peak for _, peak in plain)
    board.at_most("GPT-2 124M under DDP: MiB added to a rank", added / 2**20, 64)


def in_pytorch(tensor: Tensor) -> Tensor:
    """A Summary's statistics, but for the fingerprint, with no host sync."""
    x = tensor.detach().flatten()
    size = x.abs()
    counts = [x.isnan(), x == math.inf, x == -math.inf, x == 0, size < 1e-6, size <= 2**-25]
    values = [x.norm(), size.mean(), *torch.std_mean(x), *x.aminmax(), *size.min(0), *size.max(0)]
    return torch.stack([value.float() for value in [*map(torch.count_nonzero, counts), *values]])


def watch_in_pytorch(model: GPT) -> Callable[[Tensor], object]:
    def of_gradient(grad: Tensor) -> None:
        in_pytorch(grad)

    def hook(module: nn.Module, args: object, output: Tensor) -> None:
        in_pytorch(output)
        output.register_hook(of_gradient)

    for block in (model.tokens, model.positions, *model.blocks, model.norm, model.head):
        block.register_forward_hook(hook)
    return lambda loss: [in_pytorch(parameter.grad) for parameter in model.parameters()]


def other_monitors(board: Scoreboard, folder: str) -> None:
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_SILENT="true")
    import wandb
    from transformers.debug_utils import DebugUnderflowOverflow

    names = ("plain", "gradwatch", "wandb.watch", "DebugUnderflowOverflow", "PyTorch operations")
    models = {name: GPT(vocabulary=8192, context=32, width=384, heads=6, depth=8) for name in names}
    DebugUnderflowOverflow(models["DebugUnderflowOverflow"])
    with wandb.init(dir=folder) as run, gradwatch.Watch(models["gradwatch"]) as watch:
        run.watch(models["wandb.watch"], log_freq=1)
        ends = {
            "gradwatch": watch.step,
            "wandb.watch": lambda loss: run.log({"loss": loss.item()}),
            "PyTorch operations": watch_in_pytorch(models["PyTorch operations"]),
        }
        tokens = torch.randint(8192, (1, 32))
        race = Race({name: stepper(models[name], tokens, ends.get(name, id)) for name in names}, 41)
    ours = race.extra("gradwatch", "plain")
    board.note("17M parameters: milliseconds that gradwatch adds to a step", 1e3 * ours)
    for name in names[2:]:
        board.at_most(f"that over what {name} adds", ours / race.extra(name, "plain"), 0.1)


def measure(board: Scoreboard) -> None:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        daemon = Daemon(Path(folder)).start()
        os.environ.update(GRADWATCH_ADDRESS=daemon.address, GLOO_SOCKET_IFNAME="lo")
        # Large blocks go back to the system at once, so peak memory does not depend on luck.
        os.environ["MALLOC_MMAP_THRESHOLD_"] = str(1 << 20)
        try:
            guard_against_stock(board)
            other_monitors(board, folder)
            real_step(board, Path(folder, "captures"))
        finally:
            daemon.stop()


if __name__ == "__main__":
    Scoreboard.run(measure)
