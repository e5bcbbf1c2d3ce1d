"""A watched step on a real GPU, against PyTorch's norm and a copy; with two, the vote too."""

import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from scoreboard import Scoreboard

import gradwatch
from gpt import GPT
from harness.daemon import Daemon
from harness.ranks import run_ranks


def device_seconds(work: Callable[[], object]) -> float:
    """The device's time alone: a long kernel goes first, so the host is never what it waits for."""
    times = []
    for _ in range(30):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(20_000_000)
        start.record()
        work()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3)
    return statistics.median(times[5:])


def measure_format(board: Scoreboard, dtype: torch.dtype, address: str) -> None:
    with torch.device("cuda"):
        model = GPT().to(dtype)
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter) * 1e-2
    gradients = [parameter.grad for parameter in model.parameters()]
    flat = torch.cat([gradient.flatten() for gradient in gradients])
    twin = torch.empty_like(flat)
    with gradwatch.Watch(model, address=address) as watch:
        ours = device_seconds(watch.step)
    norm = device_seconds(lambda: torch.nn.utils.get_total_norm(gradients))
    copy = device_seconds(lambda: twin.copy_(flat))
    board.note(f"{dtype}: GB/s", flat.nbytes / ours / 1e9)
    board.note(f"{dtype}: time over get_total_norm's", ours / norm)
    board.note(f"{dtype}: bandwidth over a copy's (read and write)", copy / 2 / ours)


def vote_seconds(rank: int, address: str) -> tuple[float, float]:
    torch.cuda.set_device(rank)
    group = dist.new_group(backend="nccl")
    ballot = torch.zeros(16, dtype=torch.float64, device="cuda")
    with gradwatch.Watch(torch.nn.Linear(1, 1).cuda(), group=group, address=address) as watch:
        return device_seconds(watch.step), device_seconds(
            lambda: dist.all_reduce(ballot, group=group)
        )


def measure(board: Scoreboard) -> None:
    if not torch.cuda.is_available():
        board.skip("GPU bandwidth and the NCCL vote", "there is no GPU")
        return
    print(f"  {torch.cuda.get_device_name()}")
    with tempfile.TemporaryDirectory() as folder:
        daemon = Daemon(Path(folder)).start()
        try:
            for dtype in (torch.float32, torch.bfloat16, torch.float16):
                measure_format(board, dtype, daemon.address)
            if torch.cuda.device_count() < 2:
                board.skip("the NCCL vote", "it needs two GPUs")
                return
            (step, all_reduce), _ = run_ranks(vote_seconds, 2, daemon.address)
            board.note("microseconds for an empty step with its NCCL vote", 1e6 * step)
            board.note("that over a bare all-reduce of the same size", step / all_reduce)
        finally:
            daemon.stop()


if __name__ == "__main__":
    Scoreboard.run(measure)
