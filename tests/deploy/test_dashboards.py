"""The dashboards' queries, in promtool, over jobs that end, overflow or share a name."""

import json
import re
import sys

import yaml

from harness import ROOT, needs, run
from harness.monitoring import SHIPPED

DASHBOARDS = ROOT / "deploy/grafana/dashboards"
# Each job is healthy for ten minutes, and has this verdict for one more. Then its daemon is gone.
JOBS = {"llama": "crashed", "bert": "unwatched", "t5": "finished", "gpt": "healthy"}
KINDS = {"crash": "crashed", "unwatched": "unwatched"}
# As the daemon names them, in the model's order, and as the heat map does.
LAYERS = {"blocks.2": "blocks.002", "blocks.10": "blocks.010", "blocks.100": "blocks.100"}
LAYERS |= {"7": "007", "fc1": "fc1"}


def selector(name="", **labels):
    return name + "{" + ", ".join(f'{key}="{value}"' for key, value in labels.items()) + "}"


def exporter(**common):
    def series(name, values, **labels):
        name = selector(f"gradwatch_{name}", **common, **labels)
        return {"series": name, "values": f"{values} stale"}

    return series


def history(job, end):
    series = exporter(training_job=job)
    yield series("ranks_connected", "1x10")
    yield series("step", "0+100x10")
    yield series("overflow_steps_total", "3x10")
    yield series("last_step_timestamp_seconds", "0+60x10")
    for name in JOBS.values():
        yield series("verdict", f"{name == 'healthy':d}x9 {name == end:d}", verdict=name)
    for layer in LAYERS:
        yield series("layer_grad_norm_squared", "100x10", layer=layer)
    for kind, verdict in KINDS.items():
        yield series("incident_active", f"0x9 {verdict == end:d}", kind=kind, severity="critical")
        for name in ("incident_first_step", "incident_precedence") if verdict == end else ():
            yield series(name, "_x10 1000", kind=kind, severity="critical")


def load(board):
    return json.loads((DASHBOARDS / f"{board}.json").read_text())


def shows(board, title, samples, job="", at="1h", owner="", legend=None):
    (targets,) = (panel["targets"] for panel in load(board)["panels"] if panel["title"] == title)
    (target,) = (each for each in targets if legend in (None, each["legendFormat"]))
    return gives(target["expr"], samples, job, at, owner)


def gives(query, samples, job, at, owner=""):
    values = {"$job": job, "$owner": owner, "$__range": "3h", "$__rate_interval": "2m"}
    for name, value in values.items():
        query = query.replace(name, value)
    return {
        "expr": f"({query}) + 0",  # Without the metric's name.
        "eval_time": at,
        "exp_samples": [
            {"labels": selector(**labels), "value": value} for labels, value in samples
        ],
    }


def check(folder, expectations, series=()):
    series = list(series) or [each for job, end in JOBS.items() for each in history(job, end)]
    test = {"interval": "1m", "input_series": series, "promql_expr_test": list(expectations)}
    rules = [str(SHIPPED / "recording.yml")]
    (folder / "test.yml").write_text(yaml.safe_dump({"rule_files": rules, "tests": [test]}))
    run("promtool", "test", "rules", folder / "test.yml")


def after_the_end():
    rows = []
    for job, end in JOBS.items():
        own = {"training_job": job}
        last = {**own, "verdict": "last seen healthy" if end == "healthy" else end}
        rows.append((last, 1000))
        yield shows("job", "Verdict", [({**own, "verdict": "healthy"}, 1)], job, at="5m")
        yield shows("job", "Verdict", [(last, 1)], job)
        yield shows("job", "Step", [(own, 1000)], job)
        yield shows("job", "Overflow steps", [({}, 3)], job)
        yield shows("job", "Since the last step", [({}, 3000)], job)
        for verdict in KINDS.values():
            yield shows(
                "job", f"{verdict.title()} in this range", [(own, int(end == verdict))], job
            )
        kinds = [kind for kind, verdict in KINDS.items() if verdict == end]
        incidents = [({**own, "kind": kind, "severity": "critical"}, 1000) for kind in kinds]
        yield shows("job", "Incidents in this range", incidents, job)
    yield shows("fleet", "Jobs in this range", rows)
    yield shows("fleet", "Crashed in this range", [({}, 1)])
    yield shows("fleet", "Unwatched in this range", [({}, 1)])


@needs("promtool")
def test_a_job_that_has_ended_stays_on_the_dashboards(folder):
    check(folder, after_the_end())


@needs("promtool")
def test_the_heat_maps_rows_have_names_that_sort_by_number(folder):
    rows = [({"training_job": "t5", "layer": name}, 1) for name in LAYERS.values()]
    check(folder, [shows("job", "Gradient norm by layer, log10", rows, "t5", at="5m")])


