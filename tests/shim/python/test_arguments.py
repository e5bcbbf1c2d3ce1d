import math

import pytest
import torch
from torch import nn

import gradwatch
from gradwatch._torch.model import names
from gradwatch._torch.vote import identity
from harness.models import Model, batch, loss_of
from harness.oracle import total_norm


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"model": "gpt"}, "model"),
        ({"model": nn.Linear(1, 1, device="meta")}, "model"),
        ({"optimizer": 3}, "optimizer"),
        ({"scaler": torch.amp.GradScaler("cpu")}, "scaler needs optimizer"),
        ({"scaler": 1024}, "scaler"),
        ({"job": ""}, "job"),
        ({"job": 7}, "job"),
        ({"address": "nowhere"}, "address"),
        ({"activations": "block"}, "activations"),
        ({"activations": [1]}, "activations"),
        ({"every": {"grads": 1}}, "every"),
        ({"every": {"grad": -1}}, "every"),
        ({"include": 1}, "include"),
        ({"underflow": "fp8"}, "underflow"),
        ({"group": [0]}, "group"),
        ({"replicas": {"*": 0}}, "replicas"),
        ({"timeout": -1}, "timeout"),
        ({"objective": "maximize"}, "objective"),
    ],
)
def test_a_wrong_argument_raises_at_once_and_is_named(arguments, named):
    with pytest.raises((TypeError, ValueError), match=named):
        gradwatch.Watch(**{"model": nn.Linear(1, 1)} | arguments)


def test_wrong_arguments_of_step_are_named(daemon):
    with gradwatch.Watch(nn.Linear(1, 1)) as watch:
        with pytest.raises(TypeError, match="loss"):
            watch.step("1.0")
        with pytest.raises(TypeError, match="step"):
            watch.step(step=1.5)


def test_a_model_with_no_layers_works(daemon):
    with gradwatch.Watch(nn.Module()) as watch:
        result = watch.step(torch.tensor([1.0, 2.0]))
    assert (bool(result.overflow), float(result.grad_norm)) == (False, 0)
    assert daemon.steps()[0]["loss"] == 1.5


def test_disabled_nothing_is_sent_and_the_result_is_still_right(daemon, monkeypatch, caplog):
    monkeypatch.setenv("GRADWATCH_DISABLE", "1")
    model = Model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler("cpu", init_scale=64)
    with gradwatch.Watch(model, optimizer, scaler=scaler) as watch:
        assert not model.head._forward_hooks
        scaler.scale(loss_of(model, batch(0))).backward()
        norm = total_norm(p.grad for p in model.parameters()) / 64
        assert float(watch.step().grad_norm) == pytest.approx(norm)
        model.head.bias.grad[0] = math.nan
        result = watch.step()
    assert (bool(result.overflow), float(result.grad_norm)) == (True, math.inf)
    assert len(caplog.messages) == 1 and "GRADWATCH_DISABLE" in caplog.messages[0]
    assert daemon.steps() == []


def test_the_default_job_is_the_schedulers_and_then_the_script(monkeypatch):
    monkeypatch.delenv("GRADWATCH_JOB")
    monkeypatch.setattr("sys.argv", ["runs/pretrain.py"])
    assert identity.Identity.new(None).job == "pretrain"
    monkeypatch.setenv("SLURM_JOB_NAME", "llama")
    monkeypatch.setenv("SLURM_JOB_ID", "81")
    assert identity.Identity.new(None).job == "llama-81"


def mlp():
    return nn.Sequential(nn.Linear(1, 1), nn.ReLU(), nn.Linear(1, 1))


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (mlp(), ["0", "1", "2"]),
        (nn.Sequential(mlp(), mlp()), ["0", "1"]),
        (nn.Linear(1, 1), [""]),
        (
            nn.ModuleDict(
                {
                    "embed": nn.Embedding(1, 1),
                    "layers": nn.ModuleDict({"4": mlp()}),
                    "stages": nn.ModuleList([nn.ModuleList([mlp()]), mlp()]),
                    "norm": nn.LayerNorm(1),
                    "head": nn.DataParallel(nn.Linear(1, 1)),
                }
            ),
            ["embed", "layers.4", "stages.0.0", "stages.1", "norm", "head"],
        ),
    ],
)
def test_which_modules_are_blocks(model, expected):
    assert [node.name for node in names.select([names.tree(model)], "blocks")] == expected
