"""Which of a job's nodes posts an incident, and runs --on-incident for it."""

import time

import pytest

from harness import eventually, monitoring
from harness.daemon import gradwatch
from harness.nodes import Nodes


@pytest.fixture
def hook(monkeypatch):
    with monitoring.Receiver() as receiver:
        monkeypatch.setenv("GRADWATCH_WEBHOOK", receiver.url)
        yield receiver


def crash(nodes, firsts):
    """By rank: whether its exception is its own, and whether the job's store said it was first."""
    for rank, (own, first) in firsts.items():
        error = {
            "error": b"ValueError: bad" if own else b"gloo",
            "time": time.time(),
            "sequence": 5,
        }
        nodes.streams.pop(rank).send(
            goodbye={"crash": {**error, "secondary": not own, "first": first}}
        )


CRASHES = {
    "one raises": ({1: (True, True), 0: (False, False), 2: (False, False)}, 1),
    "all raise": ({0: (True, False), 1: (True, False), 2: (True, True)}, 2),
    "a node is gone": ({0: (False, True), 2: (False, False)}, None),
    "the first node is gone, with the job's store": ({1: (False, None), 2: (False, None)}, None),
}


@pytest.mark.parametrize("archived", [False, True], ids=["alone", "archived"])
def test_a_crash_is_posted_once(folder, hook, archived):
    flags = [f"--archive={folder}/archive"] * archived
    with Nodes(folder, 3, *flags, f"--on-incident=mktemp -p {folder} ran.XXXXXX", ranks=1) as nodes:
        for name, (firsts, _) in CRASHES.items():
            nodes.begin(job=name.encode()).step(5)
            crash(nodes, firsts)
        eventually(lambda: len(hook.posts) == len(CRASHES))
        for daemon in nodes.daemons:  # Each ends its elections first.
            daemon.stop()
    posts = sorted((post["job"], post["origin"]["rank"]) for post in hook.posts)
    assert posts == sorted((name, rank) for name, (_, rank) in CRASHES.items())
    assert len(list(folder.glob("ran.*"))) == len(CRASHES)
    stores = [f"--data={each.data}" for each in nodes.daemons]
    for job in ("one raises", "all raise"):
        story = gradwatch("explain", *stores, "--job", job).stdout
        assert ("other ranks raised the same" in story) == (job == "all raise")


def test_a_killed_rank_is_explained_before_the_crash_that_it_causes(folder):
    with Nodes(folder, 2) as nodes:
        nodes.begin().step(5)
        nodes.streams.pop(3).close()
        crash(nodes, {0: (False, True), 1: (False, False)})
        for daemon in nodes.daemons:
            eventually(daemon.incidents)
    story = gradwatch("explain", *(f"--data={each.data}" for each in nodes.daemons)).stdout
    assert "rank_lost" in story and "began    rank 3 on node-1" in story


def test_the_one_post_has_what_other_nodes_know_and_is_not_repeated_after_a_restart(folder, hook):
    with Nodes(
        folder, 3, f"--archive={folder}/archive", "--page-url=https://view.example/"
    ) as nodes:
        nodes.night(folder, culprit=3)
        eventually(lambda: hook.posts)
        for daemon in nodes.daemons:
            daemon.stop()
            daemon.start()
    (post,) = hook.posts
    assert (post["origin"]["rank"], post["checkpoint"]) == (3, f"{folder}/19")
    assert post["link"] == "https://view.example/?job=job&attempt=first&owner=ada"
    flags = f"--archive {folder}/archive --owner=ada --job=job"
    assert post["details"] == f"gradwatch explain {post['id']} {flags}"


def test_another_node_posts_if_the_origins_daemon_dies_before_it_has(folder, hook):
    with Nodes(folder, 3, f"--archive={folder}/archive") as nodes:
        nodes.begin().step(5)
        nodes.step(culprit=3)
        eventually(lambda: len(list(folder.glob("archive/*/*/*/claims/*/1_*"))) == 3)
        nodes.lose(1)
        eventually(lambda: hook.posts)
        nodes.end()
    assert [post["kind"] for post in hook.posts] == ["overflow"]
