"""The PyTorch face on real GPUs."""

import math

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

import gradwatch
from harness.models import Model, batch, break_backward, loss_of, place
from harness.oracle import assert_matches, total_norm
from harness.ranks import run_ranks

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_summaries_match_float64_and_the_cpu(dtype):
    x = torch.randn(1001, 333, device="cuda").to(dtype)
    x[5, 7] = math.nan
    tensors = [x, x.t(), x.flatten()[1:], x[:0], x[:1, :1].expand(9, 9)]
    for tensor, got in zip(tensors, gradwatch.summarize(tensors), strict=True):
        assert_matches(got, tensor)
        assert got.fingerprint == gradwatch.summarize(tensor.cpu())[0].fingerprint


def test_a_scaled_step_on_a_side_stream_never_syncs(daemon, caplog):
    model = Model().cuda()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    scaler = torch.amp.GradScaler(init_scale=128)
    tokens = batch(0).cuda()
    torch.cuda.synchronize()
    with (
        gradwatch.Watch(model, optimizer, scaler=scaler) as watch,
        torch.cuda.stream(torch.cuda.Stream()),
    ):
        for step in range(3):
            optimizer.zero_grad()
            loss = loss_of(model, tokens)
            scaler.scale(loss).backward()
            torch.cuda.set_sync_debug_mode("error" if step else "default")
            try:
                norm = watch.step(loss).grad_norm
            finally:
                torch.cuda.set_sync_debug_mode("default")
        assert float(norm) == pytest.approx(total_norm(p.grad for p in model.parameters()) / 128)
    assert caplog.messages == []
    assert_matches(daemon.tensors("grad", 2)["head.weight"], model.head.weight.grad, 128)


def test_a_step_in_a_cuda_graph(daemon, caplog):
    model = Model().cuda()
    tokens = batch(0).cuda()
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with gradwatch.Watch(model) as watch:

        def step():
            model.zero_grad()
            loss_of(model, tokens).backward()
            return watch.step()

        with torch.cuda.stream(side):
            step()
        with torch.cuda.graph(graph):
            result = step()
        for number in range(1, 4):
            tokens.copy_(batch(number))
            graph.replay()
        torch.cuda.synchronize()
    assert caplog.messages == []
    rows = daemon.steps()
    assert [row["step"] for row in rows] == [0, 1, 2, 3]
    assert rows[3]["grad_norm"] == float(result.grad_norm) != rows[2]["grad_norm"]


def over_nccl(rank):
    torch.cuda.set_device(rank)
    group = dist.new_group(backend="nccl")
    inner = Model().cuda()
    model = DDP(inner, process_group=group)
    flags = []
    with gradwatch.Watch(model, group=group) as watch:
        for step in range(2):
            if (rank, step) == (1, 1):
                break_backward(inner.blocks[2].up)
            loss_of(model, batch(step, rank).cuda()).backward()
            flags.append(bool(watch.step().overflow))
    return flags


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two GPUs")
def test_the_nccl_vote(daemon):
    assert run_ranks(over_nccl, 2) == [[False, True]] * 2
    assert place(daemon.incidents()[0]) == (1, 1, "backward", "blocks.2")
