"""The job hears of its incidents, and acts only if asked."""

import json
import math
import sys
import threading
import time

import pytest
import torch
from torch import nn

import gradwatch
from harness import eventually
from harness.daemon import Daemon, refusal
from harness.daemon import gradwatch as command
from harness.models import Model, at, batch, break_forward, loss_of, train
from harness.ranks import Ranks, run_ranks


def go(steps, bad_step=None, saves=(), source=None, **options):
    """Returns the closed Watch. `saves` has a path for some steps."""
    model = Model(depth=1)
    if source:
        model.load_state_dict(torch.load(source))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with gradwatch.Watch(model, optimizer, **options) as watch:
        for step in steps:
            fault = at(bad_step, break_forward, model.blocks[0].up)
            train(model, optimizer, watch, range(step, step + 1), fault=fault)
            if step in saves:
                torch.save(model.state_dict(), saves[step])
                watch.checkpoint(saves[step])
    return watch


def test_the_callback_runs_once_with_what_the_command_prints(daemon):
    heard, before = [], time.time()
    watch = go(range(50), 5, on_incident=heard.append)
    (incident,) = heard
    stored = daemon.incidents()[0]
    assert incident.keys() == stored.keys() and incident.origin == stored["origin"]
    assert (incident.id, incident.first_step) == (stored["id"], 5) and watch.incidents[
        0
    ].id == incident.id
    assert before < stored["time"] <= stored["raised_time"] <= stored["last_time"] < time.time()
    when = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(stored["time"]))
    assert all(when in daemon.run(view) for view in ("incidents", "explain", "report"))


@pytest.mark.parametrize("fault", ["raises", "exits", "hangs"])
def test_a_broken_callback_does_not_stop_training(daemon, caplog, monkeypatch, fault):
    monkeypatch.setattr("gradwatch._rank.actions._PATIENCE", 0.1)
    release = threading.Event()
    callback = {"raises": lambda _: 1 / 0, "exits": sys.exit, "hangs": lambda _: release.wait()}
    go(range(50), 5, on_incident=callback[fault])
    release.set()
    assert len(daemon.steps()) == 50 and caplog.text.count("on_incident") == 1


def test_close_waits_for_a_callback_that_a_step_has_given_up_on(daemon, monkeypatch):
    monkeypatch.setattr("gradwatch._rank.actions._PATIENCE", 2)
    paged = []
    go(range(50), 5, on_incident=lambda incident: (time.sleep(3), paged.append(incident.kind)))
    assert paged[:1] == ["overflow"]


def until_stopped(rank, addresses, stop_on):
    """Only rank 1's daemon is alive, and sees the loss jump."""
    model = Model(depth=1)
    with gradwatch.Watch(model, address=addresses[rank], stop_on=stop_on) as watch:
        for step in range(100_000 if stop_on else 400):
            if watch.step(1 + step % 7 / 100 + 9 * (step >= 200), step).stop:
                return step
    return None


def test_what_one_daemon_says_stops_all_ranks_at_one_step(daemon, folder):
    addresses = f"unix:{folder}/dead", daemon.address
    with Ranks(until_stopped, 2, addresses, "critical") as ranks:
        first, second = ranks.results()
    assert first == second >= daemon.incidents("critical")[0]["raised_step"]
    assert run_ranks(until_stopped, 2, [daemon.address] * 2, None) == [None, None]


@pytest.mark.parametrize(
    ("stop_on", "guarded", "stops"),
    [(None, False, False), ("critical", False, True), ("critical", True, False)],
)
def test_with_no_daemon_only_an_applied_overflow_stops(stop_on, guarded, stops):
    model = Model(depth=1)
    with gradwatch.Watch(model, torch.optim.SGD(model.parameters()), stop_on=stop_on) as watch:
        end = gradwatch.Guard(watch).step if guarded else watch.step
        loss_of(model, batch(0)).backward()
        assert not end().stop
        (loss_of(model, batch(1)) * math.nan).backward()
        flag = end().stop
    assert (flag.shape, flag.dtype, bool(flag)) == ((), torch.bool, stops)


def test_the_checkpoint_is_the_newest_that_is_safe_and_still_there(daemon, folder):
    paths = {step: folder / f"it's $(step) {step}\x1b" for step in (10, 20, 30)}
    go(range(1, 36), 25, paths)
    assert daemon.run("checkpoint") == f"{paths[20]}\n"
    assert daemon.incidents()[0]["checkpoint"] == str(paths[20])
    eventually(lambda: daemon.metric("safe_checkpoint_step") == 20)
    assert "\x1b" not in daemon.get("/metrics")
    paths[20].unlink()
    assert daemon.run("checkpoint") == f"{paths[10]}\n"
    explained = daemon.run("explain")
    assert (
        "(step 10)" in explained
        and "(step 20) has been deleted" in explained
        and "\x1b" not in explained
    )
    paths[10].unlink()
    assert "is still there" in refusal("checkpoint", "--data", daemon.data)


def test_a_checkpoint_that_was_saved_over_or_given_up_is_not_named(daemon, folder):
    last, other = folder / "last", folder / "other"
    (folder / "link").symlink_to(folder)
    go(range(1, 36), 25, {10: other, 20: last, 30: folder / "link/last"})
    assert daemon.run("checkpoint") == f"{other}\n"

    go(range(11, 30), None, {25: last}, other)
    assert daemon.run("checkpoint") == f"{last}\n"
    go(range(11, 15), 13, source=other)  # From step 10 again, so step 25 is not in its past.
    assert daemon.run("checkpoint") == f"{other}\n"
    daemon.stop()
    daemon.start()
    latest = daemon.steps()[-1]["attempt"]
    eventually(lambda: daemon.metric("safe_checkpoint_step", attempt=latest) == 10)

    go(range(3))  # A new run under the old name.
    assert "no checkpoint that is safe" in refusal("checkpoint", "--data", daemon.data)


