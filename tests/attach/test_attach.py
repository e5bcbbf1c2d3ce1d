"""Scripts that were not edited."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from harness import ROOT
from harness.attaching import START, run, steps, verdicts
from harness.daemon import gradwatch, refusal
from harness.models import place
from harness.ranks import needs_fsdp2

SCRIPTS = Path(__file__).with_name("scripts.py")


def start(folder, kind, modes, attached):
    """`attached` says for each rank whether it is. Returns their logs."""
    usual = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    ranks = []
    for rank, is_attached in enumerate(attached):
        own = {"GRADWATCH_ATTACH": str(int(is_attached))}
        if len(attached) > 1:
            size = str(len(attached))
            own |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": size}
            own |= {"LOCAL_WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1"}
        with (folder / f"{rank}.log").open("w") as log:
            command = [sys.executable, SCRIPTS, kind, folder, *modes]
            ranks.append(subprocess.Popen(command, env=usual | own, stdout=log, stderr=log))
    try:
        statuses = [each.wait(200) for each in ranks]
    finally:
        for each in ranks:
            each.kill()
    logs = [(folder / f"{rank}.log").read_text() for rank in range(len(ranks))]
    assert not any(statuses), "\n".join(logs)
    return [[line for line in log.splitlines() if "gradwatch: " in line] for log in logs]


def in_package(kind, ranks=1):
    missing = pytest.mark.skipif(not importlib.util.find_spec(kind), reason=f"needs {kind}")
    return pytest.param(kind, ranks, marks=missing)


@pytest.mark.parametrize(
    ("kind", "ranks"),
    [
        *((kind, 1) for kind in ("plain", "scaler", "two optimizers", "gan", "ema", "compiled")),
        ("ddp", 2),
        pytest.param("fsdp2", 2, marks=needs_fsdp2),
        in_package("accelerate", 2),
        in_package("trl"),
        in_package("lightning"),
        in_package("deepspeed", 2),
    ],
)
def test_it_finds_what_an_explicit_watch_does(daemon, folder, kind, ranks):
    start(folder, kind, ["bare", "explicit"], [False] * ranks)
    logs = start(folder, kind, ["attached"], [True] * ranks)
    assert ["attached to" in line for log in logs for line in log] == [True] * (1 + (kind == "gan"))
    bare, attached = (json.loads((folder / mode).read_text()) for mode in ("bare", "attached"))
    assert attached["weights"] == bare["weights"]

    ours, theirs = (daemon.steps("--job", job) for job in ("attached", "explicit"))
    assert [row["grad_norm"] for row in ours[:5]] == pytest.approx(bare["norms"][:5], rel=1e-5)
    for key in ("step", "applied", "loss_scale"):
        assert [row[key] for row in ours] == [row[key] for row in theirs]
    assert [row["loss"] for row in ours] == pytest.approx([row["loss"] for row in theirs], rel=1e-5)
    places = {each["job"]: place(each) for each in reversed(daemon.overflows())}
    assert places["attached"] == places["explicit"] and places["attached"][1] == ranks - 1
    if kind == "gan":
        assert len(daemon.steps("--job", "attached-Sequential")) == 6


COMPILING = """
import torch
graphs, runs = [], []
def backend(graph, inputs):
    graphs.append(graph)
    return lambda *values: runs.append(1) or graph(*values)
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.ModuleList(torch.nn.Linear(2, 2) for _ in range(2))
    def forward(self, x):
        return self.blocks[1](self.blocks[0](x).tanh())
