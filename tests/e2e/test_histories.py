"""A share of the random histories that `make test-histories` runs."""

import json
import sys
from pathlib import Path

import pytest

from harness import ROOT, run


@pytest.mark.parametrize("first", [0, 20])
def test_the_newest_safe_file_is_named_and_no_other(first, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=":")
    outcomes = json.loads(run(sys.executable, Path(__file__).with_name("histories.py"), first, 20))
    assert set(outcomes) <= {"named", "none is safe", "cannot tell"}
    assert outcomes["named"] > 2 * outcomes.get("cannot tell", 0)
