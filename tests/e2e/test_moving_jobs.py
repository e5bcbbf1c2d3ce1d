"""Real ranks under `run --resume`, on nodes whose stores last for one attempt."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from harness.daemon import BINARY, gradwatch

# It runs up to the step END, where FAULT may happen. Rank 0 saves after every tenth step.
TRAINER = """
import os, sys, time, torch, torch.distributed as dist, gradwatch
os.environ["GRADWATCH_OWNER"] = "set too late"
end, fault = int(sys.argv[1]), sys.argv[2]
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
meeting = "file://" + os.environ["MEETING"] + fault
dist.init_process_group("gloo", meeting, rank=rank, world_size=size)
torch.manual_seed(0)
model, first = torch.nn.Linear(4, 1), 0
if path := os.environ["RESUME_FROM"]:
    model.load_state_dict(torch.load(path))
    first = int(os.path.basename(path)) + 1
optimizer = torch.optim.SGD(model.parameters(), 0.05)
wrapped = torch.nn.parallel.DistributedDataParallel(model)
with gradwatch.Watch(wrapped, optimizer) as watch:
    for step in range(first, end + 1):
        batch = torch.ones(1, 4) * (float("nan") if (step, fault, rank) == (end, "nan", 1) else 0.3)
        if (step, fault) == (end, "crash"):
            raise OSError("no data")
        loss = (wrapped(batch) - 3).square().sum()
        loss.backward()
        watch.step(loss, step)
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 9 and rank == 0:
            torch.save(model.state_dict(), str(step))
            watch.checkpoint(str(step))
        time.sleep(0.02)
"""


@pytest.fixture
def start(folder, monkeypatch):
    monkeypatch.setenv("GRADWATCH_ARCHIVE", str(folder / "archive"))
    monkeypatch.setenv("GRADWATCH_JOB", "job")
    monkeypatch.chdir(folder)
    (folder / "train.py").write_text(TRAINER)

    def start(line, nodes):
        """Returns each node's status and log."""
        place = Path(tempfile.mkdtemp(dir=folder))
        words = [BINARY, "run", "--resume", "--stop-on=critical", "--http=127.0.0.1:0"]
        shell = ["sh", "-c", line.replace("train", f"{sys.executable} train.py")]
        shared = {**os.environ, "WORLD_SIZE": str(nodes), "MEETING": f"{place}/meeting"}
        running = [
            subprocess.Popen(
                [*words, f"--data={place}/{n}", "--", *shell],
                env={**shared, "RANK": str(n), "LOCAL_WORLD_SIZE": "1", "GRADWATCH_HOST": f"n{n}"},
                stderr=subprocess.PIPE,
                text=True,
            )
            for n in range(nodes)
        ]
        logs = [each.communicate(timeout=120)[1] for each in running]
        return [each.returncode for each in running], logs

    return start


def test_an_old_checkpoint_is_not_named_where_rank_0s_newer_ones_are_not_known(start, folder):
    assert start("train 12 none", 2)[0] == [0, 0]
    statuses, logs = start("train 35 nan", 2)
    assert statuses == [93, 93] and f"resuming from {folder}/9" in logs[1]
    assert f"use {folder}/29 " in logs[0] and ": use " not in logs[1]
    assert gradwatch("checkpoint").stdout == f"{folder}/29\n"

    max(folder.glob("archive/*/job/*/heads/0_*")).unlink()
    done = gradwatch("checkpoint", check=False)
    assert (done.returncode, done.stdout) == (3, "") and "a newer one may have" in done.stderr


def test_a_launchers_own_restart_that_begins_again_is_stopped(start, folder):
    statuses, (log,) = start("train 25 crash || train 500 none", 1)
    assert statuses == [93] and "resume_mismatch" in log
