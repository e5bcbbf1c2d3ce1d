"""Alerts that leave the daemon without a scrape."""

import base64
import signal
import socket
import subprocess
import time

import pytest

from harness import eventually, monitoring, wire
from harness.daemon import Daemon
from harness.monitoring import Receiver

OVERFLOW = [wire.step(0), wire.step(1, bad=True)]


def test_a_server_that_asks_for_a_pause_gets_it(folder):
    with Receiver([429]) as receiver, Daemon(folder, "--webhook", receiver.url) as daemon:
        receiver.retry_after, began = "2", time.time()
        wire.report(daemon.address, OVERFLOW)
        ((arrived, _),) = eventually(lambda: receiver.timed("/"))
    assert arrived - began > 2 and len(receiver.requests) == 2


def test_a_webhook_gets_each_incident_once_and_in_order_however_often_it_fails(folder):
    with Receiver([503, 429, 500]) as receiver:
        url = receiver.url.replace("//", "//me:pw@") + "/hook/s3cret?x=1"
        with Daemon(folder, "--webhook", url) as daemon:
            # Both are over before the daemon sees their end, as in a backlog.
            steps = [wire.step(n, bad=True if n in (5, 40) else None) for n in range(60)]
            wire.report(daemon.address, steps, job=b"<!channel>")
            eventually(lambda: daemon.metric("pushes_total") == 2)
            assert daemon.metric("push_failures_total") == 3
        texts = [post.pop("text") for post in receiver.posts]
        for post in receiver.posts:
            assert post.pop("details").startswith(f"gradwatch explain {post['id']} --data ")
            assert post.pop("link").startswith(f"http://{daemon.http}/?job=%3C%21channel%3E&")
        assert receiver.posts == daemon.incidents()
        assert texts[0].startswith("CRITICAL overflow in &lt;!channel&gt; at step 5. Began: rank 0")
        assert set(receiver.requests) == {("/hook/s3cret?x=1", "Basic bWU6cHc=")}
    log = daemon.log.read_text()
    assert log.count("cannot push") == 1 and "s3cret" not in log and "pw" not in log


@pytest.mark.parametrize("written", ["p@s:s", "p%40s%3As"])
def test_a_password_with_special_characters(folder, written):
    with Receiver() as receiver:
        with Daemon(folder, "--webhook", receiver.url.replace("//", f"//me:{written}@")) as daemon:
            wire.report(daemon.address, OVERFLOW)
            eventually(lambda: receiver.posts)
        assert receiver.requests == [("/", "Basic " + base64.b64encode(b"me:p@s:s").decode())]


def test_a_post_that_is_rejected_is_counted_and_does_not_block_the_next(folder):
    with Receiver([400]) as receiver, Daemon(folder, "--webhook", receiver.url) as daemon:
        wire.report(daemon.address, OVERFLOW, job=b"first")
        eventually(lambda: daemon.metric("pushes_dropped_total") == 1)
        wire.report(daemon.address, OVERFLOW, job=b"second")
        assert [post["job"] for post in eventually(lambda: receiver.posts)] == ["second"]


def test_a_receiver_that_hangs_holds_up_neither_the_others_nor_the_end(folder):
    with socket.create_server(("127.0.0.1", 0)) as hanging, Receiver() as receiver:
        stuck = f"http://127.0.0.1:{hanging.getsockname()[1]}"
        with Daemon(folder, "--webhook", stuck, "--webhook", receiver.url) as daemon:
            wire.report(daemon.address, OVERFLOW)
            eventually(lambda: receiver.posts)
    assert f"alerts not delivered to {stuck}" in daemon.log.read_text()


def test_every_alertmanager_gets_warnings_but_no_info(folder):
    with Receiver() as first, Receiver([502]) as second:
        flags = ["--alertmanager", first.url, "--alertmanager", second.url + "/prefix/"]
        with Daemon(folder, *flags) as daemon:
            skipped = wire.step(0, bad=True) + wire.Step(guarded=True).SerializeToString()
            wire.report(daemon.address, [skipped], job=b"scaled")
            wire.report(daemon.address, [wire.step(0), wire.step(1, norm=1e5)])
            eventually(lambda: first.posts and second.posts)
            assert [each["job"] for each in daemon.incidents("info")] == ["scaled"]
        assert second.requests[0][0] == "/prefix/api/v2/alerts"
        labels = {"training_job": "job", "kind": "grad_spike", "severity": "warning"}
        labels["attempt"] = "first"
        for (alert,) in first.posts + second.posts:
            assert alert["labels"] == {"alertname": "GradwatchGradSpike", **labels}


@monitoring.needs_monitoring
@pytest.mark.parametrize("first", ["trainer", "daemon"])
def test_a_daemon_that_is_stopped_as_its_trainer_dies_still_pages(folder, first):
    with Receiver() as receiver, monitoring.alertmanager(folder, receiver) as manager:
        daemon = Daemon(folder, "--alertmanager", f"http://{manager}")
        with daemon, wire.Stream(daemon.address) as trainer:
            trainer.send(hello=wire.hello(), steps=OVERFLOW)
            if first == "daemon":
                daemon.process.send_signal(signal.SIGTERM)
                time.sleep(0.2)
            trainer.close()
        (notification,) = eventually(lambda: receiver.posts, 60)
    assert sorted(alert["annotations"]["summary"] for alert in notification["alerts"]) == [
        "overflow in job at step 1, rank 0 on host0, backward, blocks.3",
        "rank_lost in job at step 2, rank 0 on host0",
    ]


@pytest.mark.parametrize("until", ["a scrape", "Ctrl-C"])
def test_it_lingers(folder, until):
    with Daemon(folder, "--linger", "1h") as daemon:
        wire.report(daemon.address, OVERFLOW)
        daemon.process.send_signal(signal.SIGTERM)
        eventually(lambda: not (folder / "socket").exists())
        daemon.process.send_signal(signal.SIGTERM)
        with pytest.raises(subprocess.TimeoutExpired):
            daemon.process.wait(1)
        if until == "a scrape":
            assert daemon.metric("overflow_steps_total") == 1
        else:
            daemon.process.send_signal(signal.SIGINT)
        assert daemon.process.wait(30) == 0
