"""The same run, saved in many ways, gives the same incidents."""

import json
import math
import random

import pytest

from harness import ROOT
from harness.daemon import gradwatch, refusal, strict_json


def run():
    rng = random.Random(0)
    rows = [
        (10 * i, 2 + 5 / (1 + i) + rng.random() / 20, 0.5 + rng.random() / 10) for i in range(200)
    ]
    rows[120] = (1200, rows[120][1], 1250.5)
    rows[196:] = [(10 * i, math.nan, math.nan) for i in range(196, 200)]
    return rows


EXPECTED = [("grad_spike", "warning", 1200), ("overflow", "critical", 1960)]


def table(header="step,loss,grad_norm", line="{},{:.5f},{:.5f}", end="\n"):
    return end.join([header, *(line.format(*row) for row in run())]) + end


def lines(template, between=""):
    return "".join(template.format(*row) + "\n" + between for row in run())


ENTRIES = [{"epoch": 0.1, "grad_norm": g, "loss": loss, "step": step} for step, loss, g in run()]
STATE = {
    "global_step": 1990,
    "log_history": [*ENTRIES, {"step": 1990, "train_loss": 9, "eval_loss": 9}],
}
WANDB = '"Step","a - train/loss","a - train/loss__MIN","a - grad_norm","a - grad_norm__MAX"'

FORMS = {
    "csv": table(),
    "tabs, other headers": table("Iteration\tTraining Loss\tGradNorm", "{}\t{}\t{}"),
    "decimal commas": table("step;loss;grad_norm", "{};{:.3f};{:.3f}").replace(".", ","),
    "quoted decimal commas": table(line='{},"{:.5f}","{:.5f}"').replace(".", ","),
    "grouped digits": table(line='"{:,}",{:.5f},"{:,.5f}"'),
    "points in steps": table("step;loss;grad_norm", "{:,};{:.5f};{:.5f}").replace(",", "."),
    "bom and crlf": "\ufeff" + table(end="\r\n"),
    "cr": table(end="\r"),
    "utf-16": table().replace(",", "\t").encode("utf-16"),
    "titles and a footer": "sep=,\nTraining loss,run 3,\n\n" + table() + ",,\nTotal,7,7\n",
    "other nan": table().replace("nan", "-1.#QNAN"),
    "evaluation between": table("step,val_loss,loss,grad_norm", "{0},,{1},{2}\n{0},99,,"),
    "a line for each metric": table(line="{0},{1},\n{0},,{2}"),
    "a note with a line break": table("step,note,loss,grad_norm", '{},"a,\n""b""",{},{}'),
    "weights & biases": table(WANDB, '"{0}","{1}","0","{2}","1e9"'),
    "cut off": table() + "2000,2.",
    "json lines, cut off": "".join(json.dumps(entry) + "\n" for entry in ENTRIES) + '{"step": 20',
    "nested json lines": lines(
        '{{"step": {}, "train": {{"loss": "{}", "grad_norm": "{}"}}, "x": [1]}}'
    ),
    "trainer state": json.dumps(STATE, indent=2),
    "trainer state on one line, cut off": json.dumps(STATE)[:-30],
    "megatron": "loss_scale ....... 4096\n"
    + lines(
        " iteration {:8}/  5000 | elapsed time per iteration (ms): 15.9 | lm loss: {:E}"
        " | loss scale: 1.0 | grad norm: {:.3f} | number of nan iterations:   0 |",
        " validation loss at iteration 5 | lm loss value: 9.9E+01 |\n",
    ),
    "torchtitan": lines(
        "[rank0]:[titan] 2025-01-02 10:11:12,345 - root - INFO - \x1b[31mstep: {:2}"
        "  \x1b[32mloss: {:7.4f}  \x1b[38;2;180;60;0mgrad_norm: {:7.4f}"
        "  \x1b[36mmemory: 1.2GiB(3.4%)  tps: 12,345\x1b[39m"
    ),
    "llm.c": lines("s:{} trl:{:.4f} lr:0.000001 norm:{:.2f}", "s:0 tel:11.0\n"),
    "llm.c's terminal": lines("step {:4}/2000 | loss {:f} (+nanz)| norm {:.4f} (+0.50z)| lr 8e-07"),
}


def replay(folder, content, *flags):
    path = folder / "run.log"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return gradwatch("replay", path, "--json", *flags, check=False)


def found(done):
    assert done.returncode == 0, done.stderr
    return [
        (each["kind"], each["severity"], each["first_step"]) for each in strict_json(done.stdout)
    ]


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_incidents(folder, form):
    done = replay(folder, FORMS[form])
    assert found(done) == EXPECTED
    assert "read 200 rows" in done.stderr
    assert ("cut off" in done.stderr) == ("cut off" in form)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "it is empty"),
        (b"\x1f\x8b\x08", "compressed"),
        ("a,b\n1,2\n", "give --step, --loss and --grad-norm"),
        (table().replace(".", ","), "decimal commas need quotes"),
        (table().replace("\n500,", "\n500,x"), "line 52: 'x2."),
        (table().replace("\n500,", "\nfive,"), "line 52: 'five' in 'step' is not a step"),
        (table("step,a - loss,b - loss"), "both 'a - loss' and 'b - loss'"),
        ("step,loss\n" + "".join(f"{99 - i},1\n" for i in range(99)), "not in order"),
        pytest.param("x" * (3 << 20), "line 1 is longer than 1 MiB", id="long line"),
        pytest.param('[{"a": "' + "x" * (3 << 20), "entry 1 is larger than 1 MiB", id="long entry"),
        pytest.param('{"loss": [' + "1, " * (6 << 20), "more than 16 MiB", id="long series"),
        ('{"loss": [3, 2, 1', "its JSON is damaged or cut off"),
        pytest.param(
            "step,loss\n" + "".join(f"{i % 6},1\n" for i in range(60_006)),
            "more than 10000 restarts",
            id="restarts",
        ),
    ],
)
def test_what_cannot_be_read_rightly_is_refused_with_its_cause(folder, content, cause):
    done = replay(folder, content)
    assert (done.returncode, done.stdout) == (1, "")
    assert cause in done.stderr


