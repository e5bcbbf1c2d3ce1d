"""`replay` on logs whose steps are rounded, or do not tell the lines apart."""

import pytest

from harness.daemon import gradwatch
from harness.logs import read


def short(step, digits=0):
    if step < 1000:
        return str(step)
    return f"{step / 1e3:.{digits}f}K" if step < 1e6 else f"{step / 1e6:.{digits}f}M"


def log_of(steps, write=short):
    return "".join(
        f"INFO train.py:9 step:{write(step)} smpl:{short(8 * step)} ep:{short(step // 9)}"
        f" loss:{1 + 1 / step} grdn:0.5\n"
        for step in steps
    )


def steps_in(folder, log):
    return [row[1] for row in read(folder, log)[0]]


@pytest.mark.parametrize("digits", [0, 1])
@pytest.mark.parametrize("stride", [1, 10, 50, 100, 128, 200, 250, 500, 1000, 5000])
def test_rounded_steps_go_on_at_the_stride_of_the_exact_ones(folder, stride, digits):
    steps = range(stride, 21_000, stride)
    rows, said = read(folder, log_of(steps, lambda step: short(step, digits)))
    assert rows == [(1, step, pytest.approx(1 + 1 / step), 0.5) for step in steps]
    assert "are rounded" in said and "left out" not in said


RUNS = {
    "resumed": range(20_200, 26_000, 200),
    "resumed, with ties": range(20_250, 26_000, 250),
    "into the millions": range(990_100, 1_700_000, 100),
    "a restart": [*range(200, 7_600, 200), *range(5_200, 9_000, 200)],
    "a restart that fails at once": [*range(200, 7_600, 200), 5_200],
    "a restart from the start": [*range(200, 3_000, 200), *range(200, 3_000, 200)],
    "another stride": [*range(200, 5_500, 200), *range(5_500, 9_000, 50)],
    "a gap": [*range(200, 3_000, 200), *range(8_200, 12_000, 200)],
}


@pytest.mark.parametrize("run", RUNS)
def test_rounded_steps_are_worked_out(folder, run):
    assert steps_in(folder, log_of(RUNS[run])) == list(RUNS[run])


@pytest.mark.parametrize("added", [0, 500])
def test_other_ways_to_round(folder, added):
    steps = range(100, 6000, 100)
    log = log_of(steps, lambda step: step if step < 1000 else f"{(step + added) // 1000}k")
    assert steps_in(folder, log) == list(steps)


def test_lines_that_are_written_twice(folder):
    steps = range(200, 6000, 200)
    assert steps_in(folder, log_of(sorted([*steps, *steps]))) == list(steps)


def test_uneven_steps_stay_within_the_rounding(folder):
    steps = [i * i for i in range(30, 150)]
    found = steps_in(folder, log_of(steps))
    assert [short(int(step)) for step in found] == list(map(short, steps))
    assert found == sorted(set(found))


def test_a_table_may_round_its_steps_too(folder):
    assert steps_in(folder, "step,loss\n900,3\n1k,2\n1.1k,1\n1.2k,1\n") == [900, 1000, 1100, 1200]


def lines(template, count=40):
    return "".join(template.format(i=i, ten=i // 10, loss=3 - i / 100) + "\n" for i in range(count))


PLAIN = "step {i} loss {loss}"
UNREAD = {
    "no steps": (lines(PLAIN, 5) + lines("loss {loss}"), "40 of the 45 lines", "--step none"),
    "coarse steps": (lines("step {ten} loss {loss}"), "36 of the 40 lines", "--step none"),
    "another name": (lines(PLAIN, 9) + lines("mlm_loss {loss}"), "39 of the 48", "--loss mlm_loss"),
    "a last NaN": (lines(PLAIN) + "loss nan\n", "the last loss is not finite", "--step none"),
}


@pytest.mark.parametrize("case", UNREAD)
def test_no_verdict_is_given_on_a_part_of_the_log(folder, case):
    log, why, remedy = UNREAD[case]
    out = gradwatch("replay", "-", "-o", folder / "page.html", input=log).stdout
    assert "no verdict" in out and why in out and remedy.split()[0] in out
    assert "finished" not in out
    assert '"verdict":"no verdict"' in (folder / "page.html").read_text()
    assert why in gradwatch("replay", "-", "--json", input=log).stderr
    assert "no verdict" not in gradwatch("replay", "-", *remedy.split(), input=log).stdout


@pytest.mark.parametrize(
    "log",
    [
        lines(PLAIN) + lines("loss {loss}", 30),
        lines("\n".join(f"[rank{rank}] {PLAIN}{rank}" for rank in range(4))),
        "step,rank,loss\n" + lines("{i},0,{loss}\n{i},1,5\n{i},2,6"),
        lines(PLAIN + "\nstep {i} aux_loss 1\nstep {i} z_loss 1"),
        lines(PLAIN + "\n[eval] step 1 loss 9" * 3),
    ],
)
def test_other_ranks_other_terms_and_evaluations_cost_no_verdict(log):
    assert "finished (40 rows" in gradwatch("replay", "-", input=log).stdout
