"""A two-rank job beside other copies of gRPC and protobuf, imported in either order."""

import importlib
import os
import sys
from pathlib import Path

RANK = int(os.environ["RANK"])
NEIGHBOURS = ["grpc", "google.protobuf.struct_pb2", "torch.utils.tensorboard"]
for name in [*NEIGHBOURS, "gradwatch"] if RANK == 0 else ["gradwatch", *NEIGHBOURS]:
    importlib.import_module(name)

import grpc  # noqa: E402
import torch  # noqa: E402
from torch.utils.tensorboard import SummaryWriter  # noqa: E402

import gradwatch  # noqa: E402

assert Path(gradwatch.__file__).is_relative_to(sys.prefix)
torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(torch.nn.Linear(4, 4)))
channel = grpc.insecure_channel(os.environ["GRADWATCH_ADDRESS"], [("grpc.default_authority", "x")])
with gradwatch.Watch(model) as watch, SummaryWriter(f"events-{RANK}") as writer:
    for step in range(5):
        loss = model(torch.ones(4)).sum() * (torch.nan if (step, RANK) == (3, 1) else 1)
        loss.backward()
        writer.add_scalar("norm", watch.step(loss, step).grad_norm, step)
        model.zero_grad()
        ping = channel.stream_stream("/gradwatch.v1.Ingest/Report")(iter([b""]), timeout=60)
        assert list(ping) == [b""]
torch.distributed.destroy_process_group()
