"""What the daemon has not heard, or cannot read, is never taken for good news."""

import random
import signal
import subprocess
import sys

import pytest

from harness import eventually, wire
from harness.daemon import Daemon, gradwatch


def saved(step):
    return {"path": b"s3://runs/%d" % step, "step": step}


def ask(*flags):
    done = gradwatch("checkpoint", *flags, check=False)
    return done.returncode, done.stdout.strip() or done.stderr


@pytest.mark.parametrize(("after", "verdict"), [(2, "finished"), (7, "unwatched")])
def test_steps_that_never_arrived_count_only_if_the_loss_is_level(daemon, after, verdict):
    with wire.Stream(daemon.address) as stream:
        stream.send(hello=wire.hello(), steps=[wire.step(n, loss=2) for n in range(60)])
        stream.send(checkpoints=[saved(30)])
        stream.send(steps=[wire.step(n, loss=after) for n in range(385, 400)])
        stream.send(checkpoints=[saved(399)], goodbye={})
    assert "325 steps never arrived" in daemon.run("incidents")
    status, said = ask("--data", daemon.data)
    if verdict == "finished":
        assert (status, said) == (0, "s3://runs/399")
    else:
        assert daemon.steps()[-1]["verdict"] == verdict
        assert (status, said) == (0, "s3://runs/30")


def test_a_job_that_died_with_its_daemon_was_last_heard(daemon):
    with wire.Stream(daemon.address) as stream:
        stream.send(hello=wire.hello(), steps=[wire.step(n) for n in range(9)])
        eventually(lambda: len(daemon.steps()) == 9)
        assert daemon.run("explain").startswith("job: healthy")
        daemon.stop(signal.SIGKILL)
    explained = daemon.run("explain")
    assert explained.startswith("job: unwatched") and "Last heard at 20" in explained
    assert ask("--data", daemon.data)[0] == 3


@pytest.mark.parametrize(("rises", "last_saved"), [(0, 58), (0, 30), (0.2, 58)])
def test_a_save_just_before_the_record_ends_is_not_vouched_for(daemon, rises, last_saved):
    noise = random.Random(0)
    losses = [noise.gauss(1, 0.18) * (1 + rises * max(n - 53, 0)) for n in range(61)]
    with wire.Stream(daemon.address) as stream:
        stream.send(
            hello=wire.hello(), steps=[wire.step(n, loss=it) for n, it in enumerate(losses)]
        )
        stream.send(checkpoints=[saved(20), saved(last_saved)])
        eventually(lambda: len(daemon.steps()) == 61)
        daemon.stop(signal.SIGKILL)
    done = gradwatch("checkpoint", "--data", daemon.data)
    named = 20 if rises else last_saved
    assert done.stdout == f"s3://runs/{named}\n"
    assert ("ends 2 steps after this checkpoint" in done.stderr) == (named == 58)


def test_without_the_store_of_rank_0_nothing_is_said_to_be_unsaved(folder):
    for rank in (0, 1):
        with Daemon(folder / f"node{rank}") as node, wire.Stream(node.address) as stream:
            stream.send(hello=wire.hello(rank, 2, local_ranks=1))
            stream.send(steps=[wire.step(n, 2) for n in range(9)])
            stream.send(checkpoints=[] if rank else [saved(5)], goodbye={})
    assert ask("--data", folder / "node0/data", "--data", node.data) == (0, "s3://runs/5")
    status, said = ask("--data", node.data)
    assert status == 3 and "its node's record is not here" in said


def test_two_running_jobs_of_one_name_show_the_worse_verdict(daemon):
    with wire.Stream(daemon.address) as bad, wire.Stream(daemon.address) as good:
        bad.send(hello=wire.hello(attempt=b"bad", key=b"1"), steps=[wire.step(0)])
        good.send(hello=wire.hello(attempt=b"good", key=b"2"), steps=[wire.step(0)])
        for number in range(1, 40):
            bad.send(steps=[wire.step(number, bad=True)])
            good.send(steps=[wire.step(number)])
        assert daemon.metric("verdict", verdict="diverged") == 1
    assert "two running jobs are called job" in daemon.log.read_text()


def test_a_job_that_fails_after_closing_its_watch_has_not_finished(daemon):
    job = "import gradwatch, torch\nwith gradwatch.Watch(torch.nn.Linear(1, 1)) as w: w.step(2.5)\n"
    assert subprocess.run([sys.executable, "-c", job + "exit(4)"]).returncode == 4
    (incident,) = eventually(daemon.incidents)
    assert incident["kind"] == "crash" and "status 4" in incident["message"]
