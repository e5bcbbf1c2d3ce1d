"""Whatever the daemon does, training is the same, and what could be kept is delivered."""

import os
import random
import signal
import time
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import gradwatch
from harness import eventually
from harness.models import Model, batch, loss_of, place
from harness.ranks import Ranks, run_ranks

STEPS = 40


def pause_at(folder, point, rank):
    """Lets the test act on the daemon between two steps."""
    (folder / f"reached-{point}-{rank}").touch()
    eventually((folder / f"resume-{point}").exists, 120)


def resume_after(action, folder, point, size):
    eventually(lambda: len(list(folder.glob(f"reached-{point}-*"))) == size, 120)
    action()
    (folder / f"resume-{point}").touch()


def training(rank, folder):
    inner = Model()
    inner.norm = nn.Sequential(inner.norm, nn.Dropout(0.2))
    random.seed(rank)
    model = DDP(inner)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    watch = gradwatch.Watch(model, optimizer) if folder else None
    for step in range(STEPS):
        if folder and step in (10, 30):
            pause_at(folder, step, rank)
        loss = loss_of(model, batch(step, rank))
        loss.backward()
        if watch:
            watch.step(loss)
        optimizer.step()
        optimizer.zero_grad()
    if watch:
        watch.close()
    weights = torch.cat([p.detach().flatten() for p in model.parameters()])
    return weights.numpy().tobytes(), torch.get_rng_state().tolist(), random.getstate()


@pytest.mark.parametrize("outage", ["absent", "paused", "killed", "restarted", "late"])
def test_training_is_bit_identical_with_one_log_line(stopped_daemon, folder, outage):
    daemon = stopped_daemon
    if outage not in ("absent", "late"):
        daemon.start()
    with Ranks(training, 2, folder) as ranks:

        def first():
            if daemon.process:
                eventually(lambda: daemon.metric("steps_total") == 10)
            if outage == "paused":
                daemon.process.send_signal(signal.SIGSTOP)
            else:
                daemon.stop(signal.SIGKILL)
                eventually(lambda: ranks.messages(0) and ranks.messages(1))

        resume_after(first, folder, 10, 2)
        returns = outage in ("restarted", "late")
        resume_after(daemon.start if returns else lambda: None, folder, 30, 2)
        watched = ranks.results()
        for rank in range(2):
            (line,) = ranks.log(rank).splitlines()
            assert daemon.address in line and "Training is not affected" in line
    assert watched == run_ranks(training, 2, None)
    if returns:
        assert [row["step"] for row in daemon.steps()] == list(range(STEPS))
        assert daemon.metric("steps_total") == STEPS
        assert daemon.metric("records_dropped_total") == 0


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def long_outage(rank, folder):
    model = nn.ParameterList(nn.Parameter(torch.ones(2)) for _ in range(1000))
    for parameter in model:
        parameter.grad = torch.ones(2)
    memory = []
    with gradwatch.Watch(model) as watch:
        for step in range(3000):
            model[7].grad[0] = torch.nan if step == 20 else 1
            time.sleep(1 if step == 2999 else 0)  # So that the last step is sure of its place.
            watch.step(step=step)
            if step % 10 == 0:
                time.sleep(0.002)
            if step in (1000, 2999):
                memory.append(resident_bytes())
        pause_at(folder, "end", rank)
    return memory


def test_a_long_outage_has_flat_memory_counts_its_drops_and_keeps_the_fault(stopped_daemon, folder):
    daemon = stopped_daemon

    def deliver():
        daemon.start()
        eventually(lambda: daemon.metric("step") == 2999)

    with Ranks(long_outage, 1, folder) as ranks:
        resume_after(deliver, folder, "end", 1)
        ((early, late),) = ranks.results()
    # The 2,000 steps between are 80 MiB of records. The frames that await the sender may vary.
    assert late - early < 20 << 20
    dropped = daemon.metric("records_dropped_total")
    assert dropped > 2000
    assert dropped + daemon.metric("steps_total") == 3000
    assert place(daemon.overflows()[0]) == (20, 0, "backward", "7")
