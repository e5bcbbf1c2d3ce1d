"""A resume says what it has lost, and a faithful one says nothing."""

import functools
import random

import pytest
import torch
from torch.optim import lr_scheduler

import gradwatch
from harness.models import Model, batch, loss_of

OPTIMIZERS = [
    functools.partial(torch.optim.AdamW, lr=3e-3),
    functools.partial(torch.optim.Adam, lr=1e-3, amsgrad=True),
    functools.partial(torch.optim.SGD, lr=0.03, momentum=0.9),
    functools.partial(torch.optim.SGD, lr=0.05),
    functools.partial(torch.optim.RMSprop, lr=1e-3),
]
SCHEDULES = [
    lambda it: lr_scheduler.LambdaLR(it, lambda n: min((n + 1) / 40, 1 - n / 2000)),
    lambda it: lr_scheduler.CosineAnnealingLR(it, 600),
    lambda it: lr_scheduler.StepLR(it, 45, 0.5),
    lambda it: lr_scheduler.CosineAnnealingWarmRestarts(it, 35),
    lambda it: lr_scheduler.ConstantLR(it, 1.0),
]


def attempt(path, steps, *, kinds=(0, 0), numbered=True, forgets=(), shift=0, **options):
    """Trains from the checkpoint at `path`, if there is one, and saves over it."""
    model = Model(depth=1)
    optimizer = OPTIMIZERS[kinds[0]](model.parameters())
    schedule = SCHEDULES[kinds[1]](optimizer)
    parts = {"model": model, "optimizer": optimizer, "schedule": schedule}
    saved = torch.load(path) if path.exists() else {"step": 0}
    for name in parts.keys() & saved.keys() - set(forgets):
        parts[name].load_state_dict(saved[name])
    if forgets == ["optimizer"]:
        optimizer.param_groups[0]["lr"] = schedule.get_last_lr()[0]
    with gradwatch.Watch(model, optimizer, **options) as watch:
        for step in range(saved["step"] + 1, saved["step"] + 1 + steps):
            (loss := loss_of(model, batch(step)) + shift).backward()
            watch.step(loss, step if numbered else None)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        torch.save({name: part.state_dict() for name, part in parts.items()} | {"step": step}, path)
        watch.checkpoint(path)


def mismatches(daemon):
    return [each for each in daemon.incidents() if each["kind"] == "resume_mismatch"]


@pytest.mark.parametrize("seed", range(10))
def test_twenty_faithful_resumes_raise_no_mismatch(daemon, folder, seed):
    rng = random.Random(seed)
    lengths = [rng.choice((1, 2, rng.randint(3, 50), rng.randint(3, 50))) for _ in range(21)]
    for steps in lengths:
        attempt(folder / "last", steps, kinds=(seed % 5, seed // 2), numbered=seed % 3 > 0)
    assert mismatches(daemon) == []
    first = int(seed % 3 > 0)  # That the numbers go on shows that each was seen to be a resume.
    assert [row["step"] for row in daemon.steps()] == list(range(first, first + sum(lengths)))
    assert daemon.run("checkpoint") == f"{folder}/last\n"


@pytest.mark.parametrize(
    ("fault", "severity", "words"),
    [
        ({"forgets": ["model"]}, "critical", "the weights are not those of that step"),
        ({"forgets": ["optimizer"]}, "warning", "the optimizer's state was lost"),
        ({"forgets": ["schedule"]}, "warning", "the scheduler's state"),
        ({"shift": 3}, "warning", "in the code or in the data"),
    ],
)
def test_a_mismatch_says_what_was_lost(daemon, folder, fault, severity, words):
    attempt(folder / "last", 150)
    attempt(folder / "last", 5, **fault)
    (incident,) = mismatches(daemon)
    assert (incident["severity"], incident["first_step"]) == (severity, 151)
    assert words in incident["message"]
    others = {"weights are not", "optimizer's state", "scheduler's state", "or in the data"}
    assert sum(each in incident["message"] for each in others) == 1


def test_a_script_that_begins_again_while_the_loss_falls_steeply_is_critical(daemon, folder):
    attempt(folder / "last", 22, kinds=(0, 4))
    attempt(folder / "new", 5, kinds=(0, 4), resumed_from=folder / "last")
    assert [each["severity"] for each in mismatches(daemon)] == ["critical"]


def test_a_loaded_path_shows_lost_weights_where_there_are_no_step_numbers(daemon, folder):
    attempt(folder / "last", 150, numbered=False)
    (folder / "copy").write_bytes((folder / "last").read_bytes())
    attempt(folder / "copy", 5, numbered=False, forgets=["model"], resumed_from=folder / "last")
    assert [each["severity"] for each in mismatches(daemon)] == ["critical"]
    assert daemon.run("checkpoint") == f"{folder}/last\n"
