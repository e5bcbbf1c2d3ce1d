"""What a step really does to the weights, under any optimizer."""

import pytest
import torch
from torch import nn

import gradwatch


class Signs(torch.optim.Optimizer):
    """It has no state that could give its update away."""

    def __init__(self, groups):
        super().__init__(groups, {"lr": 1e-4})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for each in group["params"]:
                each -= group["lr"] * each.grad.sign()


def train(steps, dtype=torch.float32, before_update=lambda step, optimizer: None, rate=1e-4):
    """Returns each step's change of the first matrix, over its RMS."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 32)).to(dtype)
    optimizer = Signs([{"params": model[i].parameters(), "lr": rate} for i in (2, 0)])
    changes = []
    with gradwatch.Watch(model, optimizer) as watch:
        for step in range(steps):
            inputs = torch.randn(32, 64, dtype=dtype)
            loss = (model(inputs) - inputs[:, :32]).square().mean()
            loss.backward()
            watch.step(loss, step)
            before = model[0].weight.detach().double()
            before_update(step, optimizer)
            optimizer.step()
            model.zero_grad()
            changes.append(float((model[0].weight.detach() - before).norm() / before.norm()))
    return changes


def test_the_change_is_that_of_the_whole_matrix(daemon):
    true = train(41)
    rows = [row for row in daemon.steps("--updates") if row["tensor"] == "0.weight"]
    assert [row["step"] for row in rows] == [19, 39]
    assert [row["relative"] for row in rows] == pytest.approx([true[19], true[39]], rel=0.05)
    assert {row["update"] for row in rows} == {None} and daemon.incidents() == []


@pytest.mark.parametrize(("rate", "is_spike"), [(1e-3, False), (2e-2, True)])
def test_a_jump_in_a_later_groups_rate(daemon, rate, is_spike):
    def jump(step, optimizer):
        optimizer.param_groups[1]["lr"] = rate if step >= 55 else 1e-4

    train(61, before_update=jump)
    found = [each["message"] for each in daemon.incidents() if each["kind"] == "update_spike"]
    assert len(found) == is_spike
    assert all('"0.weight"' in each and "group 1 rose from 0.0001" in each for each in found)


def test_weights_that_never_move_are_found_within_20_steps(daemon):
    train(
        21,
        before_update=lambda step, it: [each.grad.zero_() for each in it.param_groups[1]["params"]],
    )
    (found,) = daemon.incidents()
    assert found["kind"] == "stuck_weights" and found["origin"]["tensor"].startswith("0.")


def test_a_bf16_matrix_whose_updates_round_away(daemon):
    train(31, torch.bfloat16, rate=3e-5)
    (found,) = daemon.incidents()
    assert found["kind"] == "stuck_weights" and "% of its elements" in found["message"]


@pytest.mark.parametrize(
    ("zero", "pages"), [(range(155), False), (range(15, 70), False), (range(15, 200), True)]
)
def test_a_rate_of_zero_pages_only_when_it_outlasts_a_plan(daemon, zero, pages):
    def schedule(step, optimizer):
        for group in optimizer.param_groups:
            group["lr"] = 0 if step + 1 in zero else 1e-4

    train(190, before_update=schedule, rate=0 if 0 in zero else 1e-4)
    found = [(each["kind"], each["severity"]) for each in daemon.incidents()]
    assert found == [("not_learning", "critical" if pages else "warning")]