# The curves of held values: the panel, the legend, the metric and its value.
HELD = [
    ("Loss", "loss", "loss", 2),
    ("Gradient norm", "last", "grad_norm", 3),
    ("Gradient norm", "peak", "grad_norm_peak", 4),
    ("Largest activation", "RMS", "activation_rms_max", 5),
    ("Largest attention logit", "bound", "attention_logit_max", 6),
    ("Largest update", "RMS", "update_rms_max", 7),
    ("Largest update", "relative", "update_relative_max", 8),
    ("Largest update", "surprise", "update_surprise_max", 9),
    ("Idle experts", "share", "experts_idle_ratio", 0.25),
    ("Stuck weights", "weights", "weights_stuck", 11),
    ("Highest losses of ranks", None, "rank_loss", 12),
    ("Largest own gradients", None, "rank_grad_norm", 13),
]
# These still say something while the steps overflow.
SETTINGS = [("Loss scale", None, "loss_scale", 1024), ("Learning rate", None, "learning_rate", 0.5)]
# Three jobs are called train. Each has the values above times its factor.
FACTORS = {"ann": 1, "bob": 2, "": 3}


def train(owner):
    return {"training_job": "train"} | ({"owner": owner} if owner else {})


def namesakes():
    """Ann's overflows from minute 3, and ends at 6. The others run on, and Bob's is warned."""
    for owner, factor in FACTORS.items():
        series = exporter(**train(owner))
        yield series("ranks_connected", "2x5 0x4" if owner == "ann" else "2x10")
        yield series("step", f"{100 * factor}x10")
        for *_, metric, value in HELD + SETTINGS:
            yield series(metric, f"{value * factor}x10")
        yield series("layer_grad_norm_squared", f"{100**factor}x10", layer="head")
        yield series("verdict", "1x10", verdict="diverged" if owner == "ann" else "healthy")
        for kind in ("attention_logits", "rank_outlier", "loss_spike"):
            active = owner == "bob" or kind == "loss_spike"
            yield series("incident_active", f"{active:d}x10", kind=kind, severity="warning")
    ann = exporter(**train("ann"))
    yield ann("step_overflow", "0x2 1x7")
    yield ann("steps_total", "0+10x5 50x4")
    yield ann("overflow_steps_total", "0 0 0 10 20 30x5")
    yield exporter(**train("bob"))("step_overflow", "0x10")


def of_train(title, samples, owner, at, legend=None):
    return shows("job", title, samples, "train", at, owner, legend)


@needs("promtool")
def test_curves_stop_at_a_nan_and_at_the_end(folder):
    def expectations():
        ann = train("ann")
        for at, finite, running in (("2m", 1, 1), ("3m", 0, 1), ("6m", 0, 0)):
            for drawn, panels in ((finite, HELD), (running, SETTINGS)):
                for title, legend, _, value in panels:
                    yield of_train(title, [(ann, value)] * drawn, "ann", at, legend)
            layers = [({**ann, "layer": "head"}, 1)] * finite
            yield of_train("Gradient norm by layer, log10", layers, "ann", at)
            for title in ("Loss", "Gradient norm"):
                yield of_train(title, [(ann, 1 - finite)], "ann", at, "NaN or Inf")
            yield of_train("Last step", [(ann, 1 - finite)], "ann", at)
            yield of_train("Running", [(ann, running)], "ann", at)
            peaks = [(ann, 4)] * finite + [(train("bob"), 8), (train(""), 12)]
            yield shows("fleet", "Peak norm", peaks, at=at)
            yield shows("fleet", "Jobs, NaN or Inf", [({}, 1 - finite)], at=at)
            yield shows("fleet", "Jobs running", [({}, 2 + running)], at=at)
            verdicts = [({"verdict": "healthy"}, 2)] + [({"verdict": "diverged"}, 1)] * running
            yield shows("fleet", "Running jobs by verdict", verdicts, at=at)
        yield of_train("Steps that overflow", [(ann, 20 / 40)], "ann", "4m")
        yield of_train("Steps that overflow", [], "ann", "6m")
        yield shows("fleet", "Steps a second", [], at="6m")
        yield of_train("Last step", [(ann, 1)], "ann", "1h")
        yield of_train("Running", [(ann, 0)], "ann", "1h")

    check(folder, expectations(), namesakes())


@needs("promtool")
def test_jobs_of_one_name_stay_apart(folder):
    def expectations():
        rows = []
        for owner, factor in FACTORS.items():
            own = train(owner)
            for title, legend, _, value in HELD + SETTINGS:
                yield of_train(title, [(own, value * factor)], owner, "2m", legend)
            layers = [({**own, "layer": "head"}, factor)]
            yield of_train("Gradient norm by layer, log10", layers, owner, "2m")
            warned = int(owner == "bob")
            kinds = [({"kind": kind}, warned) for kind in ("attention_logits", "rank_outlier")]
            yield of_train("Early warnings", kinds, owner, "2m")
            yield of_train("Early warnings in this range", [({}, 2 * warned)], owner, "1h")
            verdict = "diverged" if owner == "ann" else "last seen healthy"
            rows.append(({**own, "verdict": verdict}, 100 * factor))
        yield shows("fleet", "Jobs in this range", rows)
        yield shows("fleet", "Jobs, warning", [({"severity": "warning"}, 3)], at="2m")
        yield shows("fleet", "Jobs, early warning", [({}, 1)], at="2m")
        (chooser,) = (each for each in load("job")["templating"]["list"] if each["name"] == "owner")
        choices = [({"choice": choice}, 1) for choice in ("<ann>", "<bob>", "<>")]
        yield gives(chooser["query"].removeprefix("query_result"), choices, "train", "1h")

    check(folder, expectations(), namesakes())


