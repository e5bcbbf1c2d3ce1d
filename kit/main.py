"""Checks gradwatch on this machine's GPU, in two halves of eight minutes at most."""

import argparse
import contextlib
import json
import math
import os
import shutil
import signal
import sys
import tarfile
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kit import ROOT, CannotRun
from kit.environment import prepare
from kit.process import interrupted, run_limited
from kit.report import Report
from kit.schedule import Schedule
from kit.stages import HALVES, SECONDS_FOR_A_HALF, SECONDS_TO_IMPORT, STAGES

_REHEARSAL_PATIENCE = 3
_LOGS = "logs.tar.gz"


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="run",
        description=__doc__,
        epilog="\n".join(
            f"{half} half:\n" + "\n".join(f"  {each.name:<10} {each.checks}" for each in stages)
            for half, stages in HALVES.items()
        ),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("stages", nargs="*", metavar="STAGE", help="run only these; `first` or `second` for a half")
    add("--rehearse", action="store_true", help="do what can be done on a CPU, at small sizes")
    add("--output", type=Path, metavar="DIR", help="for the results; default: a new one")
    add(
        "--patience",
        type=float,
        metavar="N",
        help="multiply every time limit by N [1; 3 in a rehearsal]",
    )
    add("--jobs", type=int, metavar="N", help="most stages at a time; default: one for each core")
    options = parser.parse_args()
    names = [*HALVES, *(stage.name for stage in STAGES)]
    if unknown := [name for name in options.stages if name not in names]:
        parser.error(f"there is no stage {unknown[0]!r}; choose from {', '.join(names)}")
    if options.patience is None:
        options.patience = _REHEARSAL_PATIENCE if options.rehearse else 1
    if not 0 < options.patience < math.inf:
        parser.error("--patience must be a positive number")
    if options.jobs is not None and options.jobs < 1:
        parser.error("--jobs must be at least 1")
    return options


def _describe_machine(environment: dict[str, str], folder: Path, seconds: float) -> dict[str, Any]:
    log = folder / "machine.log"
    with tempfile.NamedTemporaryFile("r") as found:
        command = [sys.executable, str(ROOT / "kit/machine.py"), found.name]
        ending = run_limited(command, seconds, environment, log)
        if interrupted.is_set():
            raise CannotRun("it was interrupted.")
        if ending.status != 0:
            why = f"no answer in {seconds:.0f} s" if ending.status is None else ending.last_line
            raise CannotRun(
                f"{sys.executable} cannot load PyTorch, pytest and the kit's wheel ({why}). "
                f"The details are in {folder.parent / _LOGS}."
            )
        machine: dict[str, Any] = json.load(found)
    return machine


def _run(options: argparse.Namespace, scratch: Path, logs: Path) -> Report:
    started, folder = time.monotonic(), logs.parent
    environment = prepare(scratch, options.rehearse)
    machine = _describe_machine(environment, logs, SECONDS_TO_IMPORT * options.patience)
    if not options.rehearse and not machine["cards"]:
        raise CannotRun(
            f"PyTorch {machine['pytorch']} sees no GPU (driver: {machine['driver'] or 'none'}). "
            "To try the kit itself on a CPU, use --rehearse."
        )

    exclusive = machine["compute_mode"] == "Exclusive_Process" and not options.rehearse
    jobs = options.jobs or (1 if exclusive else len(os.sched_getaffinity(0)))
    asked = {*options.stages} or {*HALVES}
    halves = [
        [stage for stage in stages if asked & {half, stage.name}] for half, stages in HALVES.items()
    ]
    chosen = [stage.name for stages in halves for stage in stages]
    left_out = [stage.name for stage in STAGES if stage.name not in chosen]
    report = Report(options.rehearse, machine, chosen, left_out)
    print(f"Running {', '.join(chosen)}.\nThe results go to {folder}", flush=True)
    for stages in filter(None, halves):
        deadline = started + SECONDS_FOR_A_HALF * options.patience
        schedule = Schedule(environment, logs, deadline, options.patience, jobs, options.rehearse)
        for outcome in schedule.run(stages):
            report.add(outcome)
            # After each stage, in case the run is killed.
            (folder / "results.json").write_text(report.as_json())
            count = f"[{len(report.stages)}/{len(chosen)}]"
            print(f"{count} {outcome.name}: {outcome.status}", flush=True)
        started = time.monotonic()
    return report


@contextlib.contextmanager
def _archived(logs: Path) -> Iterator[Path]:
    """A run that is killed leaves the folder in place of the archive."""
    try:
        yield logs
    finally:
        with tarfile.open(logs.with_name(_LOGS), "w:gz") as archive:
            archive.add(logs, "logs")
        shutil.rmtree(logs)


def main() -> int:
    options = _parse()
    for how in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(how, lambda *_: interrupted.set())
    try:
        folder = (options.output or Path(tempfile.mkdtemp(prefix="gradwatch-kit-"))).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "results.json").unlink(missing_ok=True)
        with (
            tempfile.TemporaryDirectory(prefix="gw", ignore_cleanup_errors=True) as scratch,
            _archived(Path(tempfile.mkdtemp(prefix="logs-", dir=folder))) as logs,
        ):
            report = _run(options, Path(scratch), logs)
    except (CannotRun, OSError) as error:
        print(f"The kit cannot run: {error}", file=sys.stderr)
        return 1
    print(f"\n{report.as_table()}\nEvery figure is in {folder / 'results.json'}")
    return 1 if report.failed else 0
