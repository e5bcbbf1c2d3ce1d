"""Trains once for each private name of PyTorch's, in a child process that lacks it.

PyTorch needs them itself, so each is gone only for gradwatch. It prints a line of JSON for each.
"""

import contextlib
import functools
import importlib
import json
import logging
import operator
import os
import sys
import traceback

import torch
import torch._dynamo
from torch.nn.parallel import DistributedDataParallel as DDP

from harness.models import large_batch, loss_of, routed_model

EVERY = dict.fromkeys(("param", "update", "attention_logit", "expert_load", "leftover_grad"), 2)


def in_child(function, *arguments):
    read, write = os.pipe()
    if (child := os.fork()) == 0:
        try:
            result = function(*arguments)
        except Exception:  # noqa: BLE001
            result = {"error": traceback.format_exc()}
        os.write(write, json.dumps(result).encode())
        os._exit(0)
    os.close(write)
    with open(read) as answer:
        text = answer.read()
    return json.loads(text) if os.waitpid(child, 0)[1] == 0 else {"error": "it died"}


def names():
    """Those that are looked up in `torch`, and those that are looked up on objects."""
    private = importlib.import_module("gradwatch._torch.private")
    getters = operator.attrgetter, operator.methodcaller
    on_objects = [key for key, value in vars(private).items() if isinstance(value, getters)]
    return [f"torch.{path}" for path in private.PATHS] + on_objects


@contextlib.contextmanager
def hidden(path):
    *parents, name = path.split(".")[1:]
    owner = functools.reduce(getattr, parents, torch)
    if name == "queue_callback":  # A method of a built-in type.
        owner, name = torch.autograd.Variable, parents[-1]
    value = getattr(owner, name, None)  # A build without CUDA lacks some.
    if value is not None:
        delattr(owner, name)
    yield
    if value is not None:
        setattr(owner, name, value)


def train(name, how):
    said = []
    logging.getLogger("gradwatch").addFilter(lambda record: said.append(record.getMessage()))
    with hidden(name) if name.startswith("torch.") else contextlib.nullcontext():
        private = importlib.import_module("gradwatch._torch.private")
    if hasattr(private, name):
        setattr(private, name, operator.attrgetter("_gone"))
    if how == "attached":
        os.environ["GRADWATCH_OPTIONS"] = json.dumps({"every": EVERY})
        importlib.import_module("gradwatch._torch.attach.imports").patch(torch)
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    model = DDP(routed_model())
    optimizer = torch.optim.AdamW(model.parameters())
    scaler = torch.amp.GradScaler("cpu", 4.0)
    watch = None
    if how == "watched":
        watch = sys.modules["gradwatch"].Watch(model, optimizer, scaler=scaler, every=EVERY)
    norms = []
    for step in range(4):
        loss = loss_of(model, large_batch(step))
        scaler.scale(loss).backward()
        if watch:
            norms.append(float(watch.step(loss).grad_norm))
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    if watch:
        watch.checkpoint(__file__)
        watch.close()
    weights = [float(each.detach().double().sum()) for each in model.parameters()]
    return {"weights": weights, "norms": norms, "said": said}


how = sys.argv[1]
print(json.dumps({"": in_child(train, "", "bare"), "none": in_child(train, "", how)}), flush=True)
for name in in_child(names):
    print(json.dumps({name: in_child(train, name, how)}), flush=True)
