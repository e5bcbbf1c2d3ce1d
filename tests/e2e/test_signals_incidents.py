"""Real loops whose weights do not move, whose gradients pile up, or whose loss need not fall."""

import math

import pytest
import torch
from torch import nn

import gradwatch
from harness.models import Model, batch, loss_of, train

OFTEN = {"leftover_grad": 2, "param": 10}


def kinds(daemon):
    return [each["kind"] for each in daemon.incidents()]


def incidents_of(daemon, model, optimizer, steps=70):
    with gradwatch.Watch(model, optimizer, every=OFTEN) as watch:
        train(model, optimizer, watch, steps)
    return daemon.incidents()


def test_a_layer_that_is_left_out_of_the_optimizer(daemon):
    model = Model(depth=2)
    held = [p for name, p in model.named_parameters() if not name.startswith("blocks.1.")]
    optimizer = torch.optim.AdamW(held, lr=0.01)
    (incident,) = incidents_of(daemon, model, optimizer)
    assert incident["kind"] == "stuck_weights" and "no optimizer" in str(incident)
    assert incident["origin"]["tensor"].startswith("blocks.1.")


def test_bf16_weights_whose_updates_round_away(daemon):
    model = Model(depth=1).bfloat16()
    (incident,) = incidents_of(daemon, model, torch.optim.AdamW(model.parameters(), lr=1e-3))
    assert incident["kind"] == "stuck_weights" and "bfloat16" in str(incident)
    assert incident["origin"]["tensor"].endswith("norm.weight")


def test_a_rate_of_zero(daemon):
    model = Model(depth=1)
    (incident,) = incidents_of(daemon, model, torch.optim.AdamW(model.parameters(), lr=0.0))
    assert incident["kind"] == "not_learning" and "rate is zero" in str(incident)


@pytest.mark.parametrize("activations", ["blocks", "none"])
@pytest.mark.parametrize("vote_first", [True, False])
def test_gradients_that_are_never_cleared(daemon, vote_first, activations):
    model = Model(depth=1)
    optimizer = torch.optim.AdamW(model.parameters())
    with gradwatch.Watch(model, optimizer, every=OFTEN, activations=activations) as watch:
        for step in range(10):
            before = {name: p.grad.norm() for name, p in model.named_parameters() if step}
            loss_of(model, batch(step)).backward()
            for end in (watch.step, optimizer.step)[:: 1 if vote_first else -1]:
                end()
            if step == 8:
                expected = before
    assert kinds(daemon) == ["uncleared_gradients"]
    norms = {name: row["norm"] for name, row in daemon.tensors("leftover_grad", 8).items()}
    assert norms == pytest.approx({name: float(norm) for name, norm in expected.items()}, 1e-4)


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("loop", ["clears late", "accumulates", "votes on each micro-batch"])
def test_gradients_that_are_cleared_in_any_way(daemon, loop, set_to_none):
    model = Model(depth=1)
    optimizer = torch.optim.AdamW(model.parameters())
    with gradwatch.Watch(model, optimizer, every={"leftover_grad": 1}) as watch:
        for step in range(6):
            for micro in range(1 if loop == "clears late" else 4):
                loss = loss_of(model, batch(4 * step + micro))
                if micro == 0:
                    optimizer.zero_grad(set_to_none)
                loss.backward()
                if loop == "votes on each micro-batch" and micro < 3:
                    watch.step()
            watch.step()
            optimizer.step()
    rows = [row for row in daemon.steps("--tensors") if row["kind"] == "leftover_grad"]
    assert {row["norm"] for row in rows} == {0} and kinds(daemon) == []


def drifting_loss(step):
    """It falls, and slowly rises to well above where it began."""
    return torch.tensor(max(2 - step / 100, 1.1 + step / 200) + 0.05 * math.sin(step**2))


STEPS = 360


@pytest.mark.parametrize(
    ("objective", "expected"), [(None, True), ("minimize", True), ("other", False)]
)
def test_the_objective_reaches_the_daemon(daemon, objective, expected):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    optimizers = [torch.optim.SGD(layer.parameters(), lr=1e-3) for layer in model]  # Of one loss.
    with gradwatch.Watch(model, optimizers, objective=objective) as watch:
        for step in range(STEPS):
            model.zero_grad()
            model(torch.ones(2)).backward()
            watch.step(drifting_loss(step))
            for optimizer in optimizers:
                optimizer.step()
    assert ("divergence" in kinds(daemon)) == expected


@pytest.mark.parametrize("watched", ["the generator", "both", "both, at each phase"])
def test_a_gan_is_inferred_and_its_gradients_count_as_cleared(daemon, never_compiled, watched):
    torch.manual_seed(0)
    gan = nn.ModuleDict({"maker": nn.Linear(2, 2), "judge": nn.Linear(2, 1)})
    maker, judge = gan.values()
    makers, judges = (torch.optim.SGD(each.parameters(), lr=1e-3) for each in gan.values())
    given = (maker, makers) if watched == "the generator" else (gan, [makers, judges])
    with gradwatch.Watch(*given) as watch:
        for step in range(STEPS):
            fake = maker(torch.randn(16, 2))
            judges.zero_grad()
            (judge(fake.detach()) - 2 * judge(torch.ones(2))).mean().backward()
            if watched == "both, at each phase":
                watch.step(drifting_loss(step))
            judges.step()
            makers.zero_grad()
            (-judge(fake)).mean().backward()
            watch.step(drifting_loss(step))
            makers.step()
    assert kinds(daemon) == []


def test_gradients_that_are_assigned_need_no_clearing(daemon):
    model = Model(depth=1)
    model.head = nn.LazyLinear(model.head.out_features)  # It has no shape yet.
    optimizer = torch.optim.AdamW(model.parameters())
    with gradwatch.Watch(model, optimizer, every=OFTEN) as watch:
        for step in range(10):
            gradients = torch.autograd.grad(loss_of(model, batch(step)), list(model.parameters()))
            for parameter, gradient in zip(model.parameters(), gradients, strict=True):
                parameter.grad = gradient
            watch.step()
            optimizer.step()
    assert kinds(daemon) == [] and len(daemon.steps()) == 10
