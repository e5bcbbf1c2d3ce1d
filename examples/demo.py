"""A small GPT learns this repository's text on DDP ranks, until one sample makes a NaN.

gradwatch run -- torchrun --nproc-per-node 2 examples/demo.py CHECKPOINT_FOLDER

It trains on GPUs if there are any. Ranks share a GPU if there are too few.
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

BATCH, CONTEXT = 16, 64
PADDING = 0
FAULTY_RANK, FAULTY_STEP, FAULTY_ROW = 1, 250, 11


def read_text() -> Tensor:
    root = Path(__file__).resolve().parents[1]
    paths = sorted([*root.glob("*.md"), *root.glob("docs/*.md"), *root.glob("shim/**/*.py")])
    return torch.tensor(list(b"".join(path.read_bytes() for path in paths)))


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
    torch.manual_seed(rank)
    text = read_text()
    gpt = GPT(vocabulary=256, context=CONTEXT, width=64, heads=4, depth=4)
    gpt.tokens = Context(256, 64)
    gpt.tokens.weight = gpt.head.weight
    model = nn.parallel.DistributedDataParallel(gpt.to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3, betas=(0.9, 0.95))
    warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 0.05, total_iters=50)

    watch = gradwatch.Watch(model, optimizer, job="tiny-gpt", stop_on="critical")
    for step in range(1000):
        starts = torch.randint(len(text) - CONTEXT, (BATCH,))
        tokens = text[starts[:, None] + torch.arange(CONTEXT + 1)].to(device)
        if (rank, step) == (FAULTY_RANK, FAULTY_STEP):
            tokens[FAULTY_ROW, :3] = PADDING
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
                torch.save(gpt.state_dict(), folder / f"step-{step}.pt")
            watch.checkpoint(folder / f"step-{step}.pt")
    watch.close()


if __name__ == "__main__":
    device = start_rank()
    if dist.get_rank() == 0:
        print(f"training on {device}, over {dist.get_backend()}", file=sys.stderr)
    train(dist.get_rank(), device, Path(sys.argv[1] if len(sys.argv) > 1 else "checkpoints"))
    dist.destroy_process_group()
