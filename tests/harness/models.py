"""A tiny model with the usual shape, its data, and faults to plant in it."""

import torch
import torch.nn.functional as F
from torch import nn

VOCABULARY, WIDTH = 23, 16


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 2 * WIDTH)
        self.down = nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Model(nn.Module):
    def __init__(self, depth=4, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(depth))
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


class RoutedBlock(nn.Module):
    """Attention with four heads, and then two of four experts for each token."""

    def __init__(self):
        super().__init__()
        self.attn = nn.ModuleDict({key: nn.Linear(WIDTH, WIDTH, bias=False) for key in "qkvo"})
        self.router = nn.Linear(WIDTH, 4, bias=False)
        self.experts = nn.Parameter(torch.randn(4, WIDTH, WIDTH) / WIDTH)
        self.keeps = False  # Whether a pass keeps its queries, keys and choices in `kept`.

    def forward(self, x):
        q, k, v = (self.attn[key](x).unflatten(-1, (-1, 4)).transpose(1, 2) for key in "qkv")
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.attn["o"](mixed.transpose(1, 2).flatten(2))
        scores = self.router(x).softmax(-1)
        gates, chosen = scores.topk(2)
        if self.keeps:
            self.kept = q.detach(), k.detach(), chosen
        gates = torch.zeros_like(scores).scatter(-1, chosen, gates)
        return x + torch.einsum("bte,btw,ewv->btv", gates, x, self.experts)


def routed_model(depth=2):
    model = Model(depth=0)
    model.blocks.extend(RoutedBlock() for _ in range(depth))
    return model


class GatedBlock(Block):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(WIDTH, 2 * WIDTH)

    def forward(self, x):
        normed = self.norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


def gated_model(factor):
    """In blocks.1, one product is about `factor` squared. The block's output does not show it."""
    model = Model(depth=0)
    model.blocks.extend(GatedBlock() for _ in range(2))
    block = model.blocks[1]
    block.gate.bias.data[0] = block.up.bias.data[0] = factor
    block.down.weight.data[:, 0] = 0
    return model


def large_batch(step, rank=0):
    """Enough tokens for a reading of the load on a RoutedBlock's experts."""
    return torch.cat([batch(3 * step + part, rank) for part in range(3)])


def batch(step, rank=0):
    generator = torch.Generator().manual_seed(1000 * step + rank)
    return torch.randint(VOCABULARY, (4, 6), generator=generator)


class Unsized:
    """Lightning 2.2 repeats a batch if it resumes with a loader that has only the rest."""

    def __init__(self, loader):
        self._loader = loader

    def __iter__(self):
        return iter(self._loader)


def token_losses(logits, tokens):
    """The task is to predict the next number, which the model learns in a few dozen steps."""
    logits = logits if logits.dtype == torch.float64 else logits.float()
    return F.cross_entropy(
        logits.flatten(0, 1), (tokens.flatten() + 1) % VOCABULARY, reduction="none"
    )


def loss_of(model, tokens):
    return token_losses(model(tokens), tokens).mean()


class _BadBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, value):
        ctx.value = value
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        grad = grad.clone(memory_format=torch.contiguous_format)
        grad.view(-1)[3] = ctx.value
        return grad, None


def break_backward(module, value=torch.nan):
    """The module's forward stays right, and its backward emits `value`. Returns the handle."""
    return module.register_forward_pre_hook(lambda _, args: _BadBackward.apply(args[0], value))


def break_forward(module, value=torch.nan):
    return module.register_forward_hook(
        lambda _, args, output: output.index_fill(-1, torch.tensor(1, device=output.device), value)
    )


def wire_fault(module, device):
    """A zero that is added to the module's output. A NaN put in it reaches a captured graph too."""
    fault = torch.zeros((), device=device)
    module.register_forward_hook(lambda _, args, output: output + fault)
    return fault


def train(model, optimizer, watch, steps, rank=0, fault=None, skip_bad=False):
    """A plain loop. `fault(step)` may plant a hook, and returns its handle. Returns the results."""
    results = []
    for step in steps if isinstance(steps, range) else range(steps):
        handle = fault(step) if fault else None
        loss = loss_of(model, batch(step, rank))
        loss.backward()
        result = watch.step(loss, step)
        results.append((bool(result.overflow), float(result.grad_norm)))
        if not (skip_bad and result.overflow):
            optimizer.step()
        optimizer.zero_grad()
        if handle is not None:
            handle.remove()
    return results


def at(bad_step, plant, *arguments):
    """A `fault` for `train`."""
    return lambda step: plant(*arguments) if step == bad_step else None


def place(incident):
    """Where an incident says that it began: step, rank, phase and tensor."""
    origin = incident["origin"]
    return incident["first_step"], origin["rank"], origin["phase"], origin["tensor"]
