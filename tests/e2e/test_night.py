"""The whole night: two ranks on two daemons, and the shell loop of the docs around them."""

import importlib.util
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from harness import ROOT, needs
from harness.daemon import BINARY, gradwatch

pytestmark = needs("jq")
FRAMEWORKS = ["loop"] + [
    pytest.param(
        name,
        marks=[
            pytest.mark.long,
            pytest.mark.skipif(not importlib.util.find_spec(package), reason=f"needs {package}"),
        ],
    )
    for name, package in (("trainer", "transformers"), ("lightning", "lightning"))
]
LAUNCH = """#!/bin/bash
export MEETING=$(mktemp -u -p "$PWD") WORLD_SIZE=2
export LOCAL_WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=1
for rank in 0 1; do
  RANK=$rank LOCAL_RANK=$rank gradwatch run --data gw/node-$rank --http 127.0.0.1:0 \\
    --stop-on critical --on-incident 'tee -a hooked' -- {command} "$@" &
  nodes[$rank]=$!
done
wait ${{nodes[0]}}; first=$?
wait ${{nodes[1]}}; second=$?
echo $first $second >> statuses
gradwatch checkpoint --data gw >> safe
gradwatch explain --data gw >> explained
echo $(ls out) >> left
exit $second
"""


def night(folder, framework, fault, once=False):
    (loop,) = re.findall(
        r"```sh\n(skip=.*?)```", (ROOT / "docs/reference/checkpoints.md").read_text(), re.S
    )
    assert len(loop.splitlines()) <= 10
    folder.mkdir()
    job = Path(__file__).with_name("night_job.py")
    launch = folder / "launch.sh"
    launch.write_text(LAUNCH.format(command=f"{sys.executable} {job} {framework} --fault {fault}"))
    launch.chmod(0o755)
    path = f"{Path(BINARY).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        ["bash", "-c", "./launch.sh --skip ''" if once else loop],
        cwd=folder,
        env=os.environ | {"PATH": path, "PYTHONPATH": f"{ROOT}/tests"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    print(done.stderr)
    ends = [list(map(json.loads, lines(folder / f"ends-{rank}"))) for rank in (0, 1)]
    assert [end["step"] for end in ends[0]] == [end["step"] for end in ends[1]]
    return done.returncode, ends[0]


def lines(path):
    return path.read_text().splitlines()


def number_of(path):
    return int(re.search(r"checkpoint-\D*(\d+)", path)[1])


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_poisoned_sample_costs_ten_steps(folder, framework):
    _, (clean,) = night(folder / "clean", framework, "none")
    assert not (folder / "clean/hooked").exists()
    here = folder / "poisoned"
    status, (stopped, resumed) = night(here, framework, "sample")

    assert lines(here / "statuses") == ["93 93", "0 0"] and status == 0
    assert stopped["step"] == 110
    left = {number_of(name) for name in lines(here / "left")[0].split()}
    assert left >= {80, 100} and max(left) == 100 and len(left) <= 4
    safe = lines(here / "safe")[0]
    assert number_of(safe) == 100 and Path(safe).parent == here / "out"
    told = json.loads((here / "hooked").read_text())  # Once, or this is not one object.
    assert (told["origin"]["rank"], told["origin"]["sample"], told["checkpoint"]) == (1, 2, safe)
    explained = (here / "explained").read_text()
    assert "sample   row 2 of the batch: id=877" in explained
    assert f"or earlier: use {safe}" in explained
    assert resumed["step"] == 200 and resumed["loss"] == pytest.approx(clean["loss"], rel=0.02)
    assert number_of(lines(here / "safe")[1]) == 200


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_second_failure_at_the_same_step_ends_the_loop(folder, framework):
    status, ends = night(folder / "job", framework, "stubborn")
    assert status == 93 and [end["step"] for end in ends] == [110, 110]


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_divergence_stops_the_job(folder, framework):
    here = folder / "job"
    status, (end,) = night(here, framework, "divergence", once=True)
    (incident,) = [
        each
        for each in json.loads(gradwatch("incidents", "--data", here / "gw", "--json").stdout)
        if each["severity"] == "critical"
    ]
    assert status == 93 and incident["kind"] == "divergence"
    if (
        framework != "loop"
    ):  # A loop rotates for itself, and this one takes a step in a millisecond.
        assert incident["raised_step"] <= end["step"] < 200
        assert number_of(lines(here / "safe")[0]) == 80 <= incident["last_clean_step"] < 100
