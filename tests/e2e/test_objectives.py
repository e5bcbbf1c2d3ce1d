"""A loss that rises and stays pages, unless it is seen to have an adversary or a moving target."""

import copy

import pytest
import torch
from torch import nn

import gradwatch


def network():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))


@pytest.mark.parametrize(
    ("other", "pages"),
    [("probe", True), ("head", True), ("teacher", True), ("target", False), ("critic", False)],
)
def test_only_how_the_loss_is_made_excuses_a_rise(daemon, never_compiled, other, pages):
    torch.manual_seed(0)
    model, second = network(), network()
    twin = copy.deepcopy(model)
    optimizers = [torch.optim.SGD(each.parameters(), 0.01) for each in (model, second)]
    with gradwatch.Watch(model, optimizers[0]) as watch:
        for step in range(260):
            inputs = torch.randn(8, 4)
            with torch.no_grad():
                goal = 1 + twin(inputs) / 2 if other in ("teacher", "target") else inputs
            output = model(inputs)
            output = second(output) if other in ("head", "critic") else output
            (output - goal).square().mean().backward()
            watch.step(1 + 2 * 0.9**step + max(step - 100, 0) / 50, step)
            optimizers[0].step()
            if other in ("probe", "critic"):
                second(output.detach()).square().mean().backward()
            optimizers[1].step()
            for each in optimizers:
                each.zero_grad()
            if other == "target" and step % 50 == 49:
                twin.load_state_dict(model.state_dict())
    assert [each["kind"] for each in daemon.incidents("critical")] == ["divergence"] * pages
    assert ("not seen a rise of the loss" in daemon.run("explain")) != pages
