"""Reading several daemons, and reading over HTTP."""

import contextlib
import sqlite3
import time

import pytest

from harness import eventually, wire
from harness.daemon import Daemon, gradwatch, refusal, strict_json
from harness.monitoring import Receiver


def test_every_command_reads_a_daemon_as_it_reads_its_folder(daemon):
    rows = wire.summaries(3)
    with wire.Stream(daemon.address) as stream:
        stream.send(hello=wire.hello(job=b"\xff/?&"), tensors=wire.table(3))
        # More steps than one answer holds.
        steps = [wire.step(n, rows=rows, loss=1 + 1 / (n + 3)) for n in range(17_000)]
        stream.send(steps=[*steps, wire.step(17_000, rows=rows, bad=True)], goodbye={})
    for words in ("incidents", "explain", "show", "report", "export", "export --tensors"):
        remote = gradwatch(*words.split(), "--from", f"http://{daemon.http}/").stdout
        remote = remote.replace(f"--from http://{daemon.http}", f"--data {daemon.data}")
        assert remote == daemon.run(*words.split()) != ""
    assert len(daemon.steps()) == 17_001


def test_what_is_served_lacks_the_hash_of_the_key(daemon):
    wire.report(daemon.address, [wire.step(0)])
    with contextlib.closing(sqlite3.connect(daemon.data / "gradwatch.db")) as database:
        ((key_hash,),) = database.execute("SELECT key_hash FROM attempts")
    answer = daemon.get("/api/v1/store/attempts?attempt=0&sequence=0&limit=0", text=False)
    assert b"first" in answer
    assert max(key_hash, ~key_hash).to_bytes(8, "big") not in answer  # As CBOR writes it.


def test_a_source_that_cannot_be_read_is_named(daemon):
    url = f"http://{daemon.http}"
    assert "is not a URL" in refusal("explain", "--from", daemon.http)
    assert "HTTP status 404" in refusal("explain", "--from", url + "/metrics")
    with Receiver() as other:
        assert f"cannot read {other.url}" in refusal("explain", "--from", other.url)
    daemon.stop()
    assert f"cannot read {url}: no connection" in refusal("explain", "--from", url)


@contextlib.contextmanager
def two_nodes(folder):
    """Yields the daemons, and the streams of their four ranks, which have done one step."""
    with contextlib.ExitStack() as stack:
        nodes = [stack.enter_context(Daemon(folder / n, "--stall-after=1s")) for n in "ab"]
        ranks = [stack.enter_context(wire.Stream(nodes[r // 2].address)) for r in range(4)]
        for rank, stream in enumerate(ranks):
            hello = wire.hello(rank, 4, local_ranks=2, host=b"node-%d" % (rank // 2))
            stream.send(hello=hello, steps=[wire.step(0, 4)])
        yield nodes, ranks


def merged(nodes, kind):
    """Where the one incident began, by either order of the nodes, and by the metrics."""
    found = []
    for order in (nodes, nodes[::-1]):
        listed = gradwatch("incidents", "--json", *(f"--data={node.data}" for node in order))
        found += [each for each in strict_json(listed.stdout) if each["kind"] == kind]
    first, second = found
    best = min(nodes, key=lambda node: node.metric("incident_precedence", kind=kind))
    assert first["id"] == second["id"] in [each["id"] for each in best.incidents()]
    return first["message"].split("Began: ")[1]


BACKWARD = {"stage": "STAGE_BACKWARD", "observations": 20, "saw_backward": True}


@pytest.mark.parametrize(
    ("late", "culprits"),
    [
        ([BACKWARD, {"stage": "STAGE_FORWARD", "observations": 3}], "rank 3 on node-1 is in"),
        ([{"stage": "STAGE_BETWEEN_STEPS"}] * 2, "ranks 2 and 3 on node-1 has not"),
        ([{"stage": "STAGE_VOTE"}] * 2, "ranks 2 and 3 on node-1 ended"),
        (
            [{"stage": "STAGE_FORWARD", "observations": 3}] * 2,
            "every rank on node-1 is in the forward pass",
        ),
    ],
    ids=["one rank", "a whole node waits for data", "a whole node skips backward", "or hangs"],
)
def test_a_stall_names_the_node_that_is_furthest_behind(folder, late, culprits):
    beats = [BACKWARD, {**BACKWARD, "observations": 21}, *late]
    with two_nodes(folder) as (nodes, ranks):

        def both_stall():
            for stream, beat in zip(ranks, beats, strict=True):
                stream.send(heartbeat={"sequence": 1, **beat})
            return all(node.metric("incident_first_step", kind="stall") for node in nodes)

        eventually(both_stall)
        assert merged(nodes, "stall").startswith(culprits)
        for stream in ranks:
            stream.send(goodbye={})


def test_the_ranks_that_were_lost_first_are_named(folder):
    with two_nodes(folder) as (nodes, ranks):
        for stream in ranks[:2]:
            stream.send(steps=[wire.step(1, 4)])  # Which the others did not live to deliver.
        for rank in (2, 3, 0, 1):
            ranks[rank].close()
            time.sleep(0.8)
        eventually(lambda: all(n.metric("incident_first_step", kind="rank_lost") for n in nodes))
        assert merged(nodes, "rank_lost").startswith("rank 2 on node-1.")
