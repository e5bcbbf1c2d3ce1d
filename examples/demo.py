"""A small GPT learns this repository's text on DDP ranks, until one rank's hardware "fails".

gradwatch run -- torchrun --nproc-per-node 2 examples/demo.py
"""

from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import gradwatch
from gpt import GPT

BATCH, CONTEXT = 16, 64
FAULTY_RANK, FAULTY_STEP, FAULTY_BLOCK = 1, 250, 2


def read_text() -> Tensor:
    root = Path(__file__).resolve().parents[1]
    paths = sorted([*root.glob("*.md"), *root.glob("docs/*.md"), *root.glob("shim/**/*.py")])
    return torch.tensor(list(b"".join(path.read_bytes() for path in paths)))


def break_backward(module: nn.Module) -> None:
    """From now on, the module's backward pass gets one number wrong."""

    def corrupt(grad: Tensor) -> Tensor:
        return grad.flatten().index_fill(0, torch.tensor(7), torch.nan).view_as(grad)

    def plant(module: nn.Module, inputs: tuple[Tensor]) -> None:
        inputs[0].register_hook(corrupt)

    module.register_forward_pre_hook(plant)


def train(rank: int) -> None:
    torch.manual_seed(rank)
    text = read_text()
    gpt = GPT(vocabulary=256, context=CONTEXT, width=64, heads=4, depth=4)
    model = nn.parallel.DistributedDataParallel(gpt)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 0.05, total_iters=50)

    watch = gradwatch.Watch(model, optimizer, job="tiny-gpt")
    for step in range(FAULTY_STEP + 3):
        if (rank, step) == (FAULTY_RANK, FAULTY_STEP):
            break_backward(gpt.blocks[FAULTY_BLOCK].attn)
        starts = torch.randint(len(text) - CONTEXT, (BATCH, 1))
        tokens = text[starts + torch.arange(CONTEXT + 1)]
        loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        result = watch.step(loss, step)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        warm_up.step()
        if rank == 0 and (step % 50 == 0 or step > FAULTY_STEP):
            print(f"step {step:3}  loss {loss:.3f}  norm {result.grad_norm:.3f}", flush=True)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    train(dist.get_rank())
    dist.destroy_process_group()
