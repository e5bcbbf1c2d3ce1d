"""The shipped configuration and rules, in a real Prometheus."""

import contextlib
import getpass
import json
import re
import socket

import pytest
import torch
import yaml
from torch.nn.parallel import DistributedDataParallel as DDP

import gradwatch
from harness import ROOT, eventually, monitoring, run, wire
from harness.daemon import Daemon, get
from harness.models import Model, at, break_backward, train
from harness.monitoring import SHIPPED
from harness.ranks import run_ranks

pytestmark = monitoring.needs_monitoring


@pytest.fixture
def prometheus(daemon, folder):
    with monitoring.prometheus(folder, [daemon]) as server:
        yield server


def one_bad_step(rank):
    inner = Model()
    model = DDP(inner)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    fault = at(5, break_backward, inner.blocks[2].up) if rank == 1 else None
    with gradwatch.Watch(model, optimizer) as watch:
        return train(model, optimizer, watch, 40, rank, fault, skip_bad=True)


def test_one_bad_step_between_two_scrapes_is_counted_and_fires_the_alert(daemon, prometheus):
    value = prometheus.values
    assert prometheus.ask("alerts")["alerts"] == []
    results, _ = run_ranks(one_bad_step, 2)
    assert [each["open"] for each in daemon.incidents()] == [False]

    (alert,) = eventually(lambda: prometheus.ask("alerts")["alerts"], 60)
    assert alert["state"] == "firing"
    assert alert["labels"] == {
        "alertname": "GradwatchOverflow",
        "training_job": "job",
        "owner": getpass.getuser(),
        "namespace": getpass.getuser(),
        "attempt": daemon.incidents()[0]["attempt"],
        "kind": "overflow",
        "severity": "critical",
        "rank": "1",
        "host": socket.gethostname(),
        "phase": "backward",
        "tensor": "blocks.2",
    }
    eventually(lambda: value("gradwatch_steps_total") == [40])
    assert value("gradwatch_overflow_steps_total") == [1]
    norm = results[-1][1]
    assert value("gradwatch_grad_norm") == [pytest.approx(norm)]
    assert value("sqrt(sum(gradwatch_layer_grad_norm_squared))") == [pytest.approx(norm, 1e-5)]
    assert value('gradwatch_incident_first_step{rank="1", tensor="blocks.2"}') == [5]


# The rule that kube-prometheus-stack has by default.
INHIBIT_BY_NAMESPACE = """inhibit_rules:
  - source_matchers: [severity = critical]
    target_matchers: [severity =~ warning|info]
    equal: [namespace, alertname]
"""


@pytest.mark.parametrize("how", ["scraped", "pushed"])
def test_one_owners_critical_alert_hides_no_other_owners_warning(folder, how):
    with contextlib.ExitStack() as stack:
        receiver = stack.enter_context(monitoring.Receiver())
        shipped = re.search(
            r"inhibit_rules:.*?\n\n", (SHIPPED / "alertmanager.yml").read_text(), re.S
        )
        changes = {shipped[0]: INHIBIT_BY_NAMESPACE}
        manager = stack.enter_context(monitoring.alertmanager(folder, receiver, changes))
        flags = [f"--alertmanager=http://{manager}"] if how == "pushed" else []
        daemon = stack.enter_context(Daemon(folder, *flags))
        if how == "scraped":
            stack.enter_context(monitoring.prometheus(folder, [daemon], manager))
        # A lost rank is critical, unless all of a node's ranks go at once.
        for job, attempt, size in ((b"both", b"1", 2), (b"mild", b"1", 2), (b"both", b"2", 1)):
            with contextlib.ExitStack() as ranks:
                for rank in range(size):
                    hello = wire.hello(rank, size, job=job, attempt=attempt, owner=job)
                    stream = ranks.enter_context(wire.Stream(daemon.address))
                    stream.send(hello=hello, steps=[wire.step(0, size)])
            eventually(
                lambda job=job: not daemon.metric("ranks_connected", training_job=job.decode())
            )

        def states():
            alerts = json.loads(get(f"http://{manager}/api/v2/alerts"))
            return {
                (each["labels"]["training_job"], each["labels"]["severity"]): each["status"][
                    "state"
                ]
                for each in alerts
                if each["labels"]["alertname"] == "GradwatchRankLost"
            }

        eventually(lambda: len(now := states()) == 3 and now["both", "warning"] == "suppressed", 60)
        assert states()["mild", "warning"] == states()["both", "critical"] == "active"


def test_the_scrape_passes_promtool_whatever_the_names(daemon):
    model = torch.nn.ModuleDict({'a"b\\c\n{}\udcff': Model(depth=1)})
    (inner,) = model.values()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with gradwatch.Watch(model, optimizer, job='x"} 1\n# \x1b[2J\udc80é') as watch:
        train(inner, optimizer, watch, 3, fault=at(2, break_backward, inner.head))
    scrape = daemon.get("/metrics")
    run("promtool", "check", "metrics", input=scrape)
    assert "gradwatch_incident_first_step{" in scrape
    assert "\x1b" not in scrape and "nan" not in scrape.lower().split()


def test_the_shipped_files_pass_their_checks():
    run("promtool", "check", "config", "prometheus.yml", cwd=SHIPPED)
    run("promtool", "test", "rules", "alerts_test.yml", "recording_test.yml", cwd=SHIPPED)


def test_every_kind_has_an_alert_and_every_alert_a_test_and_a_runbook_section(daemon):
    groups = yaml.safe_load((SHIPPED / "alerts.yml").read_text())["groups"]
    alerts = {rule["alert"]: rule for group in groups for rule in group["rules"] if "alert" in rule}
    wire.report(daemon.address, [wire.step(0)])
    kinds = set(re.findall(r'incident_active\{.*kind="(\w+)"', daemon.get("/metrics")))
    assert len(kinds) == 26
    for kind in kinds:
        assert f'kind="{kind}"' in alerts["Gradwatch" + kind.title().replace("_", "")]["expr"]

    tests = yaml.safe_load((SHIPPED / "alerts_test.yml").read_text())["tests"]
    checks = [check for test in tests for check in test["alert_rule_test"]]
    assert {check["alertname"] for check in checks if check["exp_alerts"]} == set(alerts)
    for rule in alerts.values():
        page, section = rule["annotations"]["runbook_url"].split("#")
        headings = re.findall(r"^#+ (.+)", (ROOT / page).read_text(), re.MULTILINE)
        assert section in [heading.lower().replace(" ", "-") for heading in headings]
