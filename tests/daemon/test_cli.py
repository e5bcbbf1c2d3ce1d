"""The `gradwatch` binary, as a user meets it."""

import csv
import io
import os
import signal
import socket
import sqlite3
import stat
import subprocess
import sys

import pytest
import torch

import gradwatch as library
from harness import eventually, wire
from harness.daemon import BINARY, Daemon, gradwatch, refusal
from harness.models import Model, at, break_backward, train

ANY_PORT = ("--http", "127.0.0.1:0")


def faulty_job(**options):
    model = Model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with library.Watch(model, optimizer, **options) as watch:
        train(model, optimizer, watch, 4, fault=at(2, break_backward, model.blocks[1].up))


def test_health_routes_answer_and_the_socket_is_private(daemon):
    assert daemon.get("/-/healthy") == "healthy\n"
    assert daemon.get("/-/ready") == "ready\n"
    assert stat.S_IMODE(os.stat(daemon.address.removeprefix("unix:")).st_mode) == 0o600


def test_a_daemon_whose_port_is_taken_still_watches_its_ranks(daemon, folder):
    second = Daemon(folder / "second")
    second.http = daemon.http
    with second:
        wire.report(second.address, [wire.step(0)])
        assert (
            second.metric("steps_total") == 1
            and f"{daemon.http} is in use" in second.log.read_text()
        )


def test_a_second_daemon_is_refused_and_the_first_goes_on(daemon, folder):
    def second(listen=f"unix:{folder}/other", data=folder / "other-data"):
        return refusal("serve", "--listen", listen, "--http=127.0.0.1:0", "--data", data)

    assert "socket: another gradwatch daemon" in second(listen=daemon.address)
    assert "data: another gradwatch daemon" in second(data=daemon.data)
    with socket.create_server(("127.0.0.1", 0)) as busy:
        assert "in use" in second(listen=f"127.0.0.1:{busy.getsockname()[1]}")
    faulty_job()
    assert daemon.metric("steps_total") == 4


def test_bad_flags_name_their_cause(folder):
    (folder / "file").write_text("precious")
    serve = ("serve", *ANY_PORT)
    assert "Not a directory" in refusal(*serve, "--data", folder / "file" / "data")
    assert "not a socket" in refusal(*serve, "--listen", f"unix:{folder}/file")
    assert (folder / "file").read_text() == "precious"
    assert "limit is 107" in refusal(*serve, "--listen", f"unix:{folder}/{'x' * 120}")
    assert "neither unix:PATH nor HOST:PORT" in refusal(*serve, "--listen", "nonsense")
    assert "--http" in refusal("serve", "--http", "9")
    assert "--format" in refusal("export", "--format", "xml")
    assert "a command after --" in refusal("run")
    assert "no gradwatch data" in refusal("incidents", "--data", folder)


def test_units_are_understood_or_refused(folder):
    for flag in ("--stall-after", "--linger", "--max-size", "--max-rate"):
        wanted = "a size" if "max" in flag else "a time"
        line = refusal("serve", *ANY_PORT, flag, "2000000 parsecs")
        assert f"{flag} takes {wanted}" in line and "not '2000000 parsecs'" in line
    for flag in ("--summarize", "--from-step"):
        assert flag in refusal("export", flag, "2k")
    with Daemon(folder, "--max-size=1.5GiB", "--stall-after=1 hour") as daemon:
        assert daemon.metric("store_max_bytes") == 1.5 * 2**30


def test_an_unwritable_folder_is_refused(folder):
    locked = folder / "locked"
    locked.mkdir(0o555)
    # Root may write anywhere, unless it gives that up.
    prefix = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    command = [*prefix, BINARY, "serve", *ANY_PORT, "--data", locked]
    done = subprocess.run(command, capture_output=True, text=True, timeout=30)
    assert done.returncode == 1
    assert done.stderr == f"gradwatch: cannot use the data folder {locked}: Permission denied\n"


def test_a_newer_store_is_refused_by_name(daemon):
    daemon.stop()
    with sqlite3.connect(daemon.data / "gradwatch.db") as database:
        database.execute("PRAGMA user_version = 99")
    for command in (["incidents"], ["serve", *ANY_PORT]):
        assert "format 99, from a newer gradwatch" in refusal(*command, "--data", daemon.data)


def test_a_damaged_store_is_left_alone_and_alerts_go_on(stopped_daemon):
    daemon = stopped_daemon
    daemon.data.mkdir()
    (daemon.data / "gradwatch.db").write_bytes(b"precious" * 1000)
    daemon.start()
    faulty_job()
    assert daemon.metric("incident_active", kind="overflow", severity="critical") == 1
    assert daemon.metric("store_healthy") == 0
    daemon.stop()
    assert "is damaged" in daemon.log.read_text()
    assert (daemon.data / "gradwatch.db").read_bytes() == b"precious" * 1000


@pytest.mark.parametrize("address", ["127.0.0.1:0", "unix:{folder}/a b?c#d%20é"])
def test_other_addresses(folder, address):
    daemon = Daemon(folder)
    daemon.address = address.format(folder=folder)
    daemon.start()
    try:
        faulty_job(address=daemon.address)
        assert daemon.metric("steps_total") == 4
    finally:
        daemon.stop()


def test_exports_agree_and_names_stay_text(daemon, folder):
    faulty_job(job='=cmd(),"x"\x1b[31m\'; DROP TABLE steps; --')
    shown = '=cmd(),"x"\\x1b[31m\'; DROP TABLE steps; --'
    daemon.stop()
    daemon.run("export", "--format", "csv", "-o", folder / "steps.csv")
    rows = list(csv.DictReader(io.StringIO((folder / "steps.csv").read_text())))
    assert [row["job"] for row in rows] == ["'" + shown] * 4
    assert [row["overflow"] for row in rows] == ["0", "0", "1", "1"]
    for row, other in zip(rows, daemon.steps(), strict=True):
        assert other["job"] == shown
        for field in ("step", "loss", "grad_norm"):
            assert str(float(row[field])) == str(float(other[field]))
    assert "\x1b" not in daemon.run("incidents")
    assert "No space left" in refusal("export", "--data", daemon.data, "-o", "/dev/full")


def test_a_mistyped_job_gets_near_names(daemon):
    faulty_job(job="llama-7b")
    assert "near names: llama-7b" in refusal("export", "--data", daemon.data, "--job", "lama-7b")


def test_run_passes_on_output_and_status():
    done = gradwatch("run", *ANY_PORT, "--", "sh", "-c", "echo $0; exit 7", "--help", check=False)
    assert (done.returncode, done.stdout) == (7, "--help\n")
    assert "no data" in done.stderr
    assert gradwatch("run", *ANY_PORT, "--", "no-such-command", check=False).returncode == 127


def test_run_passes_on_signals_and_two_can_share_the_default_folder(folder):
    script = f"touch {folder}/started; exec sleep 60"
    with subprocess.Popen([BINARY, "run", *ANY_PORT, "--", "sh", "-c", script]) as first:
        eventually((folder / "started").exists)
        job = "import gradwatch, torch; gradwatch.Watch(torch.nn.Linear(1, 1)).step(2.5)"
        gradwatch("run", *ANY_PORT, "--", sys.executable, "-c", job)
        first.send_signal(signal.SIGTERM)
        assert first.wait(30) == 128 + signal.SIGTERM
    assert ",0,2.5," in gradwatch("export").stdout
