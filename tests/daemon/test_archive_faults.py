"""An archive that is slow, full, out of reach, or refuses us."""

import signal
import time

import pytest

from harness import eventually, monitoring
from harness.daemon import gradwatch, refusal
from harness.nodes import Nodes
from harness.s3 import KEY, S3, SECRET, TOKEN


@pytest.fixture
def s3(monkeypatch):
    monkeypatch.setenv("GRADWATCH_ARCHIVE", "s3://runs/a b&c/é")
    monkeypatch.setenv("GRADWATCH_OWNER", "ada")
    with S3(monkeypatch) as server:
        yield server


def explains(words):
    return words in gradwatch("explain", check=False).stdout


@pytest.mark.parametrize("status", [403, 507])
def test_a_refusal_is_said_once_counted_and_caught_up_with(s3, folder, status):
    s3.status = status
    with monitoring.Receiver() as hook, Nodes(folder, 3, f"--webhook={hook.url}") as nodes:
        nodes.night(folder, culprit=3)
        (post,) = eventually(lambda: hook.posts)
        assert post["origin"]["rank"] == 3
        first = nodes.daemons[0]
        eventually(lambda: first.metric("archive_failures_total") >= 3)
        assert first.metric("archive_healthy") == 0
        unsure = gradwatch("run", "--resume", "--", "true", check=False)
        assert unsure.returncode == 3
        said = [
            unsure.stderr,
            refusal("explain"),
            first.get("/metrics"),
            first.log.read_text(),
            str(post),
        ]
        assert not any(secret in text for secret in (KEY, SECRET, TOKEN) for text in said)

        s3.status = None
        eventually(lambda: explains("Covers all 6 ranks.") and explains(f"use {folder}/19 "))
        eventually(lambda: first.metric("archive_healthy") == 1)
        assert len(hook.posts) == 1
    assert (
        first.log.read_text().count(
            f"cannot write the archive s3://runs/a b&c/é: HTTP status {status}"
        )
        == 1
    )


def test_an_archive_that_hangs_holds_up_no_step_and_no_alert(s3, folder):
    s3.delay = 60
    with monitoring.Receiver() as hook, Nodes(folder, 2, f"--webhook={hook.url}") as nodes:
        nodes.night(folder, culprit=3)  # Each batch is acknowledged.
        (post,) = eventually(lambda: hook.posts, 15)
        assert post["origin"]["rank"] == 3 and s3.objects == {}
        for daemon in nodes.daemons:
            ledger = daemon.data / "webhooks.posted"
            eventually(lambda ledger=ledger: post["id"] in ledger.read_text())
            daemon.stop(signal.SIGKILL)
        s3.delay = 0
        for daemon in nodes.daemons:  # What is owed is noted in their data folders.
            daemon.start()
        eventually(lambda: explains("Covers all 4 ranks.") and explains("rank 3 on node-1"))
        time.sleep(1)
    assert len(hook.posts) == 1
    assert not [path for daemon in nodes.daemons for path in daemon.data.glob("unarchived/*")]


def test_no_job_is_resumed_whose_work_the_next_start_would_not_know(s3):
    assert gradwatch("run", "--resume", "--", "echo", "ran").stdout == "ran\n"
    assert s3.objects == {}
    s3.is_read_only = True
    done = gradwatch("run", "--resume", "--", "echo", "ran", check=False)
    assert (done.returncode, done.stdout) == (3, "") and "cannot be written" in done.stderr


def test_a_file_system_that_is_not_there_is_no_first_start(folder):
    flags = ["--archive", folder / "mount/archive"]
    done = gradwatch("run", *flags, "--resume", "--", "true", check=False)
    assert done.returncode == 3 and "there is no folder" in done.stderr
    (folder / "mount").mkdir()
    assert gradwatch("run", *flags, "--resume", "--", "printenv", "RESUME_FROM").stdout == "\n"


@pytest.mark.parametrize(
    "place", ["s3://key:hunter2@runs/x", "https://key:hunter2@host/x", "s3://"]
)
def test_a_place_that_is_no_archive_is_refused_and_not_quoted(place):
    for command in ("serve", "explain"):
        line = refusal(command, "--archive", place)
        assert "s3://BUCKET/PREFIX" in line and "hunter2" not in line
