"""Real ranks on three nodes, to the pager: through the shipped Prometheus and Alertmanager files,
with their own waits, and by webhook."""

import contextlib
import os
import time

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel as DDP

import gradwatch
from harness import eventually, monitoring
from harness.daemon import Daemon
from harness.models import Model, batch, break_backward, loss_of
from harness.ranks import Ranks

pytestmark = monitoring.needs_monitoring

# Owner, job, what goes wrong, and the incident that must wake someone.
FAILURES = [
    ("ada", "train", "nan", "overflow"),
    ("ada", "train", "nan", "overflow"),  # After a restart.
    ("bob", "train", "nan", "overflow"),
    ("ada", "slow", "rise", "divergence"),
    ("ada", "buggy", "raise", "crash"),
]


def job(rank, addresses, folder, owner, name, fault):
    os.environ.update(GRADWATCH_HOST=f"node-{rank}", GRADWATCH_OWNER=owner)
    inner = Model()
    model, optimizer = DDP(inner), torch.optim.SGD(inner.parameters(), lr=0.01)
    noise = torch.Generator().manual_seed(0)
    with gradwatch.Watch(model, optimizer, job=name, address=addresses[rank]) as watch:
        for step in range(330 if fault == "rise" else 12):
            optimizer.zero_grad()
            if rank == 1 and step == 10 and fault != "rise":
                (folder / "began").write_text(str(time.time()))
                if fault == "raise":
                    raise ValueError("a bad shard")
                break_backward(inner.blocks[2].up)
            loss_of(model, batch(step, rank)).backward()
            loss = 1 + 4 * 0.97**step + 0.02 * torch.rand((), generator=noise).item()
            # A spike that heals, and then a rise that does not.
            watch.step(loss + 3 * (step in (150, 151) or step >= 250), step)
            optimizer.step()
            if step == 250 and rank == 1:
                (folder / "began").write_text(str(time.time()))
            if step == 5:
                if rank == 0:
                    torch.save(inner.state_dict(), folder / f"{owner}-{name}.pt")
                torch.distributed.barrier()
                watch.checkpoint(folder / f"{owner}-{name}.pt")


@pytest.mark.parametrize(
    "how", ["scraped", pytest.param("pushed", marks=pytest.mark.long), "archived"]
)
def test_each_failure_wakes_someone_once_within_15_seconds(folder, how):
    with contextlib.ExitStack() as stack:
        pager, hook = (stack.enter_context(monitoring.Receiver()) for _ in range(2))
        manager = stack.enter_context(monitoring.alertmanager(folder, pager, as_shipped=True))
        flags = [f"--webhook={hook.url}"] + [f"--archive={folder}/archive"] * (how == "archived")
        flags += [f"--alertmanager=http://{manager}"] * (how != "scraped")
        nodes = [stack.enter_context(Daemon(folder / name, *flags)) for name in "abc"]
        stack.enter_context(monitoring.prometheus(folder, nodes, manager, as_shipped=True))
        times = []
        for failure in FAILURES:
            with Ranks(job, 3, [node.address for node in nodes], folder, *failure[:3]) as ranks:
                ranks.wait()
            times.append(float((folder / "began").read_text()))
        eventually(lambda: len(pager.timed("/")) >= len(FAILURES), 40)
        time.sleep(12)  # A scrape, and a group's interval, for what would come twice.

    posts = [(at, post) for at, post in hook.timed("/") if post["severity"] == "critical"]
    assert len(posts) == len(pager.timed("/")) == len(FAILURES)
    assert [post["kind"] for _, post in hook.timed("/") if post["job"] == "slow"] == [
        "loss_spike",
        "divergence",
    ]
    pages = {page["commonLabels"]["attempt"]: (at, page) for at, page in pager.timed("/")}
    posts.sort(key=lambda each: each[1]["time"])
    for (owner, name, fault, kind), began, (posted, post) in zip(
        FAILURES, times, posts, strict=True
    ):
        paged, page = pages[post["attempt"]]
        print(
            f"{how}, {kind}: posted after {posted - began:.1f} s, paged after {paged - began:.1f} s"
        )
        assert max(posted, paged) - began < 15
        (alert,) = page["alerts"]
        labels, words = alert["labels"], alert["annotations"]
        assert (post["owner"], post["job"], post["kind"]) == (owner, name, kind)
        assert [labels[key] for key in ("owner", "namespace", "training_job", "kind")] == [
            owner,
            owner,
            name,
            kind,
        ]
        assert (post["origin"]["rank"], labels.get("host")) == (
            (None, None) if fault == "rise" else (1, "node-1")
        )
        assert post["checkpoint"] == f"{folder}/{owner}-{name}.pt"
        assert words["summary"].endswith("; safe checkpoint " + post["checkpoint"])
        assert words["details"].startswith(f"gradwatch explain {post['id']} --")
        assert f"attempt={post['attempt']}" in words["link"]
        assert ("a bad shard" in words["description"]) == (fault == "raise" and how != "scraped")
