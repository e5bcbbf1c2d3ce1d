"""The shipped configuration and rules, in a real Prometheus."""

import json
import re
import shutil
import subprocess
import urllib.parse

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel as DDP

import gradwatch
from harness import ROOT, eventually
from harness.daemon import get
from harness.models import Model, at, break_backward, train
from harness.ranks import run_ranks

SHIPPED = ROOT / "deploy/prometheus"

pytestmark = pytest.mark.skipif(
    not (shutil.which("prometheus") and shutil.which("promtool")),
    reason="needs prometheus and promtool; `make test` installs them",
)


def promtool(*arguments, **options):
    done = subprocess.run(["promtool", *arguments], capture_output=True, cwd=SHIPPED, **options)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()


@pytest.fixture
def prometheus(daemon, folder):
    """A function that asks the API of a Prometheus that scrapes `daemon` every second."""
    config = (SHIPPED / "prometheus.yml").read_text()
    assert "127.0.0.1:19470" in config
    (folder / "prometheus.yml").write_text(
        config.replace("127.0.0.1:19470", daemon.http).replace("15s", "1s")
    )
    shutil.copy(SHIPPED / "alerts.yml", folder)
    log = folder / "prometheus.log"
    flags = [
        f"--config.file={folder}/prometheus.yml",
        f"--storage.tsdb.path={folder}/tsdb",
        "--web.listen-address=127.0.0.1:0",
    ]
    with log.open("w") as file, subprocess.Popen(["prometheus", *flags], stderr=file) as process:
        try:
            eventually(lambda: "ready to receive" in log.read_text())
            address = re.search(r'"Listening on" .*address=(\S+)', log.read_text())[1]

            def ask(path, **query):
                url = f"http://{address}/api/v1/{path}?{urllib.parse.urlencode(query)}"
                return json.loads(get(url))["data"]

            yield ask
        finally:
            process.kill()


def one_bad_step(rank):
    inner = Model()
    model = DDP(inner)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    fault = at(5, break_backward, inner.blocks[2].up) if rank == 1 else None
    with gradwatch.Watch(model, optimizer) as watch:
        return train(model, optimizer, watch, 40, rank, fault, skip_bad=True)


def test_one_bad_step_between_two_scrapes_is_counted_and_fires_the_alert(daemon, prometheus):
    def value(query):
        return [float(each["value"][1]) for each in prometheus("query", query=query)["result"]]

    eventually(lambda: value("up") == [1], 60)
    assert prometheus("alerts")["alerts"] == []
    results, _ = run_ranks(one_bad_step, 2)
    assert [each["open"] for each in daemon.incidents()] == [False]

    (alert,) = eventually(lambda: prometheus("alerts")["alerts"], 60)
    assert alert["state"] == "firing"
    assert alert["labels"] == {
        "alertname": "GradwatchOverflow",
        "training_job": "job",
        "kind": "overflow",
        "severity": "critical",
    }
    eventually(lambda: value("gradwatch_steps_total") == [40])
    assert value("gradwatch_overflow_steps_total") == [1]
    norm = results[-1][1]
    assert value("gradwatch_grad_norm") == [pytest.approx(norm)]
    assert value("sqrt(sum(gradwatch_layer_grad_norm_squared))") == [pytest.approx(norm, 1e-5)]
    assert value('gradwatch_incident_first_step{rank="1", tensor="blocks.2"}') == [5]


def test_the_scrape_passes_promtool_whatever_the_names(daemon):
    model = torch.nn.ModuleDict({'a"b\\c\n{}\udcff': Model(depth=1)})
    (inner,) = model.values()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with gradwatch.Watch(model, optimizer, job='x"} 1\n# \x1b[2J\udc80é') as watch:
        train(inner, optimizer, watch, 3, fault=at(2, break_backward, inner.head))
    scrape = daemon.get("/metrics")
    promtool("check", "metrics", input=scrape.encode())
    assert "gradwatch_incident_first_step{" in scrape
    assert "\x1b" not in scrape and "nan" not in scrape.lower().split()


def test_the_shipped_files_pass_their_checks():
    promtool("check", "config", "prometheus.yml")
    promtool("test", "rules", "alerts_test.yml")