net, options = Net(), {{"backend": backend, "fullgraph": True}}
optimizer = torch.optim.SGD(net.parameters(), 0.1)
{compile}
for _ in range(4):
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
print(len(graphs), len(runs))
"""


@pytest.mark.parametrize(
    "how", ["model = torch.compile(net, **options)", "model = net; net.compile(**options)"]
)
def test_a_compiled_model_runs_as_one_graph_in_each_step(folder, how):
    done = run(folder, script=COMPILING.format(compile=how))
    assert done.stdout == "1 4\n", done.stderr
    assert len(steps(folder)) == 4


def test_the_norm_is_from_before_clipping_by_hand(daemon, folder):
    ((_,),) = start(folder, "clipped by hand", ["attached"], [True])
    true = json.loads((folder / "attached").read_text())["norms"]
    assert [row["grad_norm"] for row in daemon.steps()[:5]] == pytest.approx(true[:5])
    assert "unwatched" not in [each["kind"] for each in daemon.incidents()]


def test_with_one_rank_unattached_the_job_finishes_and_says_why(daemon, folder):
    (why,), silent = start(folder, "ddp", ["attached"], [True, False])
    assert "unwatched: rank 1 was not started with --attach" in why and not silent


def test_a_script_with_its_own_watch_is_left_alone(daemon, folder):
    ((said,),) = start(folder, "plain", ["explicit"], [True])
    assert "a Watch of its own" in said and len(daemon.steps()) == 6


def test_another_sitecustomize_still_runs_and_pytorch_is_not_imported(folder):
    (folder / "site").mkdir()
    (folder / "site/sitecustomize.py").write_text("print('theirs')\nMARK = 7\n")
    script = (
        "import sys, sitecustomize as s; print(s.MARK, {'torch', 'gradwatch'} & {*sys.modules})"
    )
    done = run(folder, script=script, env=os.environ | {"PYTHONPATH": str(folder / "site")})
    assert done.stdout == "theirs\n7 set()\n" and "nothing reported" in done.stderr


SWEEP = """
import gc, weakref, torch
def trial(bad):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1))
    scale = torch.nn.Parameter(torch.ones(()))
    optimizer = torch.optim.SGD([*model.parameters(), scale], 0.01)
    for step in range(30):
        (model(torch.full((2,), float("nan") if step == bad else 1.0)) * scale).backward()
        optimizer.step()
        optimizer.zero_grad()
    return weakref.ref(model)
first = trial(None)
trial(None)
gc.collect()
print("freed" if first() is None else "held", flush=True)
trial(5)
print("went on")
"""


def test_options_stopping_and_a_sweep(folder):
    (folder / "hooks.py").write_text(
        "def tell(incident):\n    print('heard', incident.first_step)\n"
    )
    options = "job=7", 'every={"param": 1}', "underflow=float8_e5m2", "on_incident=hooks:tell"
    done = run(folder, "--stop-on=critical", *(f"--set={each}" for each in options), script=SWEEP)
    assert (done.returncode, done.stdout) == (93, "freed\nheard 5\n"), done.stderr
    rows = gradwatch(
        "export", "--data", folder / "data", "--job", "7", "--kind=param", "parameter_4"
    )
    assert len(rows.stdout.splitlines()) > 1 + 30 + 30


def test_a_model_is_freed_once_the_script_has_dropped_it(folder):
    script = """
import gc, weakref
optimizer = torch.optim.Adam(model.parameters())
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 5)
for step in range(25):
    loss_of(model).backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 10 == 0:
        gc.collect()
weight = weakref.ref(model[0].weight)
del optimizer, schedule
gc.collect()
torch.save(model.state_dict(), "last")
del model
gc.collect()
print(weight() is None)
"""
    done = run(folder, script=START + script)
    assert done.stdout == "True\n", done.stderr
    assert (len(steps(folder)), verdicts(folder)) == (25, ["finished"])
    assert gradwatch("checkpoint", "--data", folder / "data").stdout == f"{folder}/last\n"


def test_a_wrong_option_leaves_the_job_unwatched(folder):
    done = run(folder, "--set=activations=most", script=SWEEP)
    assert done.returncode == 0 and "went on" in done.stdout
    assert done.stderr.count("unwatched: ValueError: activations must be") == 1
    assert "NAME=VALUE" in refusal("run", "--attach", "--set=all", "--", "true")
