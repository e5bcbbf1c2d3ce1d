"""Runs a script under `--attach`."""

import json
import sys
import textwrap

from harness.daemon import gradwatch


def run(folder, *flags, script, **options):
    return gradwatch(
        *("run", "--attach", "--data", folder / "data", "--http=127.0.0.1:0", *flags, "--"),
        *(sys.executable, "-c", script),
        check=False,
        cwd=folder,
        **options,
    )


def steps(folder):
    rows = gradwatch("export", "--data", folder / "data", "--format=jsonl").stdout
    return [json.loads(row) for row in rows.splitlines()]


def incidents(folder):
    return json.loads(gradwatch("incidents", "--data", folder / "data", "--json").stdout)


def kinds(folder):
    return [each["kind"] for each in incidents(folder)]


def verdicts(folder):
    rows = gradwatch("export", "--data", folder / "data", "--attempts", "--format=jsonl").stdout
    return [json.loads(row)["verdict"] for row in rows.splitlines()]


def printed(done, label):
    """The numbers on each line that begins with the label."""
    lines = (line.split() for line in done.stdout.splitlines())
    return [list(map(float, words[1:])) for words in lines if words[:1] == [label]]


def on_two_ranks(folder, body):
    """The end of a script. `body` knows its `rank`, and has a seed of its own."""
    return f"""
import torch.distributed as dist
def work(rank):
    dist.init_process_group("gloo", "file://{folder}/meeting", rank=rank, world_size=2)
    torch.manual_seed(rank)
{textwrap.indent(textwrap.dedent(body), "    ")}
torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
"""


START = """
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
def loss_of(model, bad=False):
    inputs = torch.randn(16, 4) * (torch.nan if bad else 1)
    return (model(inputs) - 3 * inputs.sum(1, keepdim=True)).square().mean()
def norm_of(parameters):
    return torch.cat([each.grad.flatten() for each in parameters]).double().norm().item()
"""
