"""A small GPT learns this repository's text on DDP ranks, until one sample makes a NaN.

python examples/keep_going.py DATA torchrun --nproc-per-node 2 examples/demo.py CHECKPOINTS

It then resumes without that sample. It trains on GPUs if there are any.
Ranks share a GPU if there are too few.
"""

import functools
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import gradwatch
from gpt import GPT

STEPS, BATCH, CONTEXT = 301, 16, 63
PADDING = 0
FAULTY_RANK, FAULTY_STEP, FAULTY_ROW = 1, 250, 11


def read_text() -> Tensor:
    root = Path(__file__).resolve().parents[1]
    paths = sorted([*root.glob("*.md"), *root.glob("docs/**/*.md"), *root.glob("shim/**/*.py")])
    return torch.tensor(list(b"".join(path.read_bytes() for path in paths)))


def read_batch(text: Tensor, rank: int, step: int) -> tuple[Tensor, Tensor]:
    """The samples' offsets in the text, and their tokens. They are the same after a resume."""
    generator = torch.Generator().manual_seed(rank * STEPS + step)
    starts = torch.randint(len(text) - CONTEXT, (BATCH,), generator=generator)
    tokens = text[starts[:, None] + torch.arange(CONTEXT + 1)]
    if (rank, step) == (FAULTY_RANK, FAULTY_STEP):
        tokens[FAULTY_ROW, :3] = PADDING
    kept = [f"offset={start}" not in os.getenv("SKIP", "").split() for start in starts.tolist()]
    return starts[kept], tokens[kept]


class Context(nn.Embedding):
    """Adds the mean of the tokens so far. It has a bug: a sample may begin with padding."""

    def forward(self, tokens: Tensor) -> Tensor:
        x, real = super().forward(tokens), (tokens != PADDING).unsqueeze(-1)
        return x + (x * real).cumsum(1) / real.cumsum(1)


def loss_and_backward(model: nn.Module, tokens: Tensor) -> Tensor:
    loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
    loss.backward()
    return loss


def start_rank() -> torch.device:
    gpus = torch.cuda.device_count()
    if gpus > 0:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
    # NCCL refuses two ranks on one GPU.
    dist.init_process_group("nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")
    return torch.device("cuda" if gpus > 0 else "cpu")


def train(rank: int, device: torch.device, folder: Path) -> None:
    torch.manual_seed(0)
    text = read_text()
    gpt = GPT(vocabulary=256, context=CONTEXT, width=64, heads=4, depth=4)
    gpt.tokens = Context(256, 64)
    gpt.tokens.weight = gpt.head.weight
    model = nn.parallel.DistributedDataParallel(gpt.to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3, betas=(0.9, 0.95))
    warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 0.05, total_iters=50)
    parts, first_step = {"model": gpt, "optimizer": optimizer, "warm_up": warm_up}, 0
    if path := os.getenv("RESUME_FROM"):
        saved = torch.load(path, map_location="cpu")
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        first_step = saved["step"] + 1

    watch = gradwatch.Watch(model, optimizer, job="tiny-gpt", stop_on="critical")
    for step in range(first_step, STEPS):
        starts, tokens = read_batch(text, rank, step)
        tokens = tokens.to(device)
        watch.note(offset=starts)
        loss = loss_and_backward(model, tokens)
        result = watch.step(loss, step)
        if result.overflow:
            watch.rerun(functools.partial(loss_and_backward, model, tokens))
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        warm_up.step()
        if rank == 0 and step % 50 == 0:
            print(f"step {step:3}  loss {loss:.3f}  norm {result.grad_norm:.3f}", flush=True)
        if result.stop:
            break
        if step % 100 == 0:
            if rank == 0:
                folder.mkdir(parents=True, exist_ok=True)
                state = {name: part.state_dict() for name, part in parts.items()}
                torch.save(state | {"step": step}, folder / f"step-{step}.pt")
            watch.checkpoint(folder / f"step-{step}.pt")
    watch.close()


if __name__ == "__main__":
    device = start_rank()
    if dist.get_rank() == 0:
        print(f"training on {device}, over {dist.get_backend()}", file=sys.stderr)
    train(dist.get_rank(), device, Path(sys.argv[1] if len(sys.argv) > 1 else "checkpoints"))
    dist.destroy_process_group()
