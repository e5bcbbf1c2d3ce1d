"""A disk that is full, a store that is damaged, and a folder that is on the network."""

import itertools
import os
import random
import signal
import sqlite3
from pathlib import Path

import pytest

from harness import eventually, needs, wire
from harness.daemon import BINARY, gradwatch, refusal
from harness.monitoring import Receiver
from harness.mounts import with_mounts

ROWS = wire.summaries(500)


def steps(numbers):
    return [wire.step(number, rows=ROWS) for number in numbers]


def opened(daemon, **who):
    return wire.Stream(daemon.address).send(hello=wire.hello(**who), tensors=wire.table(500))


def still_alerts(daemon, receiver, stream, number):
    stream.send(steps=[wire.step(number, bad=True)])
    assert daemon.metric(
        "incident_active", training_job="job", kind="overflow", severity="critical"
    )
    assert eventually(lambda: receiver.posts)[0]["first_step"] == number
    assert daemon.metric("store_healthy") == 0


@pytest.fixture
def receiver(stopped_daemon):
    with Receiver() as server:
        stopped_daemon.flags = ("--webhook", server.url)
        yield server
        stopped_daemon.stop()


def files_of(daemon):
    return {p.name: p.read_bytes() for p in daemon.data.iterdir() if not p.name.endswith("-shm")}


def test_on_a_full_disk_it_alerts_says_so_once_and_saves_again_later(stopped_daemon, receiver):
    daemon = stopped_daemon
    daemon.data.mkdir()
    disk = f"mount -t tmpfs -o size=24m disk {daemon.data}"
    daemon.start(prefix=with_mounts(f"{disk}; head -c 22m /dev/zero > {daemon.data}/ballast"))
    numbers = itertools.count()
    with opened(daemon) as stream, opened(daemon, job=b"idle"):
        while daemon.metric("store_healthy") == 1:
            stream.send(steps=steps([last_tried := next(numbers)]))
        stream.send(steps=steps(itertools.islice(numbers, 20)))
        still_alerts(daemon, receiver, stream, bad_step := next(numbers))
        told = gradwatch("explain", "--job=job", f"--from=http://{daemon.http}").stdout
        assert told.startswith("job: diverged") and "store" in told
        assert '"verdict":"diverged"' in daemon.get("/?job=job")

        Path(f"/proc/{daemon.process.pid}/root{daemon.data}/ballast").unlink()
        eventually(
            lambda: stream.send(steps=steps([next(numbers)])) and daemon.metric("store_healthy")
        )
    source = f"--from=http://{daemon.http}"
    saved = [
        int(line.split(",")[2]) for line in gradwatch("export", source).stdout.splitlines()[1:]
    ]
    assert saved[:last_tried] == list(range(last_tried)) != []
    assert saved[-1] == next(numbers) - 1
    assert f"overflow in job at step {bad_step}" in gradwatch("incidents", source).stdout
    log = daemon.log.read_text()
    assert log.count("disk is full. Alerts go on") == log.count("gradwatch.db again") == 1


def test_it_starts_on_a_full_disk(stopped_daemon, receiver):
    daemon = stopped_daemon
    daemon.data.mkdir()
    disk = f"mount -t tmpfs -o size=1m disk {daemon.data}"
    daemon.start(prefix=with_mounts(f"{disk}; head -c 1m /dev/zero > {daemon.data}/ballast"))
    with opened(daemon) as stream:
        still_alerts(daemon, receiver, stream, 0)
    assert "gradwatch.db cannot be written" in daemon.log.read_text()


def scribble(path, where):
    size = path.stat().st_size
    with path.open("r+b") as file:
        if where == "end":
            file.truncate(size // 2)
        else:
            file.seek(0 if where == "header" else size // 2)
            file.write(random.Random(1).randbytes(1 << 16))


@pytest.mark.parametrize("where", ["header", "middle", "end"])
def test_a_damaged_store_is_left_as_it_is_and_alerts_go_on(stopped_daemon, receiver, where):
    with stopped_daemon as daemon, opened(daemon, job=b"old") as stream:
        stream.send(steps=steps(range(100)), goodbye={})
    scribble(daemon.data / "gradwatch.db", where)
    before = files_of(daemon)
    with daemon, opened(daemon) as stream:
        still_alerts(daemon, receiver, stream, 0)
        stream.send(goodbye={})
    assert "gradwatch.db is damaged" in daemon.log.read_text()
    assert files_of(daemon) == before


def test_damage_under_a_running_daemon_ends_its_writing(stopped_daemon, receiver):
    daemon, path = stopped_daemon.start(), stopped_daemon.data / "gradwatch.db"
    numbers = itertools.count()
    with opened(daemon) as stream:
        stream.send(steps=steps(itertools.islice(numbers, 200)))
        with sqlite3.connect(path) as database:
            database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        database.close()
        with path.open("r+b") as file:
            file.seek(8192)
            file.write(random.Random(2).randbytes(path.stat().st_size - 8192))
        stream.send(steps=steps([next(numbers)]))
        before = files_of(daemon)
        stream.send(steps=steps(itertools.islice(numbers, 50)))
        still_alerts(daemon, receiver, stream, next(numbers))
        stream.send(goodbye={})
    daemon.stop()
    assert "malformed. Alerts go on" in daemon.log.read_text()
    assert files_of(daemon) == before


def test_a_newer_store_is_refused_by_name_and_not_touched(stopped_daemon):
    daemon = stopped_daemon.start()
    database = sqlite3.connect(daemon.data / "gradwatch.db")
    database.execute("PRAGMA user_version = 2")
    database.close()
    assert "store format 2" in refusal("incidents", "--from", f"http://{daemon.http}")
    daemon.stop(signal.SIGKILL)  # Which leaves the change in the log.
    before = files_of(daemon)
    line = refusal("serve", "--data", daemon.data, "--http", "127.0.0.1:0")
    assert "store format 2, from a newer gradwatch" in line
    assert files_of(daemon) == before


@needs("bindfs")
def test_a_folder_on_the_network_is_refused_by_name_and_the_default_avoids_it(folder):
    # This /tmp hides the user's own data, and shows only the binary's folder, if that was in it.
    home, top = "/tmp/home", Path(BINARY).parts[2]
    script = [
        "cd /tmp; mount -t tmpfs tmp /tmp",
        f"[ ! -d {top} ] || mount --no-canonicalize --mkdir --bind {top} /tmp/{top}",
        f"mkdir /tmp/far {home}; bindfs -o subtype=sshfs /tmp/far {home}",
    ]
    # The namespace of processes ends the FUSE server.
    prefix = with_mounts("; ".join(script), "--pid", "--fork", "--mount-proc")
    line = refusal("serve", "--data", f"{home}/data", "--http", "127.0.0.1:0", prefix=prefix)
    assert f"{home}/data: it is on a network file system (fuse.sshfs)" in line

    environment = {**os.environ, "XDG_STATE_HOME": home}
    done = gradwatch("run", "--http=127.0.0.1:0", "--", "true", prefix=prefix, env=environment)
    assert "data in /tmp/gradwatch-0/data" in done.stderr
