"""Models that do not fit fp16."""

import pytest
import torch

import gradwatch
from harness.models import Model, batch, gated_model, loss_of, place


def train_in_fp16(model, steps, scale):
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    scaler = torch.amp.GradScaler("cpu", scale)
    with gradwatch.Watch(model, optimizer, scaler=scaler) as watch:
        for step in range(steps):
            with torch.autocast("cpu", torch.float16):
                loss = loss_of(model, batch(step))
            scaler.scale(loss).backward()
            watch.step(loss, step)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()


@pytest.mark.parametrize("layer", ["up", "down"])
def test_a_value_near_the_top_inside_a_block_that_returns_fp32(daemon, layer):
    model = Model()
    model.blocks[2].get_submodule(layer).bias.data[0] = -50_000
    train_in_fp16(model, 3, 1.0)
    (incident,) = daemon.incidents()
    assert (incident["kind"], incident["origin"]["tensor"]) == ("headroom", f"blocks.2.{layer}")
    assert not model.blocks[2].up._forward_hooks


def test_a_product_near_the_top_in_a_gated_mlp(daemon):
    train_in_fp16(gated_model(200), 3, 1.0)
    (incident,) = daemon.incidents()
    assert (incident["kind"], incident["origin"]["tensor"]) == ("headroom", "blocks.1.down[input]")


def test_a_forward_pass_that_always_overflows_is_one_page_with_the_origin(daemon):
    model = Model()
    model.blocks[1].down.bias.data[0] = 1e5
    train_in_fp16(model, 220, 65536.0)
    (incident,) = daemon.incidents("critical", "warning")
    assert incident["kind"] == "loss_scale_collapse"
    assert place(incident) == (0, 0, "forward", "blocks.1")
    assert '"blocks.1"' in incident["message"] and "not harmed" in incident["message"]


def test_a_model_that_overflows_from_its_first_step_needs_bf16_and_no_restart(daemon):
    model = Model()
    model.blocks[1].down.bias.data[0] = 1e5
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with gradwatch.Watch(model, optimizer) as watch:
        with torch.autocast("cpu", torch.float16):
            loss = loss_of(model, batch(0))
        loss.backward()
        watch.step(loss)
        optimizer.step()
    (incident,) = daemon.overflows()
    assert "use bf16" in incident["message"] and "restart" not in incident["message"]
