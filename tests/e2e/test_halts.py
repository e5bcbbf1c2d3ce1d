"""Ranks that hang or die."""

import os
import signal
import time

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel as DDP

import gradwatch
from harness import eventually
from harness.models import Model, batch, loss_of, place, train
from harness.ranks import Ranks, run_ranks


@pytest.fixture
def impatient(stopped_daemon):
    stopped_daemon.flags = ("--stall-after", "1.5s")
    return stopped_daemon.start()


def hanging(rank, how):
    model = DDP(Model())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    watch = gradwatch.Watch(model, optimizer)
    train(model, optimizer, watch, 6, rank)
    if (rank, how) == (1, "sleeps"):
        time.sleep(100)
    loss = loss_of(model, batch(6, rank))
    if (rank, how) != (1, "skips backward"):
        loss.backward()
    watch.step(loss, 6)


@pytest.mark.parametrize(("how", "phase"), [("sleeps", "forward"), ("skips backward", "backward")])
def test_a_stall_names_the_rank_that_the_others_wait_for(impatient, how, phase):
    with Ranks(hanging, 2, how):
        eventually(
            lambda: impatient.metric("incident_active", kind="stall", severity="critical"), 90
        )
        (incident,) = [each for each in impatient.incidents() if each["open"]]
        assert impatient.metric("verdict", verdict="stalled") == 1
    assert place(incident) == (6, 1, phase, None)
    assert incident["last_clean_step"] == 5


def pausing(rank):
    model = DDP(Model())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with gradwatch.Watch(model, optimizer) as watch:
        train(model, optimizer, watch, 3, rank)
        deadline = time.monotonic() + 3
        while rank == 0 and time.monotonic() < deadline:
            with torch.no_grad():
                model.module(batch(0))
        train(model, optimizer, watch, range(3, 6), rank)
        time.sleep(3 if rank == 0 else 0)
        train(model, optimizer, watch, range(6, 9), rank)


def test_evaluation_is_progress_and_a_checkpoint_pause_does_not_page(impatient):
    run_ranks(pausing, 2)
    (incident,) = impatient.incidents()
    assert (incident["kind"], incident["severity"], incident["open"]) == ("stall", "warning", False)
    assert place(incident)[:2] == (6, 0)
    assert impatient.metric("verdict", verdict="finished") == 1


def compiling(rank):
    def slowly(graph, inputs):
        time.sleep(4)
        return graph

    torch.compile(torch.sin, backend="eager")(torch.ones(1))  # Its imports take seconds.
    model = Model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with gradwatch.Watch(model, optimizer) as watch:
        train(model, optimizer, watch, 3)
        torch.compile(lambda x: x + 1, backend=slowly)(torch.ones(1))
        train(model, optimizer, watch, range(3, 6))


def test_a_compilation_is_no_stall(impatient):
    run_ranks(compiling, 1)
    assert len(impatient.steps()) == 6 and impatient.incidents() == []


@pytest.mark.parametrize(("killed", "severity"), [([1], "critical"), ([0, 1], "warning")])
def test_killed_ranks_are_one_incident_and_their_last_steps_remain(daemon, killed, severity):
    with Ranks(hanging, 2, "sleeps") as ranks:
        eventually(lambda: daemon.metric("steps_total") == 6, 90)
        for rank in killed:
            os.kill(ranks.processes[rank].pid, signal.SIGKILL)
        if killed == [1]:
            time.sleep(1)  # As a launcher stops the rest.
    (incident,) = eventually(daemon.incidents)
    assert (incident["kind"], incident["severity"]) == ("rank_lost", severity)
    assert incident["origin"]["ranks"] == killed
    daemon.stop()
    assert "grad at step 5 on rank 1" in daemon.run("show", "--rank", "1")
