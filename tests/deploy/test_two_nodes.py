"""One sharded job on two nodes, from its ranks to the pager and the dashboards."""

import contextlib
import getpass
import json
import math
import os
import re
import time

import pytest
import torch
from torch.distributed.fsdp import fully_shard

import gradwatch
from harness import ROOT, eventually, monitoring
from harness.daemon import Daemon, strict_json
from harness.daemon import gradwatch as command
from harness.models import Model, at, batch, break_backward, loss_of, place
from harness.ranks import run_ranks

pytestmark = monitoring.needs_monitoring

DASHBOARDS = ROOT / "deploy/grafana/dashboards"
NOT_IN_THESE_JOBS = (
    "attention_logit_max|update_\\w+_max|experts_idle|weights_stuck"  # test_dashboards.py has them.
)
STEPS, BAD_STEP, BAD_RANK = 30, 12, 3


def sharded(rank, addresses):
    """Returns the last step's loss, and its whole gradients in float64."""
    os.environ["GRADWATCH_HOST"] = f"node-{rank // 2}"
    model = Model()
    for module in (*model.blocks, model):
        fully_shard(module)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with gradwatch.Watch(model, optimizer, job="llama", address=addresses[rank // 2]) as watch:
        for step in range(STEPS):
            optimizer.zero_grad()
            fault = at(BAD_STEP, break_backward, model.blocks[2].up)
            handle = fault(step) if rank == BAD_RANK else None
            loss = loss_of(model, batch(step, rank))
            loss.backward()
            if not watch.step(loss, step).overflow:
                optimizer.step()
            if handle is not None:
                handle.remove()
            time.sleep(0.1)  # So that several scrapes see it run.
    return loss.item(), {n: p.grad.full_tensor().double() for n, p in model.named_parameters()}


def mixed_precision(rank, address, path):
    """Has what FSDP does not show: a loss scale, and each rank's own gradient."""
    model = torch.nn.parallel.DistributedDataParallel(Model())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler("cpu")
    with gradwatch.Watch(model, optimizer, scaler=scaler, job="bert", address=address) as watch:
        for step in range(3):
            loss = loss_of(model, batch(step, rank))
            scaler.scale(loss).backward()
            watch.step(loss, step)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            path.write_text("weights")
            watch.checkpoint(path)
            time.sleep(1)  # So that scrapes see it run.


def check_the_values(prometheus, results):
    def job(rule):
        return prometheus.values(f'training_job:gradwatch_{rule}{{training_job="llama"}}')

    eventually(lambda: prometheus.values('gradwatch_step{training_job="llama"}') == [STEPS - 1] * 2)
    time.sleep(2)  # For the rules to see both nodes' last values.
    gradients = results[0][1]
    layers = {}
    for name, gradient in gradients.items():
        layer = re.match(r"blocks\.\d+|\w+", name)[0]
        layers[layer] = math.hypot(layers.get(layer, 0), gradient.norm())
    assert job("step:max") == [STEPS - 1]
    assert job("world_size:max") == [4]
    assert job("loss:max") == [pytest.approx(sum(loss for loss, _ in results) / 4)]
    assert job("grad_norm:max") == [pytest.approx(math.hypot(*layers.values()), 1e-5)]
    by_layer = 'training_job_layer:gradwatch_grad_norm:root_sum{training_job="llama"}'
    series = prometheus.ask("query", query=by_layer)["result"]
    found = {each["metric"]["layer"]: float(each["value"][1]) for each in series}
    assert found == pytest.approx(layers, 1e-5)
    for counter, total in (("steps", STEPS), ("overflow_steps", 1)):
        query = f'max(gradwatch_{counter}_total{{training_job="llama"}})'
        assert prometheus.values(query) == [total]


def check_the_diagnosis(nodes):
    alone = [node.incidents("critical") for node in nodes]
    assert [place(incident)[1] for (incident,) in alone] == [
        BAD_RANK
    ] * 2  # The vote tells the other node.
    assert [incident["origin"]["tensor"] for (incident,) in alone] == [None, "blocks.2"]
    stories = set()
    for sources in (
        [f"--data={node.data}" for node in nodes],
        [f"--from=http://{node.http}" for node in reversed(nodes)],
        [f"--data={nodes[0].data}", f"--from=http://{nodes[1].http}"],
    ):
        (incident,) = strict_json(command("incidents", "--json", "--job=llama", *sources).stdout)
        assert place(incident) == (BAD_STEP, BAD_RANK, "backward", "blocks.2")
        stories.add(command("explain", "--job=llama", *sources).stdout)
        stories.add(command("explain", alone[0][0]["id"], *sources).stdout)
        assert "rank 3 on node-1" in command("report", "--job=llama", *sources).stdout
    (story,) = stories
    assert 'rank 3 on node-1, in the backward pass of module "blocks.2"' in story
    assert re.findall(r"^[ >] (\d) +(node-\d)", story, re.MULTILINE) == [
        (str(rank), f"node-{rank // 2}") for rank in range(4)
    ]


def check_the_dashboards(prometheus):
    def returns_data(query, job):
        query = (
            query.replace("$job", job)
            .replace("$owner", getpass.getuser())
            .replace("$__rate_interval", "1m")
        )
        query = query.replace("$__range", "3h")
        assert not re.search(r"\${?[a-z_]", query)
        run = {"start": time.time() - 120, "end": time.time(), "step": 1}
        series = prometheus.ask("query_range", query=query, **run)["result"]
        return any(math.isfinite(float(value)) for each in series for _, value in each["values"])

    checked = 0
    for path in DASHBOARDS.iterdir():
        board = json.loads(path.read_text())
        targets = [target for panel in board["panels"] for target in panel["targets"]]
        for query in [each["expr"] for each in targets + board["annotations"].get("list", [])]:
            if re.search(NOT_IN_THESE_JOBS, query):
                continue
            hidden_by_fsdp = re.search("loss_scale|rank_grad_norm|safe_checkpoint", query)
            assert returns_data(query, "bert" if hidden_by_fsdp else "llama"), query
            checked += 1
        for variable in board["templating"]["list"]:
            if variable["name"] == "job":
                metric, label = re.fullmatch(
                    r"label_values\((.+), (.+)\)", variable["query"]
                ).groups()
                jobs = prometheus.ask(f"label/{label}/values", **{"match[]": metric})
                assert jobs == ["bert", "llama"]
    assert checked > 40


@pytest.mark.parametrize("push", [False, True], ids=["scraped", "scraped and pushed"])
def test_a_nan_on_one_rank_gives_one_notification_that_names_it(folder, push):
    with contextlib.ExitStack() as stack:
        receiver = stack.enter_context(monitoring.Receiver())
        manager = stack.enter_context(monitoring.alertmanager(folder, receiver))
        flags = [f"--alertmanager=http://{manager}"] if push else []
        flags.append(f"--archive={folder}/archive")
        nodes = [stack.enter_context(Daemon(folder / name, *flags)) for name in "ab"]
        prometheus = stack.enter_context(monitoring.prometheus(folder, nodes, manager))

        run_ranks(mixed_precision, 2, nodes[0].address, folder / "saved")
        results = run_ranks(sharded, 4, [node.address for node in nodes])
        eventually(lambda: receiver.posts, 60)
        check_the_values(prometheus, results)
        check_the_diagnosis(nodes)
        check_the_dashboards(prometheus)

        # Several of the Alertmanager's group intervals have passed meanwhile.
        (notification,) = receiver.posts
        assert notification["groupLabels"] == {
            "owner": getpass.getuser(),
            "training_job": "llama",
            "attempt": nodes[1].incidents()[0]["attempt"],
        }
        (alert,) = notification["alerts"]
        summary = "overflow in llama at step 12, rank 3 on node-1, backward, blocks.2"
        assert alert["annotations"]["summary"] == summary
        assert (alert["labels"]["rank"], alert["labels"]["severity"]) == ("3", "critical")
