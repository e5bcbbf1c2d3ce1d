"""CUDA graphs: captured by hand, and by torch.compile."""

import math

import pytest
import torch

import gradwatch
from harness import eventually
from harness.accelerator import (
    DEVICE,
    ON_GPU,
    capture,
    needs_device,
    runtime,
    the_rest_needs_a_gpu,
    why_no_compile,
)
from harness.models import Model, batch, loss_of, place, wire_fault
from harness.oracle import total_norm

pytestmark = needs_device
WARM_UPS, BAD_STEP = 3, 6


class Job:
    """A model whose data and fault lie at fixed addresses, as a graph needs them."""

    def __init__(self):
        self.model = Model(depth=3).to(DEVICE)
        self.tokens = batch(0).to(DEVICE)
        self.fault = wire_fault(self.model.blocks[1].down, DEVICE)

    def passes(self):
        self.model.zero_grad()
        loss = loss_of(self.model, self.tokens)
        loss.backward()
        return loss.detach()

    def load(self, step):
        self.tokens.copy_(batch(step))
        self.fault.fill_(math.nan if step == BAD_STEP else 0)


def warm_up(step):
    runtime.synchronize()
    with runtime.stream(runtime.Stream()):
        for _ in range(WARM_UPS):
            step()
    runtime.synchronize()


def assert_replays_were_observed(daemon):
    """For a model that is not trained. Each step has its own batch's values, and only once."""
    assert [row["step"] for row in daemon.steps()] == list(range(BAD_STEP + 1))
    twin, outputs = Model(depth=3), []
    twin.blocks[2].register_forward_hook(lambda _, args, output: outputs.append(output))
    for step in range(WARM_UPS, BAD_STEP):
        (grad,) = torch.autograd.grad(loss_of(twin, batch(step)), outputs[-1])
        for kind, tensor in (("activation", outputs[-1]), ("activation_grad", grad)):
            row = daemon.tensors(kind, step)["blocks.2"]
            assert row["count"] == tensor.numel()
            assert row["norm"] == pytest.approx(total_norm([tensor]), rel=1e-3)
    assert_the_nan_was_traced(daemon)


def assert_the_nan_was_traced(daemon):
    assert [place(each) for each in daemon.overflows()] == [(BAD_STEP, 0, "forward", "blocks.1")]


def test_a_whole_step(daemon, caplog):
    job = Job()
    with gradwatch.Watch(job.model) as watch:
        warm_up(lambda: watch.step(job.passes()))
        replay = capture(lambda: watch.step(job.passes()))
        for step in range(WARM_UPS, BAD_STEP + 1):
            job.load(step)
            assert bool(replay().overflow) == (step == BAD_STEP)
    assert caplog.messages == []
    assert_replays_were_observed(daemon)
    the_rest_needs_a_gpu("CUDA graphs")


def test_checkpoints_and_incidents_between_replays(daemon, folder):
    job, heard = Job(), []
    optimizer = torch.optim.AdamW(job.model.parameters(), fused=True, capturable=ON_GPU)
    with gradwatch.Watch(job.model, optimizer, on_incident=heard.append) as watch:

        def whole():
            watch.step(job.passes())
            optimizer.step()

        warm_up(whole)
        replay = capture(whole)
        for step in range(WARM_UPS, BAD_STEP + 3):
            job.load(step)
            replay()
            torch.save(job.model.state_dict(), folder / f"{step}.pt")
            watch.checkpoint(folder / f"{step}.pt")
        eventually(lambda: heard or (not ON_GPU and replay()))
    assert daemon.run("checkpoint") == f"{folder}/{BAD_STEP - 1}.pt\n"
    the_rest_needs_a_gpu("CUDA graphs")


def test_forward_and_backward_alone_and_then_an_eager_step(daemon, caplog):
    job = Job()
    with gradwatch.Watch(job.model) as watch:
        warm_up(lambda: watch.step(job.passes()))
        replay = capture(job.passes)
        for step in range(WARM_UPS, BAD_STEP + 1):
            job.load(step)
            assert bool(watch.step(replay()).overflow) == (step == BAD_STEP)
    assert caplog.messages == []
    assert_replays_were_observed(daemon)
    the_rest_needs_a_gpu("CUDA graphs")


def test_a_whole_step_with_the_guard(daemon, caplog):
    job = Job()
    optimizer = torch.optim.AdamW(job.model.parameters(), fused=True, capturable=ON_GPU)
    with gradwatch.Watch(job.model, optimizer) as watch:
        guard = gradwatch.Guard(watch, max_norm=0.1)
        warm_up(lambda: guard.step(job.passes()))
        replay = capture(lambda: guard.step(job.passes()))
        for step in range(WARM_UPS, BAD_STEP + 3):
            job.load(step)
            before = job.model.head.weight.detach().clone()
            replay()
            assert job.model.head.weight.equal(before) == (step == BAD_STEP)
        assert guard.skipped_steps == 1
    assert all(parameter.isfinite().all() for parameter in job.model.parameters())
    assert caplog.messages == []
    assert_the_nan_was_traced(daemon)
    the_rest_needs_a_gpu("CUDA graphs")


@pytest.mark.long
def test_reduce_overhead(daemon, caplog):
    if reason := why_no_compile():
        pytest.skip(reason)
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    job = Job()
    job.model = torch.compile(job.model, mode="reduce-overhead", fullgraph=True)
    with gradwatch.Watch(job.model) as watch:
        for step in range(BAD_STEP + 1):
            job.load(step)
            torch.compiler.cudagraph_mark_step_begin()
            assert bool(watch.step(job.passes()).overflow) == (step == BAD_STEP)
    assert [record.message for record in caplog.records if record.name == "gradwatch"] == []
    assert_replays_were_observed(daemon)
    the_rest_needs_a_gpu("CUDA graphs")
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == 0
