"""Prints the waits and the peak memory of each way to train on the stand-in, as JSON."""

import gc
import json

import torch
from torch import nn

import gradwatch
from gradwatch._torch.attach import imports
from harness.models import large_batch, loss_of, routed_model
from harness.stand_in import DEVICE, take_peak, waits

WARM_UP, STEPS = 2, 125  # Everything is sampled at least once after the warm-up.


def train(how):
    model = routed_model().to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
    tokens = large_batch(0).repeat(8, 1).to(DEVICE)
    options = {"log": lambda *_: None} if how == "logged" else {}
    watch = how not in ("bare", "attached") and gradwatch.Watch(
        model, optimizer, job=how, **options
    )
    for step in range(STEPS):
        if step == WARM_UP:
            waits.clear()
            take_peak()
        loss = loss_of(model, tokens)
        loss.backward()
        if watch:
            result = watch.step(loss)
            how == "curious" and bool(result.overflow)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    found = {"waits": list(waits), "peak": take_peak()}
    if how == "rerun":
        loss_of(model, tokens).backward()
        watch.step()
        watch.rerun(lambda: loss_of(model, tokens).backward())
        found["peak"] = take_peak()
    if watch:
        watch.close()
    return found


results = {}
for how in ("bare", "watched", "logged", "curious", "rerun", "attached"):
    if how == "attached":
        imports.patch(torch)
    gc.collect()
    results[how] = train(how)
print(json.dumps(results))
