"""One unedited job's bad night under a real Slurm. Each start finds its nodes' disks empty."""

import json
import time
from pathlib import Path

import pytest

from harness import ROOT, eventually, needs
from harness.daemon import BINARY
from harness.real_slurm import KILL_WAIT, Namespace, SeaweedFS, Slurm, needs_slurm

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(900), needs_slurm]

SCRIPTS = [ROOT / "deploy/slurm/train.sbatch", Path(__file__).with_name("slurm_job.py")]


class Night:
    """What is right comes from the job's own notes."""

    def __init__(self, slurm):
        self.slurm, self.folder, self.starts = slurm, slurm.namespace.folder, 0
        (self.folder / "notes").touch()

    def submit(self):
        self.job = self.slurm.submit("--job-name=llama", "--output=job.log", *SCRIPTS)

    def notes(self, kind):
        lines = map(str.split, (self.folder / "notes").read_text().splitlines())
        return [(name, int(step)) for word, name, step in lines if word == kind]

    def ask(self, *command):
        return self.slurm.run(BINARY, *command, "--job=llama")

    def attempts(self):
        rows = self.ask("export", "--attempts", "--format=jsonl").splitlines()
        return [json.loads(row) for row in rows]

    def await_steps_after(self, step):
        def has_them():
            known = self.attempts()
            return len(known) == self.starts and (known[-1]["step"] or 0) > step

        eventually(lambda: self.slurm.namespace.succeeds(BINARY, "explain") and has_them(), 60)

    def await_start(self):
        """It must begin with the last checkpoint that it finished saving."""
        self.starts += 1
        eventually(lambda: len(self.notes("began")) == self.starts, 180)
        assert self.notes("began")[-1] == [("afresh", 0), *self.notes("saved")][-1]
        self.await_steps_after(self.notes("began")[-1][1])

    def await_save(self, cause):
        saves = len(self.notes("saved"))
        cause()
        eventually(lambda: len(self.notes("saved")) == saves + 1, 90)
        return self.notes("saved")[-1][1]

    def save(self):
        return self.await_save((self.folder / "save").touch)

    def preempt(self):
        self.slurm.submit("--partition=high", "--output=/dev/null", "--wrap=sleep 1")

    def await_state(self, state):
        eventually(lambda: self.slurm.job(self.job)["JobState"] == state, 120)


@pytest.mark.parametrize("place", ["folder", pytest.param("s3", marks=needs("weed"))])
def test_it_resumes_from_the_right_checkpoint_each_time_and_stops_at_a_nan(
    folder, monkeypatch, place
):
    monkeypatch.delenv("GRADWATCH_JOB")
    monkeypatch.setenv("PATH", str(Path(BINARY).parent), prepend=":")
    monkeypatch.setenv(
        "GRADWATCH_ARCHIVE", "s3://runs/a b" if place == "s3" else f"{folder}/archive"
    )
    with Namespace(folder) as namespace:
        s3 = SeaweedFS(namespace, monkeypatch) if place == "s3" else None
        night = Night(Slurm(namespace, monkeypatch))
        try:
            live_through(night, s3)
        finally:
            print((folder / "notes").read_text(), (folder / "job.log").read_text()[-20_000:])


def live_through(night, s3):
    slurm, folder = night.slurm, night.folder
    night.submit()
    night.await_start()
    night.await_save(night.preempt)

    night.await_start()
    step = night.await_save(lambda: slurm.run("scancel", "--signal=USR1", night.job))
    if s3:
        s3.kill()
        step = night.save()  # Only the daemons know of this one, until the server is back.
        eventually(lambda: "cannot write the archive" in (folder / "job.log").read_text())
        s3.start()
    night.await_steps_after(step + 20)  # USR1 has ended torchrun, and the ranks are still watched.
    slurm.lose_node("n1")
    eventually(lambda: "down" in slurm.run("sinfo", "-h", "-n", "n1", "-o", "%t"), 90)
    assert "the loss of rank 1 on n1" in night.ask("explain")
    slurm.start_node("n1")

    night.await_start()
    night.await_steps_after(night.save())
    (folder / "slow").touch()
    whole, began = set((folder / "out").iterdir()), time.monotonic()
    night.preempt()
    eventually(lambda: set((folder / "out").iterdir()) - whole, 60)  # A save that never ends.
    night.await_state("PENDING")
    assert time.monotonic() - began > KILL_WAIT
    (folder / "slow").unlink()

    night.await_start()
    night.await_save(lambda: slurm.run("scontrol", "update", f"JobId={night.job}", "EndTime=now+1"))
    night.await_state("TIMEOUT")
    night.submit()

    night.await_start()
    safe = night.save()
    night.await_steps_after(safe + 20)
    (folder / "nan").touch()
    night.await_state("FAILED")
    assert (slurm.job(night.job)["ExitCode"], slurm.job(night.job)["Restarts"]) == ("93:0", "0")
    assert night.ask("checkpoint").strip() == str(folder / f"out/checkpoint-{safe}")
    story = night.ask("explain")
    assert "rank 1 on n1" in story and "Covers all 2 ranks" in story
    # A preemption and a time limit wake nobody.
    incidents = json.loads(night.ask("incidents", "--json"))
    names = [each["attempt"] for each in night.attempts()]
    found = [(names.index(each["attempt"]), each["kind"]) for each in incidents]
    assert found == [(1, "crash"), (4, "overflow")]
