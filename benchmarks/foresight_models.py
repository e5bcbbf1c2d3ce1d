"""Small real models and their data, for foresight.py."""

import argparse
import ast
import dataclasses
import inspect
import math
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

WIDTH, HEADS, CONTEXT, DEPTH, BATCH, EXPERTS = 64, 4, 32, 3, 16, 8

# Text that every Python has.
TEXT = "".join(
    Path(inspect.getfile(module)).read_text() for module in (argparse, ast, dataclasses, inspect)
)
_BYTES = torch.tensor(list(TEXT.encode())) % 128


def _mlp(inner: int) -> nn.Module:
    return nn.Sequential(nn.Linear(WIDTH, inner), nn.GELU(), nn.Linear(inner, WIDTH))


class Mixture(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS, bias=False)
        self.expert_up = nn.Parameter(0.02 * torch.randn(EXPERTS, WIDTH, WIDTH // 2))
        self.expert_down = nn.Parameter(0.02 * torch.randn(EXPERTS, WIDTH // 2, WIDTH))
        self.imbalance = torch.zeros(())

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, 1)
        chances = self.router(tokens).softmax(-1)
        weights, chosen = chances.topk(2)
        gates = torch.zeros_like(chances).scatter(1, chosen, weights)
        self.imbalance = EXPERTS * ((gates > 0).float().mean(0) / 2 * chances.mean(0)).sum()
        outputs = F.gelu(tokens @ self.expert_up) @ self.expert_down
        return (outputs * gates.T[..., None]).sum(0).view_as(x)


class Layer(nn.Module):
    def __init__(self, mixture: bool) -> None:
        super().__init__()
        self.before, self.between = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.attn_qk = nn.Linear(WIDTH, 2 * WIDTH, bias=False)
        self.attn_v, self.attn_out = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = Mixture() if mixture else _mlp(4 * WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.before(x)
        joined = torch.cat([self.attn_qk(normed), self.attn_v(normed)], -1)
        q, k, v = joined.unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.attn_out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(self.between(x))


class Transformer(nn.Module):
    """Predicts the next byte. With `balance`, its layers are mixtures of experts."""

    def __init__(self, balance: float | None = None) -> None:
        super().__init__()
        self.balance = balance
        self.tokens, self.places = nn.Embedding(128, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(Layer(balance is not None) for _ in range(DEPTH))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 128)
        for module in self.modules():
            if isinstance(module, (nn.Linear, nn.Embedding)):
                nn.init.normal_(module.weight, std=0.02)

    def forward(self) -> Tensor:
        rows = _BYTES[torch.randint(len(_BYTES) - CONTEXT, (BATCH, 1)) + torch.arange(CONTEXT + 1)]
        x = self.tokens(rows[:, :-1]) + self.places(torch.arange(CONTEXT))
        for block in self.blocks:
            x = block(x)
        loss = F.cross_entropy(self.head(self.norm(x)).float().flatten(0, 1), rows[:, 1:].flatten())
        for module in self.modules():
            if isinstance(module, Mixture) and self.balance:
                loss = loss + self.balance * module.imbalance
        return loss


class Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.path = nn.Sequential(
            nn.BatchNorm2d(channels),
            nn.ReLU(),
            nn.Conv2d(channels, channels, 3, padding=1, bias=False),
            nn.BatchNorm2d(channels),
            nn.ReLU(),
            nn.Conv2d(channels, channels, 3, padding=1, bias=False),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.path(x)


class CNN(nn.Module):
    """Tells the angle of a noisy grating."""

    def __init__(self, classes: int = 16, channels: int = 16) -> None:
        super().__init__()
        self.stem = nn.Conv2d(1, channels, 3, stride=2, padding=1, bias=False)
        self.blocks = nn.ModuleList(Residual(channels) for _ in range(DEPTH))
        self.norm, self.head = nn.BatchNorm2d(channels), nn.Linear(channels, classes)

    def forward(self) -> Tensor:
        labels = torch.randint(self.head.out_features, (2 * BATCH,))
        angle = (math.pi * labels / self.head.out_features).view(-1, 1, 1, 1)
        along = angle.cos() * torch.arange(12) + angle.sin() * torch.arange(12)[:, None]
        x = self.stem((along + 6 * torch.rand_like(angle)).sin() + torch.randn_like(along))
        for block in self.blocks:
            x = block(x)
        return F.cross_entropy(self.head(self.norm(x).relu().mean((2, 3))), labels)


class Pretrained(nn.Module):
    def __init__(self, name: str) -> None:
        from transformers import AutoModelForCausalLM, AutoTokenizer

        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        lines = AutoTokenizer.from_pretrained(name)(TEXT.splitlines(keepends=True))["input_ids"]
        self.text = torch.tensor([token for line in lines for token in line])
        self.train()

    def forward(self) -> Tensor:
        rows = self.text[torch.randint(len(self.text) - CONTEXT, (2, 1)) + torch.arange(CONTEXT)]
        loss: Tensor = self.model(rows, labels=rows).loss
        return loss
