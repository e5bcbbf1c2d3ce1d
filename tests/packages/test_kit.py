"""The GPU kit's runner, on stages that pass, fail, skip and hang."""

import itertools
import json
import os
import sys
import threading
import time
from pathlib import Path

import pytest

from harness import ROOT, eventually
from kit import CannotRun
from kit.environment import choose_wheel
from kit.process import interrupted
from kit.report import Report
from kit.schedule import Schedule
from kit.stages import HALVES, SECONDS_FOR_A_HALF, SECONDS_TO_IMPORT, STAGES, Stage

MACHINE = {
    **dict.fromkeys(["gradwatch", "gradwatch_cuda", "driver", "pytorch", "python"], "1"),
    "cards": ["a card"],
}


def shell(name, script, seconds=60, shares_gpu=False):
    return Stage(name, seconds, "something", ["sh", "-c", script], shares_gpu)


def benchmark(name, *lines):
    program = [
        f"import sys; sys.path.append('{ROOT}/benchmarks')",
        "from scoreboard import Scoreboard",
        "def measure(board):",
        *(f"    {line}" for line in lines),
        "Scoreboard.run(measure)",
    ]
    return Stage(name, 60, "something", [sys.executable, "-c", "\n".join(program)])


def pytests(folder, name, *bodies):
    file = folder / f"test_{name}.py"
    functions = [f"def test_{number}(): {body}" for number, body in enumerate(bodies)]
    file.write_text("\n".join(["import pytest", *functions]))
    return Stage(name, 60, "something", [sys.executable, "-m", "pytest", str(file)])


def report_of(folder, *stages, seconds=200, rehearsal=False, jobs=1):
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    schedule = Schedule(environment, folder, time.monotonic() + seconds, 1, jobs, rehearsal)
    report = Report(rehearsal, MACHINE, [stage.name for stage in stages], [])
    for outcome in schedule.run(stages):
        report.add(outcome)
    return report


def statuses(report):
    return [stage["status"] for stage in json.loads(report.as_json())["stages"]]


def has_ended(pid_file):
    try:
        return ") Z " in Path(f"/proc/{pid_file.read_text().strip()}/stat").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return True


def test_it_goes_on_after_a_failure_a_crash_and_a_hang(folder):
    report = report_of(
        folder,
        shell("fails", "echo it broke; exit 3"),
        shell("crashes", "kill -KILL $$"),
        Stage("absent", 60, "something", [str(folder / "absent")]),
        shell("hangs", "trap '' TERM; sleep 200 & echo $! >pid; echo waiting; wait", seconds=2),
        shell("passes", "true"),
    )
    assert statuses(report) == ["failed", "failed", "failed", "timed out", "passed"]
    table = report.as_table()
    assert "exit status 3: it broke" in table and "at: waiting" in table
    assert table.endswith("FAILED: fails, crashes, absent, hangs.")
    eventually(lambda: has_ended(folder / "pid"))


def test_the_deadline_holds_whatever_the_stages_limits(folder):
    report = report_of(folder, shell("slow", "sleep 50"), shell("late", "true"), seconds=1)
    assert statuses(report) == ["timed out", "not run"]
    assert report.stages[0].seconds < 20
    assert report.failed == ["slow", "late"]


def test_an_interrupted_run_ends_its_stage_and_has_failed(folder):
    timer = threading.Timer(1, interrupted.set)
    timer.start()
    try:
        report = report_of(folder, shell("slow", "echo $$ >pid; sleep 50"), shell("next", "true"))
        assert report.verdict().startswith("INTERRUPTED")
    finally:
        timer.join()
        interrupted.clear()
    assert statuses(report) == ["not run", "not run"]
    assert report.failed == ["slow", "next"]
    assert has_ended(folder / "pid")


