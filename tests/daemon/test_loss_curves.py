"""The loss rule, on curves with noise: when it pages, when it warns, and when it keeps quiet."""

import math
import random

import pytest

from harness.daemon import gradwatch, strict_json

pytestmark = pytest.mark.parametrize("seed", range(3))


def replay(losses, *flags):
    rows = "".join(f"{step},{loss!r}\n" for step, loss in enumerate(losses))
    return strict_json(
        gradwatch("replay", "-", "--json", *flags, input="step,loss\n" + rows).stdout
    )


def pages(losses, *flags):
    return [each for each in replay(losses, *flags) if each["severity"] == "critical"]


def noisy(seed, losses, share):
    rng = random.Random(seed)
    return [loss * (1 + rng.gauss(0, share)) for loss in losses]


def falling(steps, start=9.0, end=2.0):
    return [end + (start - end) * math.exp(-step / 60) for step in range(steps)]


FAILURES = {  # The losses, their noise, and the steps within which the page must come.
    "up from the start": ([2.3] + [1e7] * 500, 0.2, range(1, 51)),
    "up, and back to chance": ([2.3, 4.6e7] + [2.3] * 2000, 0.002, range(1, 700)),
    "noise that grows with it": ([math.exp(i / 300) for i in range(3000)], 0.25, range(50, 1200)),
    "up, and not quite back": ([4.0, *falling(300, 20, 5)], 0.05, range(1, 300)),
    "up after learning": (falling(600) + [6.0] * 200, 0.02, range(600, 660)),
    "a fine-tune that collapses": ([4.4] * 70 + [5.9] * 200, 0.02, range(70, 130)),
    "a runaway": ([3.0 * 1.2 ** max(i - 140, 0) for i in range(200)], 0.02, range(141, 159)),
}


@pytest.mark.parametrize("name", FAILURES)
def test_a_failure_pages_in_time(name, seed):
    losses, noise, when = FAILURES[name]
    first, *_ = pages(noisy(seed, losses, noise))
    assert first["kind"] == "divergence" and first["raised_step"] in when


HEALTHY = {
    "a KL term that starts at zero": ([0.0] * 40 + [4e-4 + i * 1e-5 for i in range(400)], 0.1),
    "rounding": ([-1e-8] * 60 + [0.0] * 200, 0.5),
    "a rise in the warm-up": ([8.6 + i / 100 for i in range(80)] + falling(400, 9.4), 0.005),
    "a wild start that comes back slowly": (
        [3.0, *(0.8 + 35 * math.exp(-i / 140) for i in range(900))],
        0.02,
    ),
    "a wild start that learns": ([2.3, 900, 40, 9, *falling(900, 2.3, 0.3)], 0.05),
    "bursts that it has come back from": ([2.0] * 9 + ([9.0] * 4 + [0.1] * 60) * 9, 0.05),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_run_is_not_paged(name, seed):
    assert pages(noisy(seed, *HEALTHY[name])) == []


def test_a_small_lasting_rise_late_in_a_quiet_run_warns(seed):
    calm = falling(1500, end=1.96)
    back = [1.975 + 0.045 * math.exp(-i / 15) for i in range(400)]
    (warning,) = replay(noisy(seed, calm + back, 0.0025))
    assert (warning["kind"], warning["severity"]) == ("loss_spike", "warning")
    assert 1475 <= warning["first_step"] <= 1525 and "did not come back" in warning["message"]
    assert replay(noisy(seed, falling(1900, end=1.96), 0.0025)) == []


def test_the_objective_overrides_what_is_inferred(seed):
    diverges = noisy(seed, falling(600) + [6.0] * 200, 0.02)
    assert pages(diverges) and not pages(diverges, "--objective", "other")
    rises = noisy(seed, [0.01] * 300 + [0.1] * 200, 0.02)
    assert not pages(rises) and pages(rises, "--objective", "minimize")


def test_a_rise_that_the_end_cuts_short_is_a_warning(seed):
    losses = noisy(seed, falling(400) + [2 + i / 30 for i in range(55)], 0.05)
    assert [(each["kind"], each["severity"]) for each in replay(losses)] == [
        ("divergence", "warning")
    ]
