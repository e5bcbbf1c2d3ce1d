"""Loops that drop a batch, or try it again; and what a forward pass leaves in the buffers."""

import copy
import math

import pytest
import torch
from torch import nn

import gradwatch
from gradwatch._torch.readers import compiled as in_graphs
from harness.models import place


def network(norm=False):
    torch.manual_seed(0)
    blocks = (
        nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4) if norm else nn.Tanh()) for _ in "abc"
    )
    return nn.Sequential(*blocks)


def by_parts(model):
    return lambda x: model[2](model[1](model[0](x)))


def run(model, steps, bad_input=(), bad_loss=(), bad_module=(), call=None, careful_until=math.inf):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    factor = torch.ones(())
    model[1].register_forward_hook(lambda module, args, output: output * factor)
    with gradwatch.Watch(model, optimizer) as watch:
        forward = call(model) if call else model
        for step in range(steps):
            factor.fill_(math.nan if step in bad_module else 1)
            loss = (
                forward(torch.randn(8, 4) * (math.nan if step in bad_input else 1)).square().mean()
            )
            loss = loss * (math.nan if step in bad_loss else 1)
            if step < careful_until and not loss.isfinite():
                continue
            loss.backward()
            watch.step(loss, step)
            optimizer.step()
            optimizer.zero_grad()


def compiled(model):
    if not in_graphs.available:
        pytest.skip("this PyTorch cannot be observed inside a graph")
    return torch.compile(model, backend="aot_eager")


@pytest.mark.parametrize("call", [None, by_parts, compiled])
def test_a_dropped_batch_is_no_part_of_the_next_step(daemon, call):
    run(network(), 9, bad_input=[3], bad_module=[7], call=call, careful_until=7)
    (incident,) = daemon.incidents()
    assert place(incident) == (7, 0, "forward", "1")
    seen = daemon.tensors("activation", 4)["2"]
    assert (seen["count"], seen["nan"]) == (32, 0)


def test_two_forward_passes_for_one_backward_both_count(daemon):
    model = network()
    with gradwatch.Watch(model) as watch:
        loss = (model(torch.full((8, 4), math.nan)) - model(torch.ones(8, 4))).sum()
        loss.backward()
        watch.step(loss)
    assert place(daemon.incidents()[0]) == (0, 0, "forward", "input")
    assert daemon.tensors("activation")["2"]["count"] == 64


@pytest.mark.parametrize(
    ("where", "batches", "tensor", "safe"),
    [("bad_input", 35, "input", 29), ("bad_module", 35, "1", 28), ("bad_loss", 35, "loss", 29)],
)
def test_a_loop_that_drops_every_batch_is_critical(daemon, where, batches, tensor, safe):
    run(network(), 30 + batches, **{where: range(30, 999)})
    (incident,) = daemon.incidents("critical")
    assert (incident["kind"], incident["first_step"]) == ("not_learning", 30)
    assert (incident["origin"]["tensor"], incident["last_clean_step"]) == (tensor, safe)


def test_the_same_when_compiled(daemon):
    run(network(), 65, bad_module=range(30, 99), call=compiled)
    (incident,) = daemon.incidents("critical")
    assert (incident["kind"], *place(incident)) == ("not_learning", 30, 0, "forward", "1")


def test_a_dropped_last_batch_is_no_page(daemon):
    run(network(), 10, bad_input=[9])
    assert daemon.incidents("critical") == []
    assert daemon.steps()[-1]["verdict"] == "finished"


def test_nor_is_one_whose_gradients_were_cleared(daemon):
    model = network()
    with gradwatch.Watch(model, torch.optim.SGD(model.parameters(), lr=0.01)) as watch:
        for value in (1, 1, math.nan):
            loss = model(torch.randn(8, 4) * value).sum()
            loss.backward()
            if loss.isfinite():
                watch.step(loss)
            model.zero_grad()
    assert [each["severity"] for each in daemon.incidents()] == ["warning"]


def test_many_passes_in_flight_and_an_evaluation_with_gradients_on_are_no_incident(daemon):
    model = network()
    with gradwatch.Watch(model) as watch:
        for _ in range(2):
            sum(model(torch.ones(8, 4)).sum() for _ in range(150)).backward()
            watch.step()
            for _ in range(60):
                model(torch.ones(8, 4))
    assert daemon.incidents() == []


def test_a_dropped_batch_that_ruins_batchnorm_is_critical(daemon):
    run(network(norm=True), 10, bad_input=[5])
    (incident,) = daemon.incidents()
    assert (incident["severity"], incident["origin"]["tensor"]) == ("critical", "0.1.running_mean")
    assert incident["last_clean_step"] < 5


@pytest.mark.parametrize("steps", [6, 12])
@pytest.mark.parametrize("restores", [False, True])
def test_a_skipped_step_that_ruins_batchnorm(daemon, restores, steps):
    model = network(norm=True)
    model.register_buffer("lowest_loss", torch.tensor(math.inf))  # Not finite by design.
    with gradwatch.Watch(model, torch.optim.SGD(model.parameters(), lr=0.01)) as watch:
        guard = gradwatch.Guard(watch)
        for step in range(steps):
            saved = copy.deepcopy(list(model.buffers()))
            loss = model(torch.randn(8, 4) * (math.nan if step == 5 else 1)).square().mean()
            loss.backward()
            if guard.step(loss, step).overflow and restores:
                for buffer, earlier in zip(model.buffers(), saved, strict=True):
                    buffer.copy_(earlier)
            model.zero_grad()
    critical = [(*place(each), each["last_clean_step"]) for each in daemon.incidents("critical")]
    assert critical == ([] if restores else [(5, 0, "parameter", "0.1.running_mean", 4)])
    assert daemon.steps()[-1]["verdict"] == ("finished" if restores else "diverged")


def test_a_variance_that_overflows_in_a_good_step_is_found_at_the_end(daemon):
    model = network(norm=True)
    with gradwatch.Watch(model) as watch:
        for step in range(5):
            model(torch.randn(8, 4)).sum().backward()
            watch.step(1.0, step)
        model[1][1].running_var[0] = math.inf
    (incident,) = daemon.incidents("critical")
    assert (incident["origin"]["tensor"], incident["last_clean_step"]) == ("1.1.running_var", 0)
