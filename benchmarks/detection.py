"""Scores gradwatch, beside three published rules, on a folder of labelled runs.

The folder has NAME.csv files with step,loss,grad_norm, and labels.tsv with the columns name,
critical_from, critical_by (both empty for a run that ends well) and spikes (steps to cover).
"""

import argparse
import csv
import dataclasses
import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
from scoreboard import Scoreboard

from harness.daemon import gradwatch, strict_json


@dataclasses.dataclass
class Alarm:
    first: int
    raised: int
    last: int
    severity: str = "critical"


def ours(path: Path) -> list[Alarm]:
    incidents = strict_json(gradwatch("replay", path, "--json").stdout)
    return [
        Alarm(i["first_step"], i["raised_step"], i["last_step"], i["severity"]) for i in incidents
    ]


def read(path: Path) -> list[dict[str, str]]:
    with path.open() as file:
        return list(csv.DictReader(file, delimiter="\t" if path.suffix == ".tsv" else ","))


def published(limit_at: Callable[[np.ndarray, int], float]) -> Callable[[Path], list[Alarm]]:
    """A rule with one level of alarm, at each norm that is above its limit or not finite."""

    def alarms(path: Path) -> list[Alarm]:
        rows = [row for row in read(path) if row["grad_norm"]]
        norms = np.array([float(row["grad_norm"]) for row in rows])
        with np.errstate(all="ignore"):
            fired = [
                i for i, n in enumerate(norms) if not math.isfinite(n) or n > limit_at(norms, i)
            ]
        return [Alarm(*[int(float(rows[i]["step"]))] * 3) for i in fired]

    return alarms


def six_sigma(norms: np.ndarray, i: int) -> float:
    return norms[i - 128 : i].mean() + 6 * norms[i - 128 : i].std() if i >= 128 else math.inf


RULES = {
    "gradwatch": ours,
    "a limit of 1e4": published(lambda norms, i: 1e4),
    "mean plus 6 sigma": published(six_sigma),
    "10x the first 100": published(
        lambda norms, i: 10 * norms[:100].max() if i >= 100 else math.inf
    ),
}


def score(folder: Path, rule: Callable[[Path], list[Alarm]]) -> dict[str, float]:
    paged = missed = uncovered = warnings = rows = 0
    for label in read(folder / "labels.tsv"):
        path = folder / f"{label['name']}.csv"
        alarms = rule(path)
        pages = [alarm.raised for alarm in alarms if alarm.severity == "critical"]
        if label["critical_by"]:
            missed += not (
                pages and int(label["critical_from"]) <= min(pages) <= int(label["critical_by"])
            )
        else:
            paged += bool(pages)
            warnings += sum(alarm.severity == "warning" for alarm in alarms)
            rows += len(read(path))
        for spike in map(int, label["spikes"].split()):
            uncovered += not any(
                a.first <= spike <= a.last and a.severity != "info" for a in alarms
            )
    return {
        "good runs with a critical incident": paged,
        "failing runs not found in their range": missed,
        "spikes not covered": uncovered,
        "warnings per 1,000 rows of good runs": 1000 * warnings / max(rows, 1),
    }


def measure(board: Scoreboard) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    for name, rule in RULES.items():
        for what, value in score(folder, rule).items():
            if rule is ours:
                board.at_most(f"{name}: {what}", value, 1 if what.startswith("warnings") else 0)
            elif not what.startswith("warnings"):
                board.note(f"{name}: {what}", value)


if __name__ == "__main__":
    Scoreboard.run(measure)