def test_flags_name_the_columns(folder):
    done = replay(folder, table("t,ce,g"), "--step", "t", "--loss", "ce", "--grad-norm", "g")
    assert found(done) == EXPECTED
    assert "step from 't'; loss from 'ce'; gradient norm from 'g'" in done.stderr
    assert "near names: grad_norm" in replay(folder, table(), "--grad-norm", "gradnorm").stderr


def losses(values):
    return "step,loss\n" + "".join(f"{step},{value}\n" for step, value in enumerate(values))


def test_a_file_over_the_limit_is_refused_before_it_is_read(folder):
    with (folder / "log").open("w") as file:
        file.truncate((16 << 30) + 1)
    assert "larger than 16 GiB" in refusal("replay", folder / "log")


@pytest.mark.parametrize(
    ("name", "flags", "pages"),
    [
        ("loss", [], True),
        ("loss", ["--objective", "other"], False),
        ("policy_loss", [], False),
        ("policy_loss", ["--objective", "minimize"], True),
    ],
)
def test_a_rise_pages_only_if_the_loss_is_meant_to_fall(folder, name, flags, pages):
    rng = random.Random(0)
    values = [2 + abs(i - 500) / 200 + rng.gauss(0, 0.02) for i in range(1500)]
    done = replay(folder, losses(values).replace("loss", name), *flags)
    assert any(severity == "critical" for _, severity, _ in found(done)) == pages
    assert ("RL or a GAN" in done.stderr) == (name == "policy_loss" and not flags)


SHAPES = {
    "noisy": lambda i, rng: (1 + 3 * math.exp(-i / 300)) * rng.lognormvariate(0, 0.5),
    "near zero": lambda i, rng: 2 * math.exp(-i / 80) + 1e-5 * rng.lognormvariate(0, 2),
    "negative": lambda i, rng: -3 + 5 * math.exp(-i / 300) + rng.gauss(0, 0.1),
    "through zero": lambda i, rng: 1 - i / 1500 + rng.gauss(0, 0.05),
    "stairs": lambda i, rng: 2 * 0.6 ** (i // 600) * (1 + i % 600 / 6000) + rng.gauss(0, 0.02),
    "around zero": lambda i, rng: rng.gauss(0, 0.01) + i * 1e-5,
}


@pytest.mark.parametrize("shape", SHAPES)
def test_odd_losses_do_not_page_and_still_diverge(folder, shape):
    for seed in range(5):
        rng = random.Random(seed)
        values = [SHAPES[shape](i, rng) for i in range(3000)]
        incidents = found(replay(folder, losses(values)))
        assert len(incidents) <= 3 and all(severity != "critical" for _, severity, _ in incidents)
        diverged = found(replay(folder, losses(values[:2500] + [5 + v for v in values[2500:]])))
        assert diverged[-1][:2] == ("divergence", "critical") and 2470 < diverged[-1][2] <= 2500


def test_a_loss_spike_that_recovers_and_a_skipped_step_do_not_page(folder):
    rng = random.Random(0)
    values = [3 + 4 * math.exp(-i / 50) + rng.gauss(0, 0.02) for i in range(900)]
    values[500:] = [value + 3 * math.exp(-i / 25) for i, value in enumerate(values[500:])]
    values[800] = math.nan
    assert found(replay(folder, losses(values))) == [
        ("loss_spike", "warning", 500),
        ("overflow", "warning", 800),
    ]


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (
            "\ngrad_norm_limt: 5",
            "line 2: no setting matches 'grad_norm_limt'; near names: grad_norm_limit",
        ),
        (
            "jobs:\n  a:\n    headroom_share: 7",
            "line 3: headroom_share must be a number above 0 and at most 1",
        ),
        ("stall_after: soon", "line 1: stall_after must be a time"),
        ("silence: [stal]", "line 1: no incident kind matches 'stal'; near names: stall"),
        ("severity:\n  stall: loud", "line 2: no severity matches 'loud'"),
        ("stall_after: 1\nstall_after: 2", "line 2: stall_after is given twice"),
        ("a: [", "line 1"),
    ],
)
def test_a_bad_config_is_refused_with_its_line(folder, config, cause):
    (folder / "config.yml").write_text(config)
    assert cause in replay(folder, table(), "--config", folder / "config.yml").stderr


def test_the_shipped_config_is_the_defaults(folder):
    shipped = replay(folder, table(), "--config", ROOT / "deploy/gradwatch.yml")
    assert shipped.stdout == replay(folder, table()).stdout != ""


def test_a_step_in_two_rows_of_which_one_names_the_epoch_is_no_new_epoch():
    rows = "".join(f",,{step},1.5\n{step // 3},2.5,{step},\n" for step in range(9))
    read = gradwatch("replay", "-", "--rows", input="epoch,loss,step,grad_norm\n" + rows).stdout
    assert read.splitlines()[1:] == [f"1,{step},2.5,1.5" for step in range(9)]
