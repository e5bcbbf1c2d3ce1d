"""`replay --rows` on the layouts that training programs write: which rows, and what it says."""

import json
import math

import pytest

from harness.daemon import gradwatch
from harness.logs import read

LOSSES = [round(1 + 4 / (1 + i / 3), 4) for i in range(12)]
TENS = range(10, 130, 10)


def each(template, epoch_end="", epoch_start=""):
    """Three epochs of four rows. `step` runs from 10 to 120, and `batch` from 10 to 40."""
    text = ""
    for i, loss in enumerate(LOSSES):
        batch = 10 * (i % 4 + 1)
        whole = (epoch_start if batch == 10 else "") + template + "\n"
        whole += epoch_end if batch == 40 else ""
        fields = {"step": 10 * (i + 1), "batch": batch, "epoch": i // 4, "i": i}
        text += whole.format(loss=loss, norm=0.5, rule="-" * 20, **fields)
    return text


def expected(norm=None, steps=TENS):
    return [(1, step, loss, norm) for step, loss in zip(steps, LOSSES, strict=True)]


START_UP = """\
INFO - Mesh has the dimensions: ['batch', 'loss', 'ep']
INFO - Parameters: dense 100,200,300, sparse 1,200,300
INFO - Batch size 4, sequence length 2048, 300, warmup 20
"""
LINE = "step {step} | loss {loss} | grad_norm {norm}"
BOX = "{rule}\n| grad_norm | {norm} |\n| loss | {loss} |\n| step | {step} |\n{rule}"

WITH_NORM = {
    "start-up lines like a header": START_UP + each(LINE),
    "a first line of settings": '{"betas": [0.9, 0.95]}\n' + each(LINE) + '{"done": true}\n',
    "a job called test": "loss: 1\n" + each("[test] " + LINE) + "[test] end\n",
    "two programs": each(
        "steps: {step} loss: 9 iter time (s): 1.0\n"
        " iteration {step}/ 500 | lm loss: {loss} | grad norm: {norm} |"
    ),
    "numpy's numbers": each(
        "(Runner pid=7) step:{step} - actor/kl_loss:9 - actor/pg_loss:np.float64({loss})"
        " - critic/grad_norm:9 - actor/grad_norm:np.float64({norm})"
    ),
    "tensors in text": each("step {step} loss tensor({loss}, device='cuda:0') gnorm Array({norm})"),
    "tensors in a dict": each(
        "{{'step': {step}, 'loss': tensor([{loss}], grad_fn=<Mean>), 'grad_norm': [{norm}]}}"
    ),
    "tensors in a table": "step,loss,grad_norm\n"
    + each("{step},\"tensor({loss}, device='cuda:0')\",tensor({norm})"),
    "boxes": "training...\n" + each(BOX),
    "a key on each line": "loss: 9\n\n\n"
    + each("[step={step}/500]\n  grad_norm={norm}\n  loss={loss}", "  loss=9\n"),
    "the norm on the next line": each(
        "step {step} loss {loss}\ngrad_norm {norm}", "[eval] mean loss 9\n"
    ),
    "the step on the last line": each("loss: {loss}\ngrad_norm: {norm}\nstep: {step}"),
    "epochs in brackets": each(
        "INFO - Epoch(train) [{epoch}][ {batch}/40]  time: 0.3  loss: {loss}  grad_norm: {norm}",
        "INFO - Epoch(val) [{epoch}][ 5/5]  time: 0.3  loss: 9\n",
    ),
    "epochs in JSON": each(
        '{{"mode": "train", "epoch": {epoch}, "iter": {batch}, "loss": {loss}, "gnorm": {norm}}}',
        '{{"mode": "val", "epoch": {epoch}, "iter": 5, "loss": 9}}\n',
    ),
    "series": json.dumps({"step": list(TENS), "loss": LOSSES, "grad_norm": [0.5] * 12}),
    "numbered series": json.dumps(
        {
            "lm loss": {"start_step": 10, "step_interval": 10, "values": LOSSES},
            "grad-norm": {"values": dict.fromkeys(TENS, 0.5)},
        },
        indent=2,
    ),
    "a summary column": "Step,train/loss,train/grad_norm,train/train_loss\n"
    + each("{step},{loss},{norm},")
    + "120,,,9\n",
}

WITHOUT_NORM = {
    "an evaluation's own line": each(
        "iter {step}: loss {loss}, time 9.5ms", "step {step}: train loss 9, val loss 9\n"
    ),
    "labelled evaluations": each(
        "[train] step {step} loss {loss}", "[eval] step 1 loss 9\n[eval] step 2 loss 9\n"
    ),
    "a column of labels": "step,split,loss\n" + each("{step},val,9\n{step},train,{loss}"),
    "the step in a phrase": each("Loss at step {step}: {loss}", "Val loss at step {step}: 9\n"),
    "an evaluation on the same line": each("step {step} | val 9.5 | loss -> {loss}"),
    "the step first": each("{step} val 9\n{step} train {loss}"),
    "timm": each(
        "Train: {epoch} [ {batch}/40 ( 25%)]  Loss: {loss} (9.0)  Time: 0.5s, 20/s  LR: 1e-4",
        "Test: [   0/48]  Time: 0.1 (0.1)  Loss: 9 (9)\n",
    ),
    "two bare counters": each("[{epoch}/3][{batch}/40]\tLoss: {loss}"),
    "an epoch on each line": each("INFO Epoch [{epoch}/3], Step [{batch}/40], Loss: {loss}"),
    "an epoch above": each("batch {batch} loss {loss}", epoch_start="Starting epoch {epoch}\n"),
    "an epoch below": each("batch {batch} loss {loss}", epoch_end="Epoch {epoch} is done\n"),
    "epochs in a table": "epoch,step,loss\n" + each("{epoch},{batch},{loss}"),
    "a progress bar": each("\rSteps:  {i}%|##   | {step}/999 [00:05<00:45, 9it/s, loss={loss}]"),
    "lightning": "epoch,lr-Adam,step,train_loss_epoch,train_loss_step,val_loss\n"
    + each(",0.1,{step},,,\n{epoch},,{step},,{loss},", "{epoch},,{step},9,,9\n"),
    "stable-baselines": each(
        "{rule}\n| time/ | |\n|   iterations | {i} |\n|   total_timesteps | {step} |\n"
        "| train/ | |\n|   loss | {loss} |\n|   value_loss | 9 |\n{rule}"
    ),
}

DICT = "{{'loss': {loss}, 'learning_rate': 1e-05, 'epoch': 0.{step:03}}}"
PRINTED = each("\r {i}%|#  | {step}/120 [00:10<00:10, 1.00s/it]" + DICT)
COUNTED = {
    "the Trainer's output": PRINTED + "{'train_runtime': 5.0, 'train_loss': 9, 'epoch': 1.0}\n",
    "a notebook": json.dumps(
        [{"stream_name": "stdout", "time": 1, "data": line} for line in PRINTED.split("\n")]
    ),
    "keras's table": "epoch,accuracy,loss,val_loss\n" + each("{i},0.5,{loss},9"),
    "keras's history": json.dumps({"loss": LOSSES, "val_loss": [9] * 12}),
    "nested series": json.dumps({"train": {"loss": LOSSES}, "val": {"loss": [9] * 12}}),
    "keras's output": each("Epoch {i}/12\n50/50 - 1s - loss: {loss} - val_loss: 9"),
}


@pytest.mark.parametrize("layout", WITH_NORM)
def test_layouts_with_a_norm(folder, layout):
    assert read(folder, WITH_NORM[layout])[0] == expected(norm=0.5)


@pytest.mark.parametrize("layout", WITHOUT_NORM)
def test_layouts_without_a_norm(folder, layout):
    assert read(folder, WITHOUT_NORM[layout])[0] == expected()


@pytest.mark.parametrize("layout", COUNTED)
def test_layouts_without_a_step(folder, layout):
    assert read(folder, COUNTED[layout])[0] == expected(steps=range(12))


def test_an_epoch_that_counts_from_zero_is_as_long_as_its_rows_show(folder):
    log = "".join(f"epoch {i // 4} step {i % 4 * 10} loss {x}\n" for i, x in enumerate(LOSSES))
    assert read(folder, log)[0] == expected(steps=range(0, 120, 10))


def test_the_epoch_can_be_named_or_ignored(folder):
    log = "pass,step,loss\n" + each("{epoch},{batch},{loss}")
    rows, said = read(folder, log, "--epoch", "pass")
    assert rows == expected() and "numbered through" in said
    rows, said = read(folder, log.replace("pass", "epoch"), "--epoch", "none")
    assert rows[-1] == (3, 40, LOSSES[-1], None) and "goes back 2 times" in said


@pytest.mark.parametrize(
    ("epochs_and_steps", "attempts"),
    [
        ([(0, 10), (0, 20), (0, 30), (0, 40), (0, 50), (1, 40), (1, 50)], [1] * 5 + [2] * 2),
        ([(0, 10), (0, 20), (1, 20), (1, 30)], [1] * 3),
    ],
)
def test_steps_that_run_through_the_epochs_keep_their_numbers(folder, epochs_and_steps, attempts):
    log = "".join(f"epoch {epoch} step {step} loss 1\n" for epoch, step in epochs_and_steps)
    rows, _ = read(folder, log)
    assert [row[0] for row in rows] == attempts and rows[-1][1] == epochs_and_steps[-1][1]


def test_a_later_stage_may_use_other_names(folder):
    later = "Step 0 | Training loss: 7\nStep 1 | Training loss: 6\n"
    rows, said = read(folder, each("step {step} | loss: {loss}") + later)
    assert rows == [*expected(), (2, 0, 7, None), (2, 1, 6, None)]
    assert "loss from 'loss', then 'Training loss'" in said and "left out" not in said


def test_a_loss_that_is_far_rarer_than_the_norm_is_read(folder):
    log = "".join(
        f"step {i} grad_norm 1" + (" loss 2\n" if i % 50 == 0 else "\n") for i in range(200)
    )
    assert [row[1] for row in read(folder, log)[0] if row[2] == 2] == [0, 50, 100, 150]


def test_empty_cells_at_the_end_are_the_nan_of_pandas(folder):
    table = "step,loss,lr\n" + each("{step},{loss},0.1")
    rows, said = read(folder, table + "130,,0.1\n140,,0.1\n150,,0.1\n")
    assert rows[:12] == expected() and [math.isnan(row[2]) for row in rows[12:]] == [True] * 3
    assert "the last 3 rows are taken as NaN" in said and "left out" not in said


TABLE = "step,loss,grad_norm\n" + each("{step},{loss},{norm}")


@pytest.mark.parametrize(
    ("log", "message"),
    [
        ("step,loss,grad_norm\n" + each("{step},,{norm}"), "loss from 'loss', which is empty"),
        (TABLE + "130,,1\n140,,1\n150,,1\n", "no loss after step 120"),
        (TABLE + "130,1,\n140,1,\n150,1,\n", "no gradient norm after step 120"),
        (each(LINE) + "step 130\nstep 140\nstep 150\n", "no loss after step 120"),
        (TABLE.replace(f"\n50,{LOSSES[4]},0.5", "\n50,,"), "left out 1 line with no loss or"),
        (TABLE + "mean,1,1\nbest,1,1\n", "left out 2 lines with a loss or a norm, but no step"),
        (each(LINE) + "loss 1\n", "left out 1 line with a loss or a norm, but no step"),
        (each(LINE) + "step 130 | mlm_loss 1\n" * 2, "under another name, such as 'mlm_loss'"),
        (each(LINE) + "Test: step 1 | loss 9\n", "left out 1 line of evaluation"),
        (each("step 1 loss {loss}"), "left out 11 lines with another loss for the same step"),
    ],
)
def test_what_is_not_read_is_said(folder, log, message):
    assert message in read(folder, log)[1]


@pytest.mark.parametrize("log", [TABLE, each(LINE), each(BOX), each(LINE + "\n" + LINE)])
def test_a_log_that_is_read_whole_gets_one_line(folder, log):
    assert len(read(folder, log)[1].splitlines()) == 1


BANNER = "==== Training Loss (Wed Jan 15 12:00:00 2025) ====\n"
GAN = BANNER + each("(epoch: {epoch}, iters: {batch}, time: 0.2) D_A: 9 G_A: {loss}") + BANNER


@pytest.mark.parametrize(
    ("log", "question", "answer"),
    [
        (GAN, "Is the loss 'D_A' or 'G_A'?", "G_A"),
        ("Wall time,Step,Value\n" + each("1.5,{step},{loss}"), "Is the loss 'Value'?", "Value"),
        (each("step:{step} val_loss:{loss} time:5ms"), "Is the loss 'val_loss'?", "val_loss"),
        (
            "step,train/box_loss,train/cls_loss,val/box_loss\n" + each("{step},{loss},9,9"),
            "both 'train/box_loss' and 'train/cls_loss' could be the loss",
            "train/box_loss",
        ),
    ],
)
def test_a_doubt_is_a_question_whose_answer_works(folder, log, question, answer):
    assert read(folder, log, "--loss", answer)[0] == expected()
    done = gradwatch("replay", folder / "log", "--rows", check=False)
    assert (done.returncode, done.stdout) == (1, "") and question in done.stderr
