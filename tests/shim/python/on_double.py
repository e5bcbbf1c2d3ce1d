"""One rank of a job on the CUDA back end, with the runtime's double. CPU tensors play the GPU's.

    on_double.py MODULE JOB RANK SIZE FOLDER

It needs a process of its own, in which the double's module is loaded in place of the real one.
"""

import ctypes
import importlib.util
import json
import math
import sys

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

module, job, rank, size, folder = sys.argv[1:]
spec = importlib.util.spec_from_file_location("gradwatch._core", module)
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])

import gradwatch  # noqa: E402
from gpt import GPT  # noqa: E402
from gradwatch._torch import private  # noqa: E402
from gradwatch._torch.model import devices  # noqa: E402
from harness.models import (  # noqa: E402
    Model,
    at,
    batch,
    break_backward,
    large_batch,
    loss_of,
    routed_model,
    train,
)
from harness.oracle import EVERY_SIGNAL, adam_updates, total_norm  # noqa: E402
from harness.ranks import join  # noqa: E402

PROMPT, COUNT_ONLY = 1, 2
OUT_OF_MEMORY, ILLEGAL_ADDRESS = 2, 700

double = ctypes.CDLL(module)
double.gradwatch_double_set_pace(PROMPT)
torch.Tensor.get_device = lambda self: 0
devices.index_of = lambda device: 0
private.exchange = None


def calls():
    names = ("launches", "allocations", "syncs")
    return {name: getattr(double, f"gradwatch_double_{name}")() for name in names}


def calls_since(before):
    return {name: count - before[name] for name, count in calls().items()}


def nan(rank):
    model = DDP(Model())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    fault = at(2, break_backward, model.module.blocks[2].up) if rank == 1 else None
    with gradwatch.Watch(model, optimizer) as watch:
        return train(model, optimizer, watch, 3, rank, fault), calls()


class Idle(torch.optim.Optimizer):
    def step(self):
        pass


def gpt2(rank):
    model = DDP(GPT())
    optimizer = Idle(model.parameters(), {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8})
    for parameter in model.parameters():
        moment = parameter.detach()  # Nothing reads it.
        optimizer.state[parameter].update(step=1, exp_avg=moment, exp_avg_sq=moment)
    counts = []
    every = {"attention_logit": 2, "leftover_grad": 2, "update": 2}
    with gradwatch.Watch(model, optimizer, every=every) as watch:
        double.gradwatch_double_set_pace(COUNT_ONLY)
        for step in range(3):
            before = calls()
            loss = model(torch.zeros(1, 2, dtype=torch.long)).mean()
            loss.backward()
            watch.step(loss)
            counts.append(calls_since(before))
            if step == 1:
                before = calls()
                optimizer.step()
                counts.append(calls_since(before))
            model.zero_grad()
    return counts


def signals(rank):
    model = routed_model()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    with gradwatch.Watch(model, optimizer, every=EVERY_SIGNAL) as watch:
        before = calls()
        for step in range(2):
            optimizer.zero_grad(set_to_none=False)
            loss_of(model, large_batch(step)).backward()
            watch.step()
            optimizer.step()
        return adam_updates(model, optimizer), calls_since(before)


def llama_8b(rank):
    block = [4096, 1024, 1024, 4096, 14336, 14336, 14336, 1, 1]
    sizes = [4096 * rows for rows in (128256, *32 * block, 1, 128256)]
    memory = torch.empty(max(sizes), dtype=torch.bfloat16)  # It is never touched.
    model = nn.ParameterList(memory[:size] for size in sizes)
    optimizer = torch.optim.SGD(model.parameters())
    for parameter in model:
        parameter.grad = parameter.detach()
        optimizer.state[parameter].update(first=parameter.grad, second=parameter.grad)
    with gradwatch.Watch(model, optimizer) as watch:
        double.gradwatch_double_set_pace(COUNT_ONLY)
        before = calls()
        for _ in range(201):
            watch.step()
        return sum(sizes), calls_since(before)


def failing(error, from_the_start):
    model = Model()
    double.gradwatch_double_fail(error if from_the_start else 0)
    with gradwatch.Watch(model) as watch:
        double.gradwatch_double_fail(error)
        for step in range(2):
            loss_of(model, batch(step)).backward()
            norm = float(watch.step().grad_norm)
    return math.isclose(norm, total_norm(p.grad for p in model.parameters()), rel_tol=1e-5)


def full(rank):
    return failing(OUT_OF_MEMORY, from_the_start=True)


def sticky(rank):
    return failing(ILLEGAL_ADDRESS, from_the_start=False)


join("gloo", int(rank), int(size), folder)
print(json.dumps(globals()[job](int(rank))))
