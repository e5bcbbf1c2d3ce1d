"""`replay` on the event files that PyTorch's SummaryWriter writes, whole and damaged."""

import math

import pytest
import torch

from harness.daemon import gradwatch, refusal

tensorboard = pytest.importorskip("torch.utils.tensorboard")

ROWS = [f"1,{step},{4.5 - step / 8:g},0.25" for step in range(1, 20, 2)]


def write(folder, tag="train/loss", first=1, **style):
    with tensorboard.SummaryWriter(folder) as writer:
        writer.add_text("settings", "loss: 9")
        for step in range(first, first + 19, 2):
            writer.add_scalar(tag, 4.5 - (step - first + 1) / 8, step, **style)
            writer.add_scalar(f"{tag} vs samples", 9, 512 * step, **style)
            writer.add_histogram("weights", torch.arange(9.0), step)
            writer.add_scalar("eval/loss", 9, step, **style)
            writer.add_scalar("train/grad_norm", 0.25, step, **style)
    (path,) = folder.glob("events.*")
    return path


def rows(path, *flags):
    done = gradwatch("replay", path, "--rows", *flags)
    return done.stdout.splitlines()[1:], done.stderr


@pytest.mark.parametrize(
    "style", [{}, {"new_style": True}, {"new_style": True, "double_precision": True}]
)
def test_scalars_are_read_in_each_encoding(folder, style):
    assert rows(write(folder, **style))[0] == ROWS


def test_a_step_keeps_more_digits_than_a_float_has(folder):
    assert rows(write(folder, first=2**40 + 1))[0][0].startswith(f"1,{2**40 + 1},")


def test_a_tag_can_be_named(folder):
    path = write(folder, tag="nll")
    assert "no loss (--loss names one)" in rows(path)[1]
    assert rows(path, "--loss", "nll")[0] == ROWS


def test_scalars_without_a_step_can_be_counted(folder):
    with tensorboard.SummaryWriter(folder) as writer:
        for loss in (3, 2, math.inf):
            writer.add_scalar("loss", loss)
    (path,) = folder.glob("events.*")
    assert "--step none reads every line" in rows(path)[1]
    assert [float(row.split(",")[2]) for row in rows(path, "--step", "none")[0]] == [3, 2, math.inf]


@pytest.mark.parametrize("missing", [1, 4, 20, 45])
def test_a_file_that_is_still_being_written_is_read_up_to_its_last_event(folder, missing):
    path = write(folder)
    path.write_bytes(path.read_bytes()[:-missing])
    found, said = rows(path)
    assert found == [*ROWS[:-1], ROWS[-1].removesuffix("0.25")] and "cut off" in said


@pytest.mark.parametrize("offset", [-2, -10, -45])
def test_a_damaged_event_is_refused_with_its_number(folder, offset):
    path = write(folder)
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)
    assert refusal("replay", path).endswith("event 52 is damaged")
