"""Random scripts on two ranks, in which one rank alone logs, clips, saves, skips or raises.

    uneven_loops.py bare|watched|attached FOLDER FIRST END

Each rank is a fork, and in every eighth loop it ends just as a script does.
It prints a line of JSON for each seed.
"""

import atexit
import contextlib
import dataclasses
import gc
import hashlib
import io
import json
import math
import os
import random
import signal
import sys
import threading
import traceback
from pathlib import Path

import torch
import torch._dynamo
import torch.distributed as dist
from torch import nn
from torch.nn.utils import clip_grad_norm_

import gradwatch
from harness.models import Model, batch, loss_of
from harness.oracle import total_norm

CALLS = ("log", "clip", "clamp", "save", "skip", "clear", "evaluate", "summary", "pause", "note")
ENDINGS = {
    "raise": lambda: 1 / 0,
    "exit": lambda: sys.exit(3),
    "interrupt": lambda: signal.raise_signal(signal.SIGINT),
}
PATIENCE = 60  # Seconds, after which a rank is taken to hang.


@dataclasses.dataclass(frozen=True)
class Plan:
    how: str
    steps: int
    micro_batches: int
    syncs_each: bool
    scaled: bool
    clips: bool
    options: dict
    calls: dict  # By step and rank.
    ending: tuple | None  # Its step, rank, moment and kind.

    @staticmethod
    def draw(seed):
        r = random.Random(seed)
        steps = r.randint(3, 8)
        moment = r.choice(("forward", "backward", "reading", "update"))
        ending = r.randrange(steps), r.randrange(2), moment, r.choice(list(ENDINGS))
        return Plan(
            how=r.choice(("watched", "attached")),
            steps=steps,
            micro_batches=r.randint(1, 3),
            syncs_each=r.random() < 0.3,
            scaled=r.random() < 0.3,
            clips=r.random() < 0.5,
            options=r.choice(({}, {}, {"stop_on": "critical"}, {"activations": "all"})),
            calls={(r.randrange(steps), r.randrange(2)): r.choice(CALLS) for _ in range(steps)},
            ending=r.choice((None, None, ending)),
        )


def call_alone(call, model, watch):
    parameters = list(model.parameters())
    if call in ("log", "clip"):
        clip_grad_norm_(parameters, math.inf if call == "log" else 0.01)
    elif call == "clamp":
        parameters[0].grad.data.clamp_(-0.01, 0.01)
    elif call == "clear":
        model.zero_grad()
    elif call in ("evaluate", "summary"):
        with torch.set_grad_enabled(call == "summary"):
            model.module(batch(0))
    elif call == "save":
        torch.save(model.state_dict(), io.BytesIO())
        if watch:
            watch.checkpoint(__file__)
    elif watch and call == "note":
        watch.note(incidents=len(watch.incidents))
    elif watch and call == "pause":
        with watch.paused():
            pass


def train(plan, rank, how, place):
    dist.init_process_group("gloo", f"file://{place}.store", rank=rank, world_size=2)
    model = nn.parallel.DistributedDataParallel(Model(depth=2))
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.5)
    scaler = torch.amp.GradScaler("cpu", 64.0, enabled=plan.scaled)
    watch = how == "watched" and gradwatch.Watch(model, optimizer, scaler=scaler, **plan.options)

    def may_end(moment):
        if plan.ending and plan.ending[:3] == (step, rank, moment):
            ENDINGS[plan.ending[3]]()

    for step in range(plan.steps):
        may_end("forward")
        for part in range(plan.micro_batches):
            syncs = plan.syncs_each or part == plan.micro_batches - 1
            with contextlib.nullcontext() if syncs else model.no_sync():
                loss = loss_of(model, batch(3 * step + part, rank))
                may_end("backward")
                scaler.scale(loss).backward()
        may_end("reading")
        norm = total_norm(each.grad for each in model.parameters()) / scaler.get_scale()
        if watch:
            watch.step(loss)
        scaler.unscale_(optimizer)
        call_alone(call := plan.calls.get((step, rank)), model, watch)
        if plan.clips:
            clip_grad_norm_(model.parameters(), 0.5)
        may_end("update")
        if call != "skip":
            scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        weights = nn.utils.parameters_to_vector(model.parameters()).detach().tolist()
        with open(f"{place}.{rank}", "a") as file:
            print(json.dumps([hashlib.sha1(repr(weights).encode()).hexdigest(), norm]), file=file)
    dist.barrier()
    dist.destroy_process_group()


def quickly(*arguments):
    """With a script's exit handlers and status. To take the interpreter apart takes a second."""
    status = 0
    try:
        train(*arguments)
    except BaseException as error:  # noqa: BLE001
        sys.last_value, status = error, getattr(error, "code", 1)
        traceback.print_exc()
    threading._shutdown()
    atexit._run_exitfuncs()
    os._exit(status)


def main(how, folder, first, end):
    gc.freeze()  # The ranks then end sooner.
    for seed in range(int(first), int(end)):
        plan, place, children = Plan.draw(seed), Path(folder, f"{how}-{seed}"), []
        if how not in ("bare", plan.how):
            continue
        os.environ.update(GRADWATCH_JOB=f"loop-{seed}", GRADWATCH_OPTIONS=json.dumps(plan.options))
        for rank in range(2):
            Path(f"{place}.{rank}").touch()
            children.append(os.fork())
            if children[-1] == 0:
                os.dup2(os.open(f"{place}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
                signal.signal(signal.SIGINT, signal.default_int_handler)
                signal.alarm(PATIENCE)
                return (train if seed % 8 == 0 else quickly)(plan, rank, how, place)
        statuses = [os.waitstatus_to_exitcode(os.waitpid(each, 0)[1]) for each in children]
        texts = (Path(f"{place}.{rank}").read_text() for rank in range(2))
        steps = [list(map(json.loads, text.splitlines())) for text in texts]
        print(json.dumps({"seed": seed, "statuses": statuses, "steps": steps}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
