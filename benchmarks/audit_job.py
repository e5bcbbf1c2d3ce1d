"""A mixture of experts with dropout, in bf16, under activation checkpointing."""

import contextlib
import itertools

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointError, checkpoint

import gradwatch
from gpt import Attention

VOCABULARY, EXPERTS = 128, 4


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.before, self.between = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attn, self.router = Attention(width, 2), nn.Linear(width, EXPERTS)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))
            for _ in range(EXPERTS)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x + F.dropout(self.attn(self.before(x)), 0.1)
        tokens = self.between(x).flatten(0, 1)
        weights, chosen = self.router(tokens).softmax(-1).topk(2)
        mixed = torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            rows, places = torch.where(chosen == number)
            if len(rows):
                part = expert(tokens[rows]) * weights[rows, places, None]
                mixed = mixed.index_add(0, rows, part.to(mixed.dtype))
        return x + F.dropout(mixed, 0.1).view_as(x)


class Model(nn.Module):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.tokens, self.head = nn.Embedding(VOCABULARY, width), nn.Linear(width, VOCABULARY)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))

    def forward(self, ids: Tensor) -> Tensor:
        x = self.tokens(ids)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False)
        logits: Tensor = self.head(x)
        return logits


class Training:
    def __init__(self, device: str, width: int, depth: int, batch: tuple[int, int]) -> None:
        torch.manual_seed(0)
        self.device, self.batch = device, batch
        self.model = Model(width, depth).to(device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 3e-4, fused=True)

    def watch(self, job: str, audit_every: int) -> gradwatch.Watch:
        self._watch = gradwatch.Watch(self.model, self.optimizer, job=job, audit_every=audit_every)
        self._steps = itertools.count()
        return self._watch

    def run(self, steps: int, updates: bool = True) -> float:
        """Returns the last loss, and so waits for the device."""
        for _ in range(steps):
            ids = torch.randint(VOCABULARY, self.batch, device=self.device)
            with torch.autocast(self.device, torch.bfloat16):
                labels = (ids + torch.randint_like(ids, 8)) % VOCABULARY
                loss = F.cross_entropy(self.model(ids).flatten(0, 1), labels.flatten())
            with contextlib.suppress(CheckpointError):  # A flipped bit has changed the routing.
                loss.backward()
            self._watch.step(loss, next(self._steps))
            if updates:
                self.optimizer.step()
            self.optimizer.zero_grad()
        return loss.item()
