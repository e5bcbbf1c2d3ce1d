"""The job's own numbers, from `watch.scalar` to the rules, the exports and the page."""

import csv
import io
import math

import numpy
import pytest
import torch
from torch import nn

import gradwatch
from harness import ROOT, eventually
from harness.browser import browser_page
from harness.daemon import Daemon, refusal
from harness.daemon import gradwatch as command
from harness.ranks import run_ranks

RULES = "scalars: [{name: entropy, jump: 5, severity: critical}]"


def train(give, steps, first=0, folder=None, resume=None, **options):
    torch.manual_seed(first)
    model = nn.Linear(4, 4)
    if resume:
        model.load_state_dict(torch.load(resume))
    optimizer = torch.optim.SGD(model.parameters(), 0.001)
    with gradwatch.Watch(model, optimizer, **options) as watch:
        for step in range(first, first + steps):
            loss = (model(torch.randn(64, 4)) - torch.randn(64, 4)).square().mean()
            loss.backward()
            give(watch, step)
            watch.step(loss, step)
            optimizer.step()
            optimizer.zero_grad()
            if folder and step % 10 == 9:
                torch.save(model.state_dict(), folder / f"{step}.pt")
                watch.checkpoint(folder / f"{step}.pt")
        if not folder:
            watch.scalar("final", 1)


def exported(daemon, *flags):
    return [(row["step"], row["name"], row["value"]) for row in daemon.steps("--scalars", *flags)]


def configured(folder, rules=RULES, *flags):
    (folder / "rules.yml").write_text(rules)
    return Daemon(folder, "--config", folder / "rules.yml", *flags)


def test_every_sort_of_number_is_exported_and_scraped(daemon):
    pytest.importorskip("pandas")
    odd = 'a "b", {c}\\ é'

    def give(watch, step):
        for value in (torch.tensor([step], requires_grad=False), numpy.float32(step), 3.0 + step):
            watch.scalar("mean", value)
        watch.scalar(odd, torch.tensor(True))
        watch.note(source="web")

    train(give, 2)
    assert exported(daemon) == [
        (0, odd, 1),
        (0, "mean", 1),
        (1, odd, 1),
        (1, "final", 1),
        (1, "mean", 2),
    ]
    assert exported(daemon, "me*", "--step=1") == [(1, "mean", 2)]
    assert next(csv.DictReader(io.StringIO(daemon.run("export", "--scalars"))))["name"] == odd
    assert daemon.metric("scalar", name="mean") == 2
    assert daemon.metric("scalar", name='a \\"b\\", {c}\\\\ é') == 1
    assert not any(row["tensor"] == "mean" for row in daemon.steps("--tensors"))
    run = gradwatch.load(daemon.data)
    assert run.scalars().query("name == 'mean'")["value"].tolist() == [1, 2]
    assert run.notes()[["step", "rank", "notes"]].values.tolist() == [
        [i, 0, "source=web"] for i in (0, 1)
    ]
    assert "near names: mean" in refusal("export", "--data", daemon.data, "--scalars", "meen")


def test_a_bad_scalar_is_said_once_and_costs_no_other(daemon, caplog, capfd):
    bad = [("text", "0.5"), ("many", torch.ones(3)), ("none", None), ("huge", 10**400), ("j", 1j)]
    bad += [("", 1), ("a\nb", 1), (7, 1), ([], 1), ("\udc80", 1), ("x" * 129, 1)]

    def give(watch, step):
        for name, value in [*bad, ("nan", math.nan), *((f"n{i}", i) for i in range(300))]:
            watch.scalar(name, value)

    train(give, 3)
    assert len(caplog.messages) == len(bad) + 1
    assert "'n255' is left out, as are all later names: a rank can have at most 256" in caplog.text
    assert capfd.readouterr().err.count('the scalar "nan" is NaN') == 1
    last = {name: value for _, name, value in exported(daemon, "--step=2")}
    assert last == {"nan": "NaN"} | {f"n{i}": i for i in range(255)}
    assert daemon.incidents() == []


def on_ranks(rank):
    def give(watch, step):
        watch.scalar("both", rank)
        if rank == 1 and step == 1:
            watch.scalar("own", 5)

    train(give, 2)


def test_ranks_need_not_give_the_same_scalars(daemon):
    run_ranks(on_ranks, 2)
    assert exported(daemon, "both", "own") == [(0, "both", 0.5), (1, "both", 0.5), (1, "own", 5)]
    assert exported(daemon, "--rank=0", "--step=1") == [(1, "both", 0), (1, "final", 1)]