def test_files_that_look_alike_before_and_after_the_harm_are_not_named(daemon, folder):
    model = Model(depth=1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with gradwatch.Watch(model, optimizer) as watch:
        for steps in (range(5), range(5, 10)):
            train(model, optimizer, watch, steps, fault=at(7, break_forward, model.blocks[0].up))
            (folder / "last").write_text("The samples of a large file may not have changed.")
            watch.checkpoint(folder / "last")
    assert "no checkpoint that is safe" in refusal("checkpoint", "--data", daemon.data)


def test_notes_name_the_sample_and_stay_within_their_limit(daemon):
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 1))
    with gradwatch.Watch(model) as watch:
        watch.note(shard="a\x1b[2Jb", long="x" * 5000)
        for part in range(3):
            x = torch.ones(500, 3)
            x[412, 1] = math.inf if part == 1 else 1
            watch.note(id=torch.arange(500) + 500 * part)
            model(x).sum().backward()
        watch.step()
    origin = daemon.incidents()[0]["origin"]
    assert (origin["micro_batch"], origin["sample"]) == (1, 412)
    assert origin["notes"].startswith("id=912; ") and len(origin["notes"]) <= 1024
    assert "shard=a\\x1b[2Jb" in daemon.run("explain")


def test_the_row_is_a_sample_where_positions_are_folded_into_it(daemon):
    model = nn.Sequential(nn.Flatten(0, 1), nn.Linear(2, 2), nn.Linear(2, 1))
    model[1].register_forward_hook(lambda _, args, y: y.index_fill(0, torch.tensor(7), math.nan))
    with gradwatch.Watch(model) as watch:
        watch.note(id=list("abcd"))
        watch.step(model(torch.ones(4, 3, 2)).sum())
    origin = daemon.incidents()[0]["origin"]
    assert (origin["sample"], origin["notes"]) == (2, "id=c")


def test_a_capture_costs_nothing_when_all_is_well_and_one_line_when_it_fails(
    daemon, folder, caplog
):
    go(range(30), capture=folder / "captures")
    assert not (folder / "captures").exists() and not caplog.text
    go(range(30), 5, capture=daemon.log / "not a folder")
    (line,) = caplog.text.splitlines()
    assert "capture saves nothing" in line
    with pytest.raises(ValueError, match="not a gradwatch capture"):
        gradwatch.load_capture(daemon.log)


NEVER_ENDS = """
import sys, time, torch, gradwatch
model = torch.nn.Linear(2, 1)
watch = gradwatch.Watch(model, torch.optim.SGD(model.parameters()), job="$(touch injected)")
for step in range(int(sys.argv[1])):
    model(torch.full((1, 2), float("nan") if step == 5 else 1.0)).sum().backward()
    watch.step()
    time.sleep(0.01)
"""


def test_run_stops_any_script_and_all_that_it_started(folder):
    (folder / "job.py").write_text(NEVER_ENDS)
    script = f"{sys.executable} job.py 100000; touch went-on"
    flags = "--data", folder / "data", "--http", "127.0.0.1:0"
    stop = "--stop-on", "critical", "--stop-status", 7, "--on-incident", "tee 'told me'"
    done = command("run", *flags, *stop, "--", "sh", "-c", script, check=False, cwd=folder)
    assert done.returncode == 7 and "stopped, with status 7, for overflow" in done.stderr
    assert json.loads((folder / "told me").read_text())["job"] == "$(touch injected)"
    assert not (folder / "injected").exists() and not (folder / "went-on").exists()
    kinds = {each["kind"] for each in json.loads(command("incidents", *flags[:2], "--json").stdout)}
    assert kinds == {"overflow"}
    command("run", *flags, "--", sys.executable, "job.py", 30, cwd=folder)
    assert command("run", *flags, *stop, "--", "sh", "-c", "exit 3", check=False).returncode == 3


@pytest.mark.parametrize(
    ("hook", "words"),
    [("false", "exited with status 1"), ("head -c 200000 /dev/urandom", "--on-incident: ")],
)
def test_a_hook_that_fails_or_floods_is_reported(folder, hook, words):
    with Daemon(folder, "--on-incident", hook) as daemon:
        go(range(10), 5)
        eventually(lambda: words in daemon.log.read_text())
    assert daemon.log.stat().st_size < 20_000 and len(daemon.steps()) == 10


@pytest.mark.parametrize(
    ("hook", "words"),
    [("echo a | cat", "no shell"), ("echo $(id)", "no shell"), ("no-such", "no program")],
)
def test_a_hook_that_cannot_work_is_refused_at_the_start(hook, words):
    assert words in refusal("run", "--on-incident", hook, "--", "true")


@pytest.mark.parametrize(
    "option", [{"stop_on": "yes"}, {"on_incident": "page.sh"}, {"capture": True}]
)
def test_a_wrong_option_is_named(option):
    with pytest.raises((TypeError, ValueError), match=next(iter(option))):
        gradwatch.Watch(Model(), **option)
