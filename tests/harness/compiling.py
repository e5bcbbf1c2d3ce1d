"""Models and loops for the tests of attention and routing in compiled code."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters

import gradwatch
from gradwatch._torch.readers import compiled
from harness.models import WIDTH, Model, large_batch, loss_of
from harness.oracle import EVERY_SIGNAL

observes_graphs = pytest.mark.skipif(
    not compiled.available, reason="this PyTorch cannot be observed inside a graph"
)


MARKS = [
    pytest.mark.usefixtures("daemon"),
    pytest.mark.filterwarnings("ignore:flex_attention called without"),
]
KINDS = ("attention_logit", "expert_load")


WHOLE = {"backend": "aot_eager", "fullgraph": True}


@pytest.fixture(autouse=True)
def nothing_compiled_and_nothing_said(caplog):
    torch.compiler.reset()
    counters.clear()
    yield
    said = [each.message for each in caplog.get_records("call") if each.name == "gradwatch"]
    assert said == []


def run(model, watch, steps=3, tokens=large_batch):
    """The weights stay as they are. Returns the graphs that have been made by each step's end."""
    made = []
    for step in range(steps):
        model.zero_grad()
        loss_of(model, tokens(step)).backward()
        if watch:
            watch.step()
        made.append(counters["stats"]["unique_graphs"])
    return made


def unseen(daemon):
    lines = daemon.run("explain").splitlines()
    return [line.split("not seen ", 1)[1] for line in lines if "not seen " in line]


def whole(model, **options):
    return torch.compile(model, **WHOLE | options)


def each_block(compile_block):
    def compile_model(model):
        model.blocks = nn.ModuleList(map(compile_block, model.blocks))
        return model

    return compile_model


class Attention(nn.Module):
    def __init__(self, work):
        super().__init__()
        self.work = work

    def forward(self, x):
        return self.work(x)


class Router(nn.Module):
    def __init__(self, choose):
        super().__init__()
        self.choose, self.num_experts, self.router = choose, 3, nn.Linear(8, 3)

    def forward(self, x):
        return x + self.choose(self.router(x))[..., None]


def attend(x):
    return F.scaled_dot_product_attention(x, key=2 * x, value=x, scale=x.shape[-2] ** -0.5)


def readings(daemon, model, call, job="job", **options):
    """Of the last of three steps, and the output then."""
    x = torch.randn(3, 2, 20, 8, generator=torch.Generator().manual_seed(0))
    with gradwatch.Watch(model, job=job, every=EVERY_SIGNAL, **options) as watch:
        for _ in range(3):
            output = call(x)
            watch.step()
    keys = ("count", "min", "max", "mean")
    rows = daemon.steps("--tensors", "--job", job)
    ours = (row for row in rows if row["step"] == 2 and row["kind"] in KINDS)
    return {(row["kind"], row["tensor"]): [row[key] for key in keys] for row in ours}, output


class FlexBlock(nn.Module):
    """Frozen, since FlexAttention has no backward pass on a CPU. Its router is eager code."""

    def __init__(self, flex):
        super().__init__()
        self.qk = nn.Linear(WIDTH, 3 * WIDTH)
        self.attn = Attention(lambda q_k: flex(*q_k, q_k[1], scale=0.3, enable_gqa=True))
        self.moe = Router(lambda scores: scores.argmax(-1))
        self.requires_grad_(False)

    def heads(self, x):
        return self.qk(x).unflatten(-1, (3, WIDTH)).transpose(1, 2).split([2, 1], 1)

    def forward(self, x):
        mixed = self.attn(self.heads(x)).sum(1)
        return x + self.moe(mixed[..., :8]).repeat(1, 1, 2)


def flex_model(flex):
    model = Model(depth=0)
    model.embed.requires_grad_(False)
    model.blocks.extend(FlexBlock(flex) for _ in range(2))
    return model