def test_every_selector_of_the_job_dashboard_names_the_owner():
    board = load("job")
    queries = [target for panel in board["panels"] for target in panel["targets"]]
    text = " ".join(each["expr"] for each in queries + board["annotations"]["list"])
    selectors = re.findall(r"gradwatch_[\w:]+(\{.*?\})?", text)
    assert selectors
    assert all('owner="$owner", training_job="$job"' in each for each in selectors)


@needs("promtool")
def test_the_safe_checkpoint_is_the_lowest_that_a_node_still_stands_by(folder):
    a, b = (exporter(instance=node, **train("ann")) for node in "ab")
    bob = exporter(instance="a", **train("bob"))
    series = [
        a("ranks_connected", "1x8"),
        a("safe_checkpoint_step", "100x1", path="/100", attempt="1"),
        a("safe_checkpoint_step", "_x2 200x6", path="/200", attempt="1"),
        # It knows of earlier harm from minute 4, and its daemon is the first to go.
        b("ranks_connected", "1x5"),
        b("safe_checkpoint_step", "_x4 150x1", path="/150", attempt="1"),
        # Bob's only checkpoint turns out not to be safe.
        bob("ranks_connected", "1x8"),
        bob("safe_checkpoint_step", "50x3", path="/50", attempt="1"),
    ]
    ann = [("ann", "1m", 100), ("ann", "3m", 200), ("ann", "4m", 150), ("ann", "1h", 150)]
    expectations = [
        of_train("Safe checkpoint", [({"attempt": "1", "path": f"/{step}"}, step)], owner, at)
        for owner, at, step in [*ann, ("bob", "3m", 50)]
    ]
    expectations += [of_train("Safe checkpoint", [], "bob", at) for at in ("4m", "1h")]
    check(folder, expectations, series)


@needs("promtool")
def test_an_incident_has_one_row_with_its_command_and_its_page(folder):
    series, rows = [], {}
    # Node a knows the rank from the vote, and is scraped before the rank's own node, b.
    for owner, attempt, node, start, precedence, step in (
        ("ann", "1", "a", 1, 9, 12),
        ("ann", "1", "b", 2, 5, 12),
        ("ann", "2", "b", 2, 7, 30),
        ("bob", "1", "b", 2, 8, 40),
    ):
        labels = {**train(owner), "attempt": attempt, "kind": "overflow", "severity": "critical"}
        labels |= {"rank": "3"} | ({"host": "b"} if node == "b" else {})
        more = {"details": f"explain {node}"} | ({"link": "/page"} if owner == "ann" else {})
        export = exporter(instance=node, id=node + attempt, **labels)
        series.append(export("incident_first_step", f"_x{start} {step}x5", **more))
        series.append(export("incident_precedence", f"_x{start} {precedence}x5", **more))
        rows[owner, attempt, node] = (labels | more, step)
    ann, bob = [rows["ann", "1", "b"], rows["ann", "2", "b"]], [rows["bob", "1", "b"]]
    expectations = [
        shows("fleet", "Active incidents", ann + bob, at="3m"),
        of_train("Incidents in this range", [rows["ann", "1", "a"]], "ann", "1m"),
        of_train("Incidents in this range", ann, "ann", "1h"),
        of_train("Incidents in this range", bob, "bob", "1h"),
    ]
    check(folder, expectations, series)


@needs("promtool")
def test_the_archives_are_on_the_health_dashboard(folder):
    series = []
    for node, healthy, writes, failures in (("a", 1, 60, 0), ("b", 1, 60, 0), ("c", 0, 0, 30)):
        export = exporter(instance=node)
        series.append(export("archive_healthy", f"{healthy}x5"))
        series.append(export("archive_writes_total", f"0+{writes}x5"))
        series.append(export("archive_failures_total", f"0+{failures}x5"))
    expectations = [
        shows("health", "Archives failing", [({}, 1)], at="5m"),
        shows("health", "Archived a second", [({}, 2)], at="5m", legend="archive writes"),
        shows("health", "Archived a second", [({}, 0.5)], at="5m", legend="archive failures"),
    ]
    check(folder, expectations, series)


def test_the_committed_dashboards_are_the_generated_ones(folder):
    run(sys.executable, DASHBOARDS.parent / "generate.py", folder / "made")
    made = {path.name: path.read_text() for path in (folder / "made").iterdir()}
    assert made == {path.name: path.read_text() for path in DASHBOARDS.iterdir()}
