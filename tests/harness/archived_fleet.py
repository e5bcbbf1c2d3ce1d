"""The archive of a job with more nodes than a test could run daemons for."""

import json
import struct

from harness import wire
from harness.fleet import OVERFLOW, SPIKE
from harness.nodes import Nodes

(ArchiveObject,) = wire.messages("archive", "ArchiveObject")
ORDINARY = 1
SAVES = [*range(100), 120, OVERFLOW]  # All ranks declare each.


def _checksum(data):
    total = len(data)
    padded = data + bytes(-len(data) % 8)
    for (word,) in struct.iter_unpack("<Q", padded):
        mixed = (total ^ word) * 0x9E3779B97F4A7C15 % 2**64
        total = (mixed << 29 | mixed >> 35) % 2**64
    return total


def _copy_head(source, node, ranks):
    """As the node with that number would have written it."""
    head = ArchiveObject.FromString(source.read_bytes().partition(b"\n")[2])
    shift, host = (node - ORDINARY) * ranks, f"node-{node}"
    for table in head.tables:
        values = table.rows[0].values
        if table.name == "attempts":
            values[4].text = f"{host}/{node * ranks}".encode()
        elif table.name == "ranks":
            values[0].integer += shift
            values[1].text = host.encode()
        elif table.name == "incidents":
            incident = json.loads(values[0].text)
            origin = incident["origin"]
            origin["ranks"] = [rank + shift for rank in origin["ranks"]]
            origin["host"] = origin["host"] and host
            values[0].text = json.dumps(incident).encode()
    body = head.SerializeToString()
    name = f"{node * ranks}-{(node + 1) * ranks - 1}_{node:016x}_{source.name.split('_', 2)[2]}"
    source.with_name(name).write_bytes(b"gradwatch archive 1 %016x\n" % _checksum(body) + body)


def make_archived_fleet(folder, count, ranks, tensors, culprit):
    """Ada's job has a spike, and then a NaN on the last rank of the node `culprit`.

    Four nodes are real daemons, and the rest are copies of the ordinary one. Returns the archive.
    """
    archive, real = folder / "archive", [0, ORDINARY, culprit, count - 1]
    flags = [f"--archive={archive}", "--max-rate=64GiB"]
    with Nodes(folder, count, *flags, ranks=ranks, only=real) as nodes:
        nodes.begin(tensors)
        for number in range(OVERFLOW + 1):
            bad_rank = (culprit + 1) * ranks - 1 if number == OVERFLOW else None
            nodes.step(culprit=bad_rank, norm=100 if number == SPIKE else 1)
            if number in SAVES:
                nodes.save(folder / f"checkpoint-{number}", nodes.streams)
        nodes.end()
        nodes.vanish()
    (ordinary,) = archive.glob(f"*/*/*/heads/{ORDINARY * ranks}-*")
    for node in set(range(count)) - set(real):
        _copy_head(ordinary, node, ranks)
    return archive
