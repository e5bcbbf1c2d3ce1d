"""`replay` on progress bars: those that tqdm really draws, and those of Keras."""

import io
import json
import math

import pytest

from harness.logs import read

tqdm = pytest.importorskip("tqdm").tqdm

# One is skipped by a loss scaler, two are equal by chance, and the run ends in NaN.
LOSSES = [5.5, 4.5, 4.0, math.nan, 3.5, 3.25, 3.25, 3.0, 2.75, 2.5, math.nan, math.nan]
EPOCHS = [LOSSES[:4], LOSSES[4:8], LOSSES[8:]]


def assert_rows(folder, log, steps, losses=LOSSES):
    rows, said = read(folder, log)
    assert [(*row[:2], str(row[2])) for row in rows] == [
        (1, step, str(loss)) for step, loss in zip(steps, losses, strict=True)
    ]
    assert "no verdict" not in said and "another loss" not in said


def drawn(loop, **options):
    out = io.StringIO()
    options = {"file": out, "mininterval": 0, "miniters": 1} | options
    loop(lambda *args, **more: tqdm(*args, **options | more), out)
    return out.getvalue()


def update_first(bar, out):
    with bar(total=12, desc="steps") as steps:
        for loss in LOSSES:
            steps.update()
            steps.set_postfix(avr_loss=loss)


def without_a_total(bar, out):
    with bar() as steps:
        for loss in LOSSES:
            steps.update()
            steps.set_postfix(loss=loss)


def with_samples_between(bar, out):
    with bar(total=12) as steps:
        for i, loss in enumerate(LOSSES):
            steps.update()
            if i % 4 == 3:
                list(bar(range(3), desc="sampling"))
                out.write(f"\nsaving checkpoint\nepoch {i // 4 + 2}/3\n")
            steps.set_postfix(loss=loss)


def with_printed_lines(bar, out):
    with bar(total=12) as steps:
        for step, loss in enumerate(LOSSES, 1):
            steps.update()
            steps.set_postfix(loss=loss)
            if step % 3 == 0:
                out.write(f" step {step} loss {loss}\n")


def in_the_description(bar, out):
    with bar(total=12) as steps:
        for loss in LOSSES:
            steps.update()
            steps.set_description(f"loss {loss}")


def torchtune(bar, out):
    for epoch, losses in enumerate(EPOCHS):
        with bar(total=4) as steps:
            for step, loss in enumerate(losses, 4 * epoch + 1):
                steps.update()
                steps.set_description(f"{epoch + 1}|{step}|Loss: {loss}")


def lightning(bar, out):
    with bar(total=4) as steps:
        for epoch, losses in enumerate(EPOCHS):
            steps.reset()
            steps.set_description(f"Epoch {epoch}")
            for loss in losses:
                steps.update()
                steps.set_postfix(v_num=0, train_loss=loss)
            for _ in (checks := bar(range(4), desc="Validation", leave=False)):
                checks.set_postfix(loss=9)
            steps.set_postfix(v_num=0, train_loss=loss, val_loss=9)


def values_first(bar, out):
    for loss in (steps := bar(LOSSES)):
        steps.set_postfix(loss=loss)


def a_bar_for_each_epoch(bar, out):
    for losses in bar(EPOCHS):
        for loss in (steps := bar(losses, leave=False)):
            steps.set_postfix(loss=loss)


STYLES = {
    "plain": {},
    "ascii": {"ascii": True, "colour": "green", "unit": "batch"},
    "no bar": {"ncols": 0},
    "scaled": {"unit_scale": True},
    "its own format": {"bar_format": "{l_bar}{bar}| {n_fmt}/{total_fmt} [{elapsed}<?]{postfix}"},
}
FROM_ONE = [
    update_first,
    without_a_total,
    with_samples_between,
    with_printed_lines,
    in_the_description,
    torchtune,
    lightning,
]


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("loop", [*FROM_ONE, values_first, a_bar_for_each_epoch])
def test_each_step_has_its_own_loss_once(folder, loop, style):
    steps = range(1, 13) if loop in FROM_ONE else range(12)
    assert_rows(folder, drawn(loop, **STYLES[style]), steps)


@pytest.mark.parametrize(
    "save",
    [
        lambda log: log.replace("\r", "\n"),
        lambda log: log.replace("\r", ""),
        lambda log: json.dumps([{"stream_name": "stderr", "data": x} for x in log.split("\r")]),
    ],
)
def test_however_the_drawings_were_saved(folder, save):
    assert_rows(folder, save(drawn(update_first)), range(1, 13))