def test_only_stages_that_share_the_gpu_run_together(folder):
    meet = "touch {0}; until [ -e {1} ]; do sleep 0.05; done; sleep 0.3; touch {0}.ended"
    report = report_of(
        folder,
        shell("a", meet.format("a", "b"), shares_gpu=True),
        shell("b", meet.format("b", "a"), shares_gpu=True),
        shell("c", "[ -e a.ended ] && [ -e b.ended ] && sleep 0.3 && touch c.ended"),
        shell("d", "[ -e c.ended ]"),
        jobs=4,
    )
    assert statuses(report) == 4 * ["passed"]
    assert report.verdict() == "Every stage passed."


def test_a_skipped_test_is_never_called_passed(folder):
    skip = "pytest.skip('there is no tool')"
    report = report_of(folder, pytests(folder, "all", skip), pytests(folder, "some", "pass", skip))
    assert statuses(report) == ["skipped", "partly skipped"]
    assert "1 skipped: there is no tool" in report.as_table()
    assert report.verdict().startswith("Nothing failed, but not everything was checked.")


def test_a_failed_test_is_named(folder):
    report = report_of(folder, pytests(folder, "some", "pass", "assert 1 == 2"))
    assert statuses(report) == ["failed"]
    assert "test_1: assert 1 == 2" in report.as_table()


def test_figures_are_judged_against_their_targets(folder):
    report = report_of(
        folder,
        benchmark("fast", "board.at_least('share', 90, 85)", "board.note('size', 7)"),
        benchmark("slow", "board.at_most('percent', 2.5, 2)"),
        benchmark("nan", "board.at_most('percent', float('nan'), 2)"),
        benchmark("wrong", "board.holds('the weights are equal', False)"),
    )
    assert statuses(report) == ["passed", "failed", "failed", "failed"]
    assert [figure["value"] for figure in report.stages[0].figures] == [90, 7]
    assert "2.5  at most 2: MISSED" in report.as_table()
    assert "does not hold: the weights are equal" in report.as_table()


def test_a_rehearsal_passes_nothing_and_judges_no_speed(folder):
    unjudged = benchmark("slow", "board.judges_speed = False", "board.at_most('percent', 9, 2)")
    in_part = pytests(folder, "part", "pytest.skip('ran on the CPU, without NCCL')")
    report = report_of(folder, unjudged, in_part, rehearsal=True)
    assert statuses(report) == ["rehearsed", "rehearsed"]
    assert "1 ran on the CPU, without NCCL" in report.as_table()
    assert "9  at most 2: not judged" in report.as_table()
    assert "proves nothing about a GPU" in report.verdict()


@pytest.mark.parametrize(("rehearsal", "status"), [(True, "skipped"), (False, "failed")])
def test_kernel_tests_that_find_no_gpu(rehearsal, status, folder):
    stage = shell("kernels", "echo SKIPPED: there is no GPU; exit 77")
    assert statuses(report_of(folder, stage, rehearsal=rehearsal)) == [status]


def test_every_gpu_test_has_a_stage():
    commanded = {word for stage in STAGES for word in stage.command}
    assert {word for word in commanded if "/tests/" in word} == set(
        map(str, ROOT.glob("tests/gpu/test_*.py"))
    )


@pytest.mark.parametrize("half", HALVES)
def test_the_limits_of_a_halfs_stages_fit_into_eight_minutes(half):
    groups = itertools.groupby(HALVES[half], lambda stage: stage.shares_gpu)
    seconds = sum((max if shared else sum)(s.seconds for s in stages) for shared, stages in groups)
    assert SECONDS_TO_IMPORT + seconds <= SECONDS_FOR_A_HALF < 8 * 60


def test_the_wheel_fits_the_python():
    old, stable = Path("g-1-cp310-cp310-linux.whl"), Path("g-1-cp312-abi3-linux.whl")
    assert [choose_wheel([old, stable], minor) for minor in (10, 12, 14)] == [old, stable, stable]
    with pytest.raises(CannotRun, match=r"Python 3\.11, .* are for 3\.10, 3\.12 or later"):
        choose_wheel([old, stable], 11)
