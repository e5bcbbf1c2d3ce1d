"""A share of the random histories that `make test-histories` runs."""

import sys
from pathlib import Path

import pytest

from harness import ROOT, printed_objects, run


@pytest.fixture
def outcomes_of(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=":")
    script = Path(__file__).with_name("histories.py")
    return lambda first, count: printed_objects(run(sys.executable, script, first, count))[-1]


@pytest.mark.parametrize("first", [0, 20])
def test_the_newest_safe_file_is_named_and_no_other(outcomes_of, first):
    outcomes = outcomes_of(first, 20)
    assert set(outcomes) <= {"named", "none is safe", "cannot tell"}
    assert outcomes["named"] > 2 * outcomes.get("cannot tell", 0)


def test_short_resumes_do_not_clear_a_checkpoint_from_a_rising_loss(outcomes_of):
    assert set(outcomes_of(1888, 1)) == {"named", "none is safe"}
