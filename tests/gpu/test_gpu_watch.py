"""Statistics, signals, streams and the off switch."""

import contextlib
import math

import pytest
import torch

import gradwatch
from harness.accelerator import DEVICE, ON_GPU, needs_device, runtime, the_rest_needs_a_gpu
from harness.models import (
    Model,
    at,
    batch,
    break_backward,
    break_forward,
    large_batch,
    loss_of,
    place,
    routed_model,
)
from harness.oracle import (
    EVERY_SIGNAL,
    adam_updates,
    assert_matches,
    assert_reading,
    assert_updates,
    expert_loads,
    logit_bounds,
    total_norm,
)

pytestmark = needs_device
DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


@contextlib.contextmanager
def host_must_not_wait():
    if ON_GPU:
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if ON_GPU:
            torch.cuda.set_sync_debug_mode("default")


def views(dtype):
    x = torch.randn(1000, 336, device=DEVICE).to(dtype)
    x[5, 7] = math.nan
    return {
        "contiguous": x,
        "transposed": x.t(),
        "channels_last": x.view(10, 10, 10, 336).permute(0, 3, 1, 2),
        "padded": x[:, :333],
        "misaligned": x.flatten()[1:],
        "expanded": x[:1, :1].expand(9, 9),
    }


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_summaries_match_float64_and_the_cpu(dtype):
    tensors = [*views(dtype).values(), torch.empty(0, dtype=dtype, device=DEVICE)]
    for tensor, got in zip(tensors, gradwatch.summarize(tensors), strict=True):
        assert_matches(got, tensor)
        assert got.fingerprint == gradwatch.summarize(tensor.cpu())[0].fingerprint


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_watched_tensor_in_each_layout(dtype, daemon, caplog):
    tensors = views(dtype)
    with gradwatch.Watch(torch.nn.Linear(1, 1, device=DEVICE)) as watch:
        for name, tensor in tensors.items():
            watch.probe(name, tensor)
        watch.step()
    assert caplog.messages == []
    rows = daemon.tensors("activation", rank=0)
    for name, tensor in tensors.items():
        row, flat = rows[name], tensor.flatten().abs()
        assert_matches(row, tensor, indices=False)
        # Of equal elements, a watched tensor may name any.
        assert flat[row["abs_argmax"]] == flat.nan_to_num(0).max()
        assert flat[row["abs_argmin"]] == flat.nan_to_num(9).min()
        assert row["nan"] == 0 or flat[row["first_nonfinite"]].isnan()


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_nan_is_traced(phase, daemon, caplog):
    model = Model().to(DEVICE)
    fault = at(2, {"forward": break_forward, "backward": break_backward}[phase], model.blocks[2].up)
    with gradwatch.Watch(model) as watch:
        for step in range(3):
            fault(step)
            loss_of(model, batch(step).to(DEVICE)).backward()
            assert bool(watch.step().overflow) == (step == 2)
    assert caplog.messages == []
    assert [place(each) for each in daemon.overflows()] == [(2, 0, phase, "blocks.2")]


def test_a_scaled_step_on_a_side_stream_never_syncs(daemon, caplog):
    model = Model().to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    scaler = torch.amp.GradScaler(DEVICE, init_scale=128)
    tokens = batch(0).to(DEVICE)
    runtime.synchronize()
    with (
        gradwatch.Watch(model, optimizer, scaler=scaler) as watch,
        runtime.stream(runtime.Stream()),
    ):
        for step in range(3):
            optimizer.zero_grad()
            loss = loss_of(model, tokens)
            scaler.scale(loss).backward()
            with host_must_not_wait() if step else contextlib.nullcontext():
                norm = watch.step(loss).grad_norm
        assert float(norm) == pytest.approx(total_norm(p.grad for p in model.parameters()) / 128)
    assert caplog.messages == []
    assert_matches(daemon.tensors("grad", 2)["head.weight"], model.head.weight.grad, 128)
    the_rest_needs_a_gpu("streams to wait for")


def test_the_guard_with_a_fused_optimizer_never_syncs(daemon, caplog):
    model = Model().to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    with gradwatch.Watch(model, optimizer) as watch:
        guard = gradwatch.Guard(watch, max_norm=0.1)
        for step in range(3):
            optimizer.zero_grad()
            if step == 2:
                break_backward(model.blocks[1].up)
            before = model.head.weight.detach().clone()
            loss_of(model, batch(step).to(DEVICE)).backward()
            with host_must_not_wait() if step else contextlib.nullcontext():
                guard.step()
            assert model.head.weight.equal(before) == (step == 2)
    assert caplog.messages == []
    the_rest_needs_a_gpu("streams to wait for")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_signals_match_float64_and_never_sync(dtype, daemon, caplog):
    model = routed_model().to(DEVICE, dtype)
    block = model.blocks[1]
    block.keeps = True
    rate = torch.tensor(0.01, device=DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), rate, fused=True)
    tokens = large_batch(0).to(DEVICE)
    with gradwatch.Watch(model, optimizer, every=EVERY_SIGNAL) as watch:
        for step in range(3):
            optimizer.zero_grad(set_to_none=False)
            with host_must_not_wait() if step else contextlib.nullcontext():
                model(tokens).float().square().mean().backward()
                watch.step()
                optimizer.step()
    assert caplog.messages == []
    query, key, chosen = block.kept
    assert_updates(daemon, 2, adam_updates(model, optimizer))
    assert_reading(daemon.tensors("attention_logit", 2)["blocks.1"], logit_bounds(query, key))
    assert_reading(daemon.tensors("expert_load", 2)["blocks.1"], expert_loads(chosen, 4))
    assert {row["norm"] for row in daemon.tensors("leftover_grad", 2).values()} == {0}
    the_rest_needs_a_gpu("streams to wait for")


def test_the_off_switch_keeps_the_flag_and_the_norm(daemon, caplog, monkeypatch):
    monkeypatch.setenv("GRADWATCH_DISABLE", "1")
    model = Model().to(DEVICE)
    with gradwatch.Watch(model) as watch:
        loss_of(model, batch(0).to(DEVICE)).backward()
        expected = total_norm(p.grad for p in model.parameters())
        assert float(watch.step().grad_norm) == pytest.approx(expected, rel=1e-5)
        model.head.weight.grad[1, 1] = math.nan
        assert watch.step().overflow
    (message,) = caplog.messages
    assert "GRADWATCH_DISABLE" in message
