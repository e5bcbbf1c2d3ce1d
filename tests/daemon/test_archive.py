"""What the commands make of an archive, once the nodes are gone."""

import json
import re
import shutil
import subprocess
import time

import pytest

import gradwatch as package
from harness import ROOT, eventually
from harness.daemon import BINARY, get, gradwatch, refusal, strict_json
from harness.nodes import Nodes

ORIGIN = 'rank 7 on node-3, in the backward pass of module "blocks.3"'


@pytest.fixture
def archive(folder, monkeypatch):
    monkeypatch.setenv("GRADWATCH_ARCHIVE", str(folder / "archive"))
    monkeypatch.setenv("GRADWATCH_OWNER", "ada")
    monkeypatch.setenv("PATH", BINARY.rpartition("/")[0], prepend=":")
    return folder / "archive"


@pytest.fixture
def night(archive, folder):
    """Six nodes. Returns their heads, in the order of their ranks."""
    with Nodes(folder, 6) as nodes:
        nodes.night(folder, culprit=7)
        nodes.vanish()
    return sorted(archive.glob("ada/job/first/heads/*"), key=lambda p: int(p.name.split("-")[0]))


def test_every_command_answers_from_the_archive_alone(night, archive, folder):
    story = gradwatch("explain").stdout
    assert ORIGIN in story and "Covers all 12 ranks." in story
    assert f"use {folder}/19 " in story  # Only rank 0 has declared it.
    assert "The ranks at step 30, on 6 of 12 ranks" in story
    assert gradwatch("checkpoint").stdout == f"{folder}/19\n"
    (incident,) = strict_json(gradwatch("incidents", "--json").stdout)
    assert (incident["owner"], incident["first_step"], incident["origin"]["rank"]) == ("ada", 30, 7)
    assert "from 6 of 12 ranks; missing: 2-5, 8-9" in gradwatch("show", "--step=29").stdout
    assert "Covers all 12 ranks." in gradwatch("report").stdout
    assert gradwatch("diff", "first", "first").stdout.startswith("equal in the 40 steps")
    run = package.load(archive=archive)
    assert list(run.steps()["step"]) == list(range(40)) and run.safe_step == 29
    with pytest.warns(UserWarning, match="6 of 12 ranks"):
        assert set(run.tensors(rank=7)["rank"]) == {7}
    resumed = gradwatch("run", "--resume", "--", "printenv", "RESUME_FROM")
    assert resumed.stdout == f"{folder}/19\n"
    # Those that have rank 0, the origin and the last rank. The others have only a head.
    assert len(list(archive.glob("ada/job/first/nodes/*"))) == 3 and len(night) == 6


def test_a_printed_command_can_be_pasted_by_anyone(night, monkeypatch):
    command = re.search(r"details: (.+)", gradwatch("incidents").stdout)[1]
    monkeypatch.delenv("GRADWATCH_ARCHIVE")
    monkeypatch.setenv("GRADWATCH_OWNER", "on-call")
    assert ORIGIN in subprocess.check_output(command, shell=True, text=True, cwd="/")


