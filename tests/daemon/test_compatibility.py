"""What earlier releases sent and stored reads as it did then. Keys and metrics may be added."""

import contextlib
import json
import shutil
import struct

import pytest

import gradwatch
from harness import ROOT, wire
from harness.compatibility import contents_of, readings
from harness.models import place

RELEASES = sorted((ROOT / "tests/fixtures").glob("v*"))
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def assert_has(found, expected):
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_has(found[key], value)
    elif isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            assert_has(*pair)
    else:
        assert found == (pytest.approx(expected, 1e-12) if type(expected) is float else expected)


def assert_reads_as_then(daemon, release):
    found, expected = readings(daemon), json.loads((release / "expected.json").read_text())
    for name, labels in expected.pop("metrics").items():  # A series may gain labels.
        assert set(labels) <= set(found["metrics"][name])
    assert_has(found, expected)
    assert place(daemon.incidents()[0]) == (4, 1, "backward", "blocks.0")


def replay(daemon, release, steps=True):
    frames = (release / "streams/two-ranks").read_bytes()
    with contextlib.ExitStack() as stack:
        streams = [stack.enter_context(wire.Stream(daemon.address)) for _ in range(2)]
        while frames:
            number, length = struct.unpack_from("<BI", frames)
            batch, frames = frames[5 : 5 + length], frames[5 + length :]
            if steps or not wire.Batch.FromString(batch).steps:
                streams[number].send(batch)


@each_release
def test_a_recorded_stream_gives_the_same_results(daemon, release):
    replay(daemon, release)
    assert_reads_as_then(daemon, release)


@each_release
def test_a_stored_folder_opens_whole_and_a_daemon_carries_on_in_it(stopped_daemon, release):
    daemon = stopped_daemon
    shutil.copytree(release / "data", daemon.data)
    assert_has(daemon.steps(), json.loads((release / "expected.json").read_text())["steps"])
    daemon.start()
    # Its ranks come back without their steps, so that all results are still the stored ones.
    replay(daemon, release, steps=False)
    assert_reads_as_then(daemon, release)
    wire.report(daemon.address, [wire.step(0)], job=b"later")
    assert [row["job"] for row in daemon.steps()] == ["job"] * 6 + ["later"]


def test_a_resumed_job_with_a_records_file_and_a_capture_opens_whole(stopped_daemon):
    daemon, release = stopped_daemon, ROOT / "tests/fixtures/resumed-0.2"
    expected = json.loads((release / "expected.json").read_text())
    (capture,) = (release / "captures").iterdir()
    assert repr(contents_of(gradwatch.load_capture(capture))) == repr(expected.pop("capture"))
    shutil.copytree(release / "data", daemon.data)
    assert (daemon.data / "gradwatch.records").stat().st_size > 0
    checkpoint = expected.pop("checkpoint")
    del expected["metrics"]  # They were of a job that had only just ended.
    assert daemon.run("checkpoint") == checkpoint == "s3://runs/step-5\n"
    daemon.start()
    assert_has(readings(daemon), expected)
    wire.report(daemon.address, [wire.step(0)], job=b"later")
    assert daemon.run("checkpoint", "--job", "job") == checkpoint
