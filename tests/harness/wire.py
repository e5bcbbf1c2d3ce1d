"""A second client of the wire, made from the .proto file alone, for streams that no shim sends."""

import math
import os
import queue
import subprocess
import time

# Or every subprocess that a test starts would pause gRPC, and log that.
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from harness import ROOT

METHOD = "/gradwatch.v1.Ingest/Report"


def messages(file, *names):
    command = ["protoc", "--descriptor_set_out=/dev/stdout", f"gradwatch/v1/{file}.proto"]
    compiled = subprocess.check_output(command, cwd=ROOT / "proto")
    files = descriptor_pb2.FileDescriptorSet.FromString(compiled).file
    classes = message_factory.GetMessages(files, pool=descriptor_pool.DescriptorPool())
    return [classes[f"gradwatch.v1.{name}"] for name in names]


Batch, Step = messages("ingest", "Batch", "Step")


def hello(rank=0, size=1, **changes):
    fields = {"job": b"job", "attempt": b"first", "key": b"key", "host": b"host%d" % rank}
    sizes = {"rank": rank, "world_size": size, "local_ranks": size}
    return {"wire_version": 1, **fields, **sizes, **changes}


def table(tensors, owner=0, per_layer=8):
    """Shards, so that every rank's row has to be merged."""
    names = (b"blocks.%d.w%d" % divmod(i, per_layer) for i in range(tensors))
    return [{"name": name, "kind": "KIND_GRAD", "owner": owner, "copies": 1} for name in names]


def summaries(tensors):
    """The rows of a step, with numbers as wide as a large model's. `step` takes them."""
    values = [
        (0, 0.8 * x, x, -5 * x, 5 * x, 0) for x in (1e-3 * (1 + i % 7) for i in range(tensors))
    ]
    columns = {
        "tensor": range(tensors),
        "format": bytes(tensors),
        "count": [1 << 24] * tensors,
        "zeros": [3] * tensors,
        "near_zero": [20_000] * tensors,
        "underflow": [300] * tensors,
        "abs_argmin": [5_000_000] * tensors,
        "abs_argmax": [7_000_000] * tensors,
        "fingerprint": range(tensors),
        "values": [value for row in values for value in row],
    }
    return Step(summaries=columns).SerializeToString()


def step(number, size=1, rows=b"", *, norm=1.0, loss=1.0, bad=None, step=None):
    """On an overflow, `bad` says whether this rank made the NaN or only received it.

    `step` is the trainer's number, where that is not `number`.
    """
    vote = {"voters": size, "grad_norm": norm, "loss": loss}
    origin = None
    if bad is not None:
        vote |= {"grad_norm": math.inf, "bad_gradient": size, "holds_origin": 1}
        origin = (
            {
                "evidence": "EVIDENCE_MADE",
                "phase": "PHASE_BACKWARD",
                "tensor": b"blocks.3",
                "nan": 1,
            }
            if bad
            else {
                "evidence": "EVIDENCE_REDUCED",
                "phase": "PHASE_REDUCED",
                "tensor": b"blocks.0.w0",
            }
        )
    step = number if step is None else step
    head = Step(sequence=number, step=step, time=time.time(), vote=vote, origin=origin)
    return head.SerializeToString() + rows  # Protobuf merges messages that are joined.


class Stream:
    """One stream, on a connection of its own. A refusal raises grpc.RpcError."""

    def __init__(self, address, credentials=None):
        options = [
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.enable_http_proxy", 0),
            ("grpc.enable_retries", 0),
            ("grpc.default_authority", "localhost"),
        ]
        self._channel = (
            grpc.secure_channel(address, credentials, options)
            if credentials
            else grpc.insecure_channel(address, options)
        )
        self._outbox = queue.SimpleQueue()
        self.acks = self._channel.stream_stream(METHOD)(iter(self._outbox.get, None), timeout=3000)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def post(self, encoded=None, **batch):
        """Does not wait for the acknowledgement."""
        self._outbox.put(encoded or Batch(**batch).SerializeToString())

    def send(self, encoded=None, **batch):
        self.post(encoded, **batch)
        next(self.acks)
        return self

    def close(self):
        self._outbox.put(None)
        self._channel.close()


def report(address, steps, **who):
    """A whole job of one rank, with its goodbye."""
    with Stream(address) as stream:
        stream.send(hello=hello(**who), steps=steps, goodbye={})