def test_view_serves_the_page_while_the_job_runs(archive, folder):
    command = [BINARY, "view", "--http=127.0.0.1:0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as view:
        try:
            url = view.stderr.readline().split()[-1]

            def page():
                return json.loads(get(url + "_page?owner=ada&job=job"))

            assert page()["verdict"] == "no data"
            with Nodes(folder, 2) as nodes:
                nodes.begin().step(5)
                eventually(lambda: page()["verdict"] == "healthy" and "all 4" in page()["notes"][0])
                (note,) = page()["notes"]
                assert note.startswith("Covers all 4 ranks. The archive has nothing after 2")
                nodes.step(culprit=3)
                eventually(lambda: "rank 3 on node-1" in json.dumps(page()["incidents"]))
            assert "<html" in get(url) and get(url + "-/ready") == "ready\n"
        finally:
            view.terminate()
    assert view.returncode == 0


def test_missing_ranks_are_named(night):
    for head in (night[3], night[4]):
        head.unlink()
    story = gradwatch("explain").stdout
    assert "Covers 8 of 12 ranks; missing: 6-9." in story and "node-3" not in story
    assert "missing: 6-9" in gradwatch("checkpoint").stderr


DAMAGE = {
    "cut short": (lambda data: data[: len(data) // 2], "cut short"),
    "empty": (lambda data: b"", "cut short"),
    "one bit": (lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:], "damaged"),
    "newer": (lambda data: data.replace(b"archive 1 ", b"archive 2 ", 1), "newer gradwatch"),
}


def test_an_object_that_cannot_be_read_is_skipped_by_name(night, archive):
    (flight,) = archive.glob(f"ada/job/first/nodes/{night[3].name.split('_')[1]}/flight-*")
    for change, words in DAMAGE.values():
        # No other node says what the origin's does, and only rank 0's has the checkpoints.
        for path, status in ((night[1], 0), (night[3], 3), (night[0], 3), (flight, 0)):
            whole = path.read_bytes()
            path.write_bytes(change(whole))
            done = gradwatch("explain")
            assert "overflow in job at step 30" in done.stdout
            assert "partial" in done.stderr and path.name in done.stderr and words in done.stderr
            assert (ORIGIN in done.stdout) == (path != night[3])
            assert gradwatch("checkpoint", check=False).returncode == status
            path.write_bytes(whole)
    night[0].with_name(".123").write_bytes(b"a writer was killed here")
    assert gradwatch("explain").stderr == ""


def test_an_attempt_without_heads_is_no_first_start(night):
    for head in night:
        head.unlink()
    done = gradwatch("run", "--resume", "--", "true", check=False)
    assert done.returncode == 3 and "no node's head is there" in done.stderr


def test_a_job_that_has_just_vanished_may_have_saved(archive, folder):
    with Nodes(folder, 2, ranks=1) as nodes:
        nodes.begin().step(5)
        eventually(lambda: "5 steps on 2 ranks" in gradwatch("explain", check=False).stdout)
        for node in range(2):
            nodes.lose(node)
    assert "The archive has nothing after" in gradwatch("explain").stdout
    done = gradwatch("run", "--resume", "--", "true", check=False)
    assert done.returncode == 3 and "Last heard at" in done.stderr


def test_a_node_that_dies_is_named_and_not_the_survivor(archive, folder):
    with Nodes(folder, 2, ranks=1) as nodes:
        nodes.begin().step(5)
        eventually(lambda: "Covers all 2" in gradwatch("explain", check=False).stdout)
        nodes.lose(1)
        time.sleep(0.1)
        nodes.streams[0].close()  # Its launcher has killed it.
        eventually(nodes.daemons[0].incidents)
    stores = [f"--data={daemon.data}" for daemon in nodes.daemons]
    # Its store shows that its daemon has gone. The archive does so only after 90 s.
    by_stores, by_archive = gradwatch("explain", *stores).stdout, gradwatch("explain").stdout
    assert "began    most likely with the loss of rank 1 on node-1" in by_stores
    assert "of rank 0 on node-0, or before it with rank 1 on node-1" in by_archive
    assert "Nothing has come from rank 1 on node-1 since" in by_archive


def test_two_owners_jobs_of_one_name_never_mix(archive, folder, monkeypatch):
    with Nodes(folder, 1) as nodes:
        for owner in ("ada", "bob"):
            (folder / owner).mkdir()
            nodes.night(folder / owner, 1, owner=owner.encode(), attempt=owner.encode())
        (daemon,) = nodes.daemons
        for owner in ("ada", "bob"):
            labels = {"owner": owner, "path": f"{folder}/{owner}/19"}
            eventually(lambda labels=labels: daemon.metric("safe_checkpoint_step", **labels) == 19)
        assert [each["open"] for each in daemon.incidents()] == [True, True]
    for source in ([], [f"--data={daemon.data}"]):
        assert gradwatch("checkpoint", *source).stdout == f"{folder}/ada/19\n"
        assert gradwatch("checkpoint", "--owner=bob", *source).stdout == f"{folder}/bob/19\n"
    monkeypatch.setenv("GRADWATCH_OWNER", "eve")
    assert "--owner" in refusal("checkpoint", "--job=job")
    assert gradwatch("checkpoint", f"--data={daemon.data}", check=False).returncode == 3
    assert gradwatch("run", "--resume", "--", "printenv", "RESUME_FROM").stdout == "\n"
    resume = ["run", f"--data={daemon.data}", "--resume", "--", "printenv", "RESUME_FROM"]
    for job, status in (("job", 3), ("another", 0)):  # The folder's own job may be hers, renamed.
        monkeypatch.setenv("GRADWATCH_JOB", job)
        done = gradwatch(*resume, check=False)
        assert (done.returncode, done.stdout.strip()) == (status, "")


@pytest.mark.parametrize("name", ["..", "../../up", "a/b c%2F~7e", "$(id) é", "-x", "n" * 500])
def test_names_stay_text_in_keys(archive, folder, name):
    with Nodes(folder / "nodes", 1) as nodes:
        for each in (name, name + "2"):
            nodes.begin(owner=each.encode(), job=each.encode(), attempt=each.encode()).step()
            nodes.end()
    assert sorted(path.name for path in folder.iterdir()) == ["archive", "nodes"]
    assert all(re.fullmatch(r"[\w~-][\w.~-]*", path.name, re.A) for path in archive.rglob("*"))
    rows = gradwatch("export", "--attempts", "--format=jsonl", f"--owner={name}", f"--job={name}")
    assert [strict_json(rows.stdout)[key] for key in ("owner", "job", "attempt")] == [name] * 3


def test_a_long_run_has_every_step_across_restarts_of_its_daemon(archive, folder):
    with Nodes(folder, 1, ranks=1) as nodes:
        for total in (300, 17_000, 17_500):
            done = nodes.steps
            nodes.begin(tensors=1).steps = done
            while nodes.steps < total:
                nodes.step(100)
            nodes.streams.pop(0).close() if total < 17_500 else nodes.end()
            nodes.daemons[0].stop()
            nodes.daemons[0].start()
    local = gradwatch("export", f"--data={nodes.daemons[0].data}").stdout
    assert gradwatch("export").stdout == local and len(local.splitlines()) == 1 + 17_500
    assert len(list(archive.glob("ada/job/first/heads/*"))) == 1


def test_a_source_that_cannot_be_read_does_not_fail_the_rest(folder, monkeypatch):
    monkeypatch.setenv("GRADWATCH_OWNER", "ada")
    with Nodes(folder / "nodes", 3) as nodes:
        nodes.night(folder, culprit=5)
    for daemon in nodes.daemons:
        shutil.move(daemon.data, folder / "stores" / daemon.data.parent.name)
    (folder / "stores/node-1/gradwatch.db").write_text("not a store" * 100)
    done = gradwatch("explain", "--data", folder / "stores")
    assert "rank 5 on node-2" in done.stdout and "Covers 4 of 6 ranks; missing: 2-3." in done.stdout
    assert "node-1/gradwatch.db" in done.stderr
    assert gradwatch("checkpoint", "--data", folder / "stores", check=False).returncode == 3
    alone = gradwatch("show", "--data", folder / "stores/node-0").stdout
    assert "from 2 of 6 ranks; missing: 2-5" in alone and "all ranks together" not in alone


def test_an_archive_of_format_1_opens_whole():
    flags = ["--archive", ROOT / "tests/fixtures/archive-1", "--owner=ada"]
    story = gradwatch("explain", *flags)
    assert ORIGIN in story.stdout and "Covers all 12 ranks." in story.stdout
    assert "> 7     node-3" in story.stdout and story.stderr == ""
    assert gradwatch("checkpoint", *flags).stdout == "s3://checkpoints/19\n"
    assert len(gradwatch("export", *flags).stdout.splitlines()) == 1 + 40
    assert gradwatch("diff", "first", "first", *flags).stdout.count("\n") == 1
