"""A line of attempts holds through retention, and across nodes whose clocks differ."""

import contextlib
import shutil
import sqlite3

import pytest
import torch

import gradwatch
from harness import eventually, wire
from harness.daemon import Daemon
from harness.daemon import gradwatch as command
from harness.models import Model, at, break_forward, train


def attempt(daemon, steps, source=None, saves=(), bad_step=None):
    model = Model(depth=1)
    if source:
        model.load_state_dict(torch.load(source))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with gradwatch.Watch(model, optimizer, address=daemon.address) as watch:
        for step in steps:
            fault = at(bad_step, break_forward, model.blocks[0].up)
            train(model, optimizer, watch, range(step, step + 1), fault=fault)
            if step in saves:
                torch.save(model.state_dict(), saves[step])
                watch.checkpoint(saves[step])


def test_retention_does_not_change_which_checkpoint_is_named(folder):
    good, bad = folder / "good", folder / "bad"
    with Daemon(folder, "--max-size", "1MB") as daemon:
        attempt(daemon, range(30), saves={10: good, 20: bad}, bad_step=15)
        attempt(daemon, range(21, 25), source=bad)
        for job in range(6):
            steps = [wire.step(number, loss=1 + number % 7 / 100) for number in range(9000)]
            wire.report(daemon.address, steps, job=b"other%d" % job)
        assert len(daemon.steps("--job", "job")) < 34
        assert daemon.run("checkpoint", "--job", "job") == f"{good}\n"
        attempt(daemon, range(11, 14), source=good)
        assert daemon.run("checkpoint", "--job", "job") == f"{good}\n"


def test_the_heir_is_the_latest_attempt_though_its_nodes_clock_is_behind(folder):
    with Daemon(folder / "a") as first, Daemon(folder / "b") as second:
        attempt(first, range(30), saves={10: folder / "10", 20: folder / "given up"})
        attempt(second, range(11, 18), source=folder / "10", saves={15: folder / "15"})
    with contextlib.closing(sqlite3.connect(second.data / "gradwatch.db")) as store, store:
        store.execute("UPDATE attempts SET started = started - 9000, updated = updated - 9000")
    named = command("checkpoint", "--data", first.data, "--data", second.data).stdout
    assert named == f"{folder}/15\n"


@pytest.mark.parametrize("source", ["10", "20"], ids=["from a safe save", "from a harmed one"])
def test_a_daemon_on_a_new_node_has_the_line_from_the_archive(folder, monkeypatch, source):
    monkeypatch.setenv("GRADWATCH_ARCHIVE", str(folder / "archive"))
    with Daemon(folder / "a") as first:
        attempt(first, range(30), saves={10: folder / "10", 20: folder / "20"}, bad_step=15)
    shutil.rmtree(first.data)
    with Daemon(folder / "b") as second:
        attempt(second, range(int(source) + 1, 25), source=folder / source, bad_step=23)
        # This daemon's own word, as in its alerts.
        eventually(lambda: second.metric("safe_checkpoint_step", path=folder / "10") == 10)
    assert command("checkpoint").stdout == f"{folder}/10\n"