def test_a_loss_that_is_set_now_and_then_is_not_repeated(folder):
    def loop(bar, out):
        with bar(total=36) as steps:
            for step in range(1, 37):
                steps.update()
                if step % 3 == 1:
                    steps.set_postfix(loss=LOSSES[step // 3])

    assert_rows(folder, drawn(loop), range(1, 37, 3))


def test_the_last_drawing_of_a_step_counts_unless_an_earlier_one_was_nan(folder):
    def loop(bar, out):
        with bar(total=3) as steps:
            for losses in ([9, 8, 3], [9, math.nan, 2], [9, 8, 1]):
                steps.update()
                for loss in losses:
                    steps.set_postfix(loss=loss)

    assert_rows(folder, drawn(loop), [1, 2, 3], [3.0, math.nan, 1.0])


def test_a_loss_that_stands_still_in_a_bar_that_is_drawn_once_a_step(folder):
    def loop(bar, out):
        with bar(total=5) as steps:
            for _ in range(5):
                steps.set_postfix(loss=0.5, refresh=False)
                steps.update()

    assert_rows(folder, drawn(loop), range(1, 6), [0.5] * 5)


def test_only_the_last_drawing_of_each_epoch(folder):
    line = "100%|####| 50/50 [00:{:02}<00:00, 9it/s, loss={}]\n"
    log = "".join(line.format(*each) for each in enumerate(LOSSES))
    assert_rows(folder, log, range(50, 650, 50))


def test_a_bar_that_begins_again_before_its_end_is_a_restart(folder):
    log = drawn(update_first)
    rows, _ = read(folder, log[: log.index(" 7/12")] + "\n" + log)
    assert [row[:2] for row in rows[5:7]] == [(1, 6), (2, 1)]


LINE = "\x1b[1m{}\x1b[0m \x1b[32m━━━━\x1b[0m\x1b[37m━━\x1b[0m \x1b[1m{}s\x1b[0m 9ms/step - loss: "
KERAS = {  # A drawing on the way, and the last.
    "2": ("{}/{} [==>...] - ETA: 0s - loss: {}", "{}/{} [======] - 4s 9ms/step - loss: {}"),
    "3": (LINE.format("{}/{}", 0) + "{}", LINE.format("{}/{}", 4) + "{}"),
    "verbose=2": ("", "{}/{} - 4s - 9ms/step - loss: {}"),
}


def keras_bar(version, total, loss, between):
    going, last = KERAS[version]
    drawings = [going.format(count, total, 9) for count in (1, total // 2, total) if going]
    return between.join([*drawings, last.format(total, total, loss)]) + "\n"


@pytest.mark.parametrize("between", ["\n", "\b" * 40 + "\r", "\b" * 40])
@pytest.mark.parametrize("version", KERAS)
def test_keras_has_a_row_for_each_epoch_and_none_for_evaluate(folder, version, between):
    log = ""
    for epoch, loss in enumerate(LOSSES, 1):
        log += f"Epoch {epoch}/12\n" + keras_bar(version, 40, loss, between)
        log += keras_bar(version, 8, 9, between) if epoch % 5 == 0 else ""
    assert_rows(folder, log + keras_bar(version, 40, 9, between), range(1, 13))


def test_keras_with_a_generator_a_callback_and_an_epoch_that_is_cut_short(folder):
    going, last = KERAS["2"]
    lines = [
        *("Epoch 1/9", "      7/Unknown - 1s 9ms/step - loss: 9", last.format(8, 8, 3)),
        *("Epoch 2/9", going.format(8, 8, 9), last.format(2, 2, 9)),
        *("Epoch 2: val_loss improved from inf to 7, saving", last.format(8, 8, 2)),
        *("Epoch 3/9", going.format(1, 8, 9), going.format(2, 8, "nan")),
        "Batch 1: Invalid loss, terminating training",
    ]
    assert_rows(folder, "\n".join(lines) + "\n", [1, 2, 3], [3.0, 2.0, math.nan])


def test_a_second_fit_is_a_restart(folder):
    fit = "".join(f"Epoch {i}/6\n" + keras_bar("2", 40, 1 / i, "\r") for i in range(1, 7))
    assert [row[:2] for row in read(folder, fit * 2)[0][5:7]] == [(1, 6), (2, 1)]
