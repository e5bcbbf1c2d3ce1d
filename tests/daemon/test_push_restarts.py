"""A webhook gets each incident once, however the daemon ends and starts."""

import contextlib
import shutil
import signal
import sqlite3

import pytest

from harness import ROOT, eventually, wire
from harness.daemon import Daemon
from harness.monitoring import Receiver

OVERFLOW = [wire.step(0), wire.step(1, bad=True)]


@pytest.fixture
def hook(stopped_daemon):
    with Receiver() as receiver:
        stopped_daemon.flags = ("--webhook", receiver.url)
        yield receiver
        stopped_daemon.stop()


def jobs_posted(daemon, hook):
    """Posts keep their order, so one more shows that no other is on its way."""
    hook.statuses.clear()
    wire.report(daemon.address, OVERFLOW, job=b"last")
    eventually(lambda: hook.posts and hook.posts[-1]["job"] == "last")
    return [post["job"] for post in hook.posts[:-1]]


@pytest.mark.parametrize("minutes_down", [0, 60])
def test_an_incident_just_before_a_kill_is_posted_after_it(stopped_daemon, hook, minutes_down):
    daemon = stopped_daemon.start()
    hook.statuses += [503] * 1000  # Should this machine be slow to kill.
    wire.report(daemon.address, OVERFLOW)
    daemon.stop(signal.SIGKILL)
    with contextlib.closing(sqlite3.connect(daemon.data / "gradwatch.db")) as store, store:
        store.execute("UPDATE attempts SET updated = updated - ?", [60 * minutes_down])
    hook.statuses.clear()
    daemon.start()
    eventually(lambda: daemon.metric("pushes_total") == 1)
    (incident,) = daemon.incidents()
    assert {key: hook.posts[0][key] for key in incident} == incident
    daemon.stop(signal.SIGKILL)
    assert jobs_posted(daemon.start(), hook) == ["job"]


def test_an_open_incident_is_posted_again_only_when_it_escalates(stopped_daemon, hook):
    daemon = stopped_daemon
    for number, posts in enumerate([1, 1, 2, 2]):  # The third such step makes it critical.
        with wire.Stream(daemon.start().address) as stream:
            goodbye = {"goodbye": {}} if number == 3 else {}
            steps = [wire.step(0)] * (number == 0) + [wire.step(number + 1, norm=1e5)]
            stream.send(hello=wire.hello(), steps=steps, **goodbye)
            wire.report(daemon.address, OVERFLOW, job=b"after %d" % number)
            eventually(lambda n=number: any(post["job"] == f"after {n}" for post in hook.posts))
            told = sum(post["job"] == "job" for post in hook.posts)
            assert told == posts
            eventually(lambda n=number: daemon.metric("pushes_total") == 2 - n % 2)
            daemon.stop(signal.SIGKILL)
    told = [post for post in hook.posts if post["job"] == "job"]
    assert [post["severity"] for post in told] == ["warning", "critical"]


def test_each_webhook_is_owed_only_what_it_missed(folder):
    with Receiver() as up, Receiver([503] * 1000) as down, Receiver([400]) as rejecting:
        hooks = (up, down, rejecting)
        with Daemon(folder, *(f"--webhook={each.url}" for each in hooks)) as daemon:
            wire.report(daemon.address, OVERFLOW)
            eventually(
                lambda: daemon.metric("pushes_total") and daemon.metric("pushes_dropped_total")
            )
            daemon.stop(signal.SIGKILL)
            down.statuses.clear()
            daemon.start()
            assert [jobs_posted(daemon, each) for each in hooks] == [["job"], ["job"], []]


def test_what_happened_without_the_webhook_is_not_posted(stopped_daemon, hook):
    stopped_daemon.start().stop()
    with Daemon(stopped_daemon.data.parent) as without:
        wire.report(without.address, OVERFLOW)
    stopped_daemon.start().stop()
    assert jobs_posted(stopped_daemon.start(), hook) == []


def test_a_damaged_record_of_posts_repeats_none(stopped_daemon, hook):
    with stopped_daemon as daemon:
        wire.report(daemon.address, OVERFLOW)
    (daemon.data / "webhooks.posted").write_bytes(b"\xff" * 100)
    assert jobs_posted(daemon.start(), hook) == ["job"]


def test_the_incidents_of_an_earlier_release_are_not_posted(stopped_daemon, hook):
    daemon = stopped_daemon
    shutil.copytree(ROOT / "tests/fixtures/v1/data", daemon.data)
    assert daemon.incidents("critical")
    # As if that release had raised them just now.
    with contextlib.closing(sqlite3.connect(daemon.data / "gradwatch.db")) as store, store:
        store.execute("UPDATE attempts SET updated = unixepoch()")
        store.execute("UPDATE incidents SET data = json_set(data, '$.time', unixepoch())")
    daemon.start().stop()
    assert jobs_posted(daemon.start(), hook) == []
