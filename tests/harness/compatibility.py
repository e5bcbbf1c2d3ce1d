"""What a program can see of a daemon's data, to compare between releases."""

import re


def readings(daemon):
    """Leaves out messages, which are for people, and ids, which are opaque."""
    incidents = [{**each, "message": None, "id": None} for each in daemon.incidents()]
    tensors = daemon.steps("--tensors", "--per-rank")
    series = re.findall(r"^(gradwatch_\w+)(\{.*\})? ", daemon.get("/metrics"), re.MULTILINE)
    return {
        "incidents": incidents,
        "steps": daemon.steps(),
        "tensor_rows": len(tensors),
        "tensors": tensors[::40],
        "histograms": daemon.steps("--histograms")[::100],
        "metrics": {name: sorted(re.findall(r'(\w+)="', labels)) for name, labels in series},
    }


def contents_of(capture):
    return {
        "step": capture.step,
        "rank": capture.rank,
        "notes": capture.notes,
        "inputs": [[each.tolist() for each in batch.args] for batch in capture.inputs],
        "rng": len(capture.rng),
    }
