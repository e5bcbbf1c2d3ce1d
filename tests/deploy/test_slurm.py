"""The Slurm recipe, with the real daemon and torchrun, under a mock of Slurm that signals
only its tasks. test_slurm_night.py has a real one, which signals every process."""

import shutil
import signal
from pathlib import Path

import pytest

from harness import ROOT, eventually, needs, slurm
from harness.daemon import BINARY, gradwatch

RECIPE = ROOT / "deploy/slurm/train.sbatch"

pytestmark = needs("torchrun")

# It notes each signal, and ends with the status in the file `end`, or after two minutes.
TRAINER = """
import os, pathlib, signal, sys, time
import torch, gradwatch

def note(what):
    with open("notes", "a") as file:
        print(what, file=file)

for number in (signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, lambda number, _: note(signal.Signals(number).name))
end, deadline = pathlib.Path("end"), time.monotonic() + 120
with gradwatch.Watch(torch.nn.Linear(1, 1)) as watch:
    watch.step(2.5)
    note("cpus=" + os.environ["SLURM_CPUS_PER_TASK"])
    while not end.exists() and time.monotonic() < deadline:
        time.sleep(0.02)
sys.exit(int(end.read_text()))
"""


@pytest.fixture
def submit(folder, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(BINARY).parent), prepend=":")
    (folder / "train.py").write_text(TRAINER)
    (folder / "notes").touch()
    yield lambda script=RECIPE, **options: slurm.Job(folder, script, "train.py", **options)
    end(folder, 0)  # torchrun gives the ranks sessions of their own.


def end(folder, status):
    (folder / "next").write_text(str(status))
    (folder / "next").rename(folder / "end")


def await_notes(job, *notes):
    def noted():
        assert job.shell.poll() is None, job.log.read_text()
        return (job.folder / "notes").read_text().split() == list(notes)

    eventually(noted, 120)


def has_the_step(folder, verdict):
    rows = gradwatch("export", "--archive", folder / "gradwatch-archive", check=False).stdout
    return ",0,2.5," in rows and rows.endswith(f",{verdict}\n")


def test_with_export_none_each_node_gets_its_cpus_and_is_archived(folder, submit):
    with submit(nodes=2, export="NONE") as job:
        await_notes(job, "cpus=32", "cpus=32")
        end(folder, 0)
        assert job.shell.wait(120) == 0, job.log.read_text()
    assert has_the_step(folder, "finished")


@pytest.mark.parametrize("batch", [False, True], ids=["to the tasks", "to the batch shell"])
def test_the_trainer_is_told_of_each_signal_once(folder, submit, batch):
    with submit() as job:
        await_notes(job, "cpus=32")
        job.signal(signal.SIGUSR1, batch=batch, tasks=not batch)
        await_notes(job, "cpus=32", "SIGUSR1")
        job.signal(signal.SIGTERM, batch=batch, tasks=not batch)
        await_notes(job, "cpus=32", "SIGUSR1", "SIGTERM")
        eventually(lambda: has_the_step(folder, "interrupted"))  # Slurm may kill it at any moment.
        end(folder, 0)
        assert job.shell.wait(120) == 1  # torchrun's status after a signal.
    assert has_the_step(folder, "interrupted")


FAILING = """
import os, sys, torch, gradwatch
model = torch.nn.Linear(1, 1)
with gradwatch.Watch(model, torch.optim.SGD(model.parameters())) as watch:
    model(torch.tensor([float(os.environ["VALUE"])])).backward()
    watch.step()
sys.exit(5)
"""


@pytest.mark.parametrize(("value", "status"), [("nan", 93), ("1", 1)])
def test_only_a_failure_that_is_no_incident_of_the_training_is_requeued(
    folder, submit, monkeypatch, value, status
):
    monkeypatch.setenv("VALUE", value)
    (folder / "train.py").write_text(FAILING)
    script = folder / "train.sbatch"
    script.write_text(RECIPE.read_text().replace("SECONDS >= 60", "SECONDS >= 0"))
    with submit(script) as job:
        assert job.shell.wait(120) == status, job.log.read_text()
    assert ("requeue 7" in job.log.read_text()) == (status != 93)


# It saves once, and then heeds no signal but USR1, until the file `end` is there.
RESUMING = """
import os, pathlib, signal, time
import torch, gradwatch

def note(what):
    with open("notes", "a") as file:
        print(what, file=file)

signal.signal(signal.SIGTERM, signal.SIG_IGN)
signal.signal(signal.SIGUSR1, lambda *_: note("SIGUSR1"))
model, path = torch.nn.Linear(1, 1), os.environ["RESUME_FROM"]
if path:
    model.load_state_dict(torch.load(path))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
with gradwatch.Watch(model, optimizer) as watch:
    model(torch.ones(1)).backward()
    watch.step(2.5)
    optimizer.step()
    torch.save(model.state_dict(), saved := os.environ["SLURM_JOB_ID"] + ".pt")
    watch.checkpoint(saved)
    note("from:" + os.path.basename(path))
    deadline = time.monotonic() + 120
    while not os.path.exists("end") and time.monotonic() < deadline:
        time.sleep(0.02)
"""


def test_a_job_that_was_killed_at_its_time_limit_is_resumed_under_a_new_number(folder, submit):
    (folder / "train.py").write_text(RESUMING)
    with submit() as job:
        await_notes(job, "from:")
        job.signal(signal.SIGUSR1, batch=True, tasks=False)
        await_notes(job, "from:", "SIGUSR1")
        job.signal(signal.SIGTERM, batch=True, tasks=True)
        eventually(lambda: has_the_step(folder, "interrupted"))
    shutil.rmtree(folder / "state")  # The next job gets other nodes.
    end(folder, 0)
    with submit(number=8) as job:
        assert job.shell.wait(120) == 0, job.log.read_text()
    assert (folder / "notes").read_text().split()[-1] == "from:7.pt"
    assert "requeue" not in job.log.read_text()

    for name in ("7.pt", "8.pt"):
        (folder / name).write_bytes(b"cut short")
    with submit(number=9) as job:
        assert job.shell.wait(120) == 1
    assert "not starting" in job.log.read_text() and "requeue" not in job.log.read_text()
    assert not (folder / "9.pt").exists()
