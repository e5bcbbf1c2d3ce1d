"""A checkpoint is named only while its files are as they were saved."""

import os
import shutil
import sys
import threading

import pytest
import torch
import torch.distributed.checkpoint as dcp

import gradwatch
from harness import attaching, eventually
from harness.daemon import gradwatch as command
from harness.models import Model, at, break_forward, train


@pytest.fixture
def job(daemon):
    model = Model(depth=1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with gradwatch.Watch(model, optimizer) as watch:
        yield model, optimizer, watch


def ask(daemon):
    done = command("checkpoint", "--data", daemon.data, check=False)
    return done.returncode, done.stdout.strip() or done.stderr


def flip_a_byte(path):
    with path.open("r+b") as file:
        file.seek(5000)
        byte = file.read(1)
        file.seek(5000)
        file.write(bytes([byte[0] ^ 1]))


@pytest.mark.parametrize(
    "damage", [os.unlink, lambda path: os.truncate(path, 5000), flip_a_byte], ids=range(3)
)
def test_an_open_alert_gives_up_a_checkpoint_that_is_damaged(daemon, folder, job, damage):
    model, optimizer, watch = job
    for last in (10, 20):
        train(model, optimizer, watch, range(last - 9, last + 1))
        (folder / f"{last}").mkdir()
        torch.save(model.state_dict(), folder / f"{last}/weights")
        (folder / f"{last}/config").write_text("{}")
        watch.checkpoint(folder / f"{last}")
    train(model, optimizer, watch, range(21, 30), fault=at(25, break_forward, model.blocks[0].up))
    eventually(lambda: daemon.metric("safe_checkpoint_step") == 20)
    (folder / "20/evaluation").write_text("It may be added to.")
    shutil.move(
        shutil.copytree(folder / "20", folder / "new", copy_function=shutil.copy), folder / "2"
    )
    shutil.rmtree(folder / "20")
    (folder / "2").rename(folder / "20")
    assert ask(daemon) == (0, f"{folder}/20")

    damage(folder / "20/weights")
    assert ask(daemon) == (0, f"{folder}/10")
    assert daemon.incidents()[0]["checkpoint"] == f"{folder}/10"
    eventually(lambda: daemon.metric("safe_checkpoint_step") == 10)
    assert f"{folder}/20" not in daemon.get("/metrics")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_save_in_the_background_counts_once_it_is_complete(daemon, folder, job):
    model, optimizer, watch = job
    release = threading.Event()

    class Slow(dcp.FileSystemWriter):
        def finish(self, *arguments, **options):
            release.wait(60)
            super().finish(*arguments, **options)

    train(model, optimizer, watch, range(1, 11))
    dcp.save(model.state_dict(), checkpoint_id=folder / "10")
    watch.checkpoint(folder / "10")
    train(model, optimizer, watch, range(11, 21))
    state = {name: value.clone() for name, value in model.state_dict().items()}
    options = {"storage_writer": Slow(folder / "20")}
    saver = threading.Thread(target=dcp.save, args=[state], kwargs=options)
    saver.start()
    watch.checkpoint(folder / "20")
    train(model, optimizer, watch, range(21, 26))
    eventually(lambda: len(daemon.steps()) == 25 and list(folder.glob("20/*.distcp")))
    assert ask(daemon) == (0, f"{folder}/10")
    release.set()
    saver.join()
    eventually(lambda: ask(daemon) == (0, f"{folder}/20"))


def bytes_read():
    with open("/proc/self/io") as file:
        return int(file.readline().split()[1])


def test_little_is_read_of_a_huge_checkpoint(daemon, folder, job):
    model, optimizer, watch = job
    (folder / "huge").mkdir()
    for shard in range(100):
        (folder / f"huge/{shard}").touch()
        os.truncate(folder / f"huge/{shard}", 10 << 30)
    train(model, optimizer, watch, 3)
    before = bytes_read()
    watch.checkpoint(folder / "huge")
    train(model, optimizer, watch, range(3, 6))
    watch.close()
    assert 1 << 20 < bytes_read() - before <= 64 << 20
    done = command("checkpoint", "--data", daemon.data)
    assert (done.stdout, done.stderr) == (f"{folder}/huge\n", "")


SAVES_IN_THE_END = """
import atexit, torch
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
atexit.register(torch.save, model.state_dict(), "last.pt")
try:
    for step in range(100):
        model(torch.full((1, 2), float("nan") if step == 5 else 1.0)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.save(model.state_dict(), "last.pt")
finally:
    torch.save(model.state_dict(), "last.pt")
"""


def test_an_unedited_script_saves_nothing_after_a_stop(folder):
    done = attaching.run(folder, "--stop-on", "critical", script=SAVES_IN_THE_END)
    assert done.returncode == 93, done.stderr
    assert all(each.isfinite().all() for each in torch.load(folder / "last.pt").values())


@pytest.mark.parametrize(
    ("save", "status", "why"),
    [("torch.save", 1, "saved over"), ("(lambda *unseen: None)", 3, "has seen no save")],
)
def test_run_does_not_start_over_the_saves_of_an_attached_loop(folder, save, status, why):
    script = SAVES_IN_THE_END.replace("torch.save", save)
    assert attaching.run(folder, "--resume", script=script).returncode == 0
    done = attaching.run(folder, "--resume", script=script)
    assert done.returncode == status and why in done.stderr


RESUMES = """
import os, sys, torch, gradwatch
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
print("from", path := os.environ["RESUME_FROM"])
if path:
    model.load_state_dict(torch.load(path))
with gradwatch.Watch(model, optimizer) as watch:
    model(torch.ones(1, 2)).sum().backward()
    watch.step()
    optimizer.step()
    torch.save(model.state_dict(), sys.argv[1])
    watch.checkpoint(sys.argv[1])
"""


def test_run_resumes_or_starts_nothing(folder):
    def run(name):
        flags = "--resume", "--data", folder / "data", "--http=127.0.0.1:0"
        done = command(
            "run", *flags, "--", sys.executable, "-c", RESUMES, folder / name, check=False
        )
        return done.returncode, done.stdout

    assert run("a") == (0, "from \n")
    assert run("b") == (0, f"from {folder}/a\n")
    (folder / "b").write_text("another's")
    assert run("c") == (0, f"from {folder}/a\n")
    (folder / "a").unlink()
    (folder / "c").unlink()
    assert run("d") == (1, "")
    os.truncate(folder / "data/gradwatch.db", 5000)
    assert run("d") == (3, "")