def test_an_infinity_is_above_any_limit_and_no_mean_hides_it(folder):
    def give(watch, step):
        watch.scalar("kl", 0.1)
        watch.scalar("kl", math.inf if step == 7 else math.nan)

    with configured(folder, "scalars: [{name: kl, above: 1}]") as daemon:
        train(give, 9)
        assert [value for _, _, value in exported(daemon, "kl")][6:] == [0.1, "Infinity", 0.1]
        assert [(each["kind"], each["first_step"]) for each in daemon.incidents()] == [
            ("scalar", 7)
        ]


def test_a_rule_knows_the_level_from_before_a_resume_and_names_a_checkpoint_there(folder):
    def give(watch, step):
        watch.scalar("entropy", 3 if step < 38 else 1.5 if step < 40 else 0.1)

    with configured(folder) as daemon:
        train(give, 40, folder=folder)
        assert daemon.incidents() == []
        train(give, 15, 40, folder, resume=folder / "39.pt")
        (incident,) = daemon.incidents()
        assert (incident["kind"], incident["first_step"], incident["raised_step"]) == (
            "scalar",
            38,
            40,
        )
        assert daemon.run("checkpoint").strip() == str(folder / "29.pt")
        assert [step for step, _, _ in exported(daemon)] == list(range(55))


def test_a_collapse_does_not_heal_because_the_daemon_has_restarted(folder):
    with configured(folder) as daemon:

        def give(watch, step):
            watch.scalar("entropy", 3 if step < 20 else 0.1)
            if step == 200:
                eventually(lambda: daemon.metric("step") == 199)
                daemon.stop()
                daemon.start()
                eventually(lambda: daemon.metric("ranks_connected") == 1)

        train(give, 230)
        (incident,) = daemon.incidents()
        assert (incident["open"], incident["last_step"]) == (True, 229)


def test_a_rule_that_names_no_scalar_is_told_of(folder):
    with configured(folder) as daemon:
        train(lambda watch, step: watch.scalar("entrophy", 1), 150)
        assert "no scalar matches 'entropy'; near names: entrophy" in daemon.run("explain")
        assert daemon.log.read_text().count("near names: entrophy") == 1


def test_the_archive_has_every_value_though_the_records_are_thinned(folder):
    def give(watch, step):
        watch.note(id=step)
        if step % 700 != 3:
            watch.scalar("count", step)

    with Daemon(folder, "--archive", folder / "archive") as daemon:
        train(give, 2500)
    for flag, rows in (("--scalars", 2497), ("--notes", 2500)):
        archived = command("export", "--archive", folder / "archive", "--job=job", flag).stdout
        assert archived == daemon.run("export", flag) and archived.count("\n") == 1 + rows


def test_the_page_charts_them_as_text(daemon, folder):
    pytest.importorskip("playwright")
    name = "<img src=x onerror=alert(1)>"
    train(lambda watch, step: step % 5 or watch.scalar(name, step), 20)
    daemon.run("report", "-o", folder / "report.html")
    with browser_page() as page:
        page.goto(f"file://{folder}/report.html")
        assert page.locator("#scalars h2").all_inner_texts() == [name]
        assert page.locator("#scalars p").all_inner_texts() == ["With one value: final 1"]
        assert page.locator("#scalars path").last.get_attribute("d").count("M") == 1  # Unbroken.
        assert page.locator("#scalars img").count() == 0


@pytest.mark.skipif(torch.__version__ < "2.11", reason="compiled code is read from PyTorch 2.11 on")
def test_one_that_is_given_in_compiled_code_breaks_no_graph(daemon):
    def twice(watch, x):
        watch.scalar("inside", x.sum())
        return 2 * x

    compiled = torch.compile(twice, fullgraph=True, backend="aot_eager")
    train(lambda watch, step: compiled(watch, torch.full((3,), float(step))), 3)
    assert exported(daemon, "inside") == [(step, "inside", 3 * step) for step in range(3)]


@pytest.mark.parametrize("name", ["grpo", "dpo", "moe"])
def test_the_example_rules_load(folder, name):
    with Daemon(folder, "--config", ROOT / f"deploy/scalars/{name}.yml") as daemon:
        train(lambda watch, step: None, 1)
        assert daemon.run("explain").count("the rule on") == 3
