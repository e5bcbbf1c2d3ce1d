"""Checkpointed, autocast and compiled models, and what is observed on request."""

import collections
import copy
import math

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import gradwatch
from gradwatch._torch.readers import compiled as in_graphs
from harness.models import Block, Model, batch, break_backward, loss_of, place, train
from harness.oracle import assert_close, assert_matches, total_norm

KINDS = ("activation", "activation_grad", "grad")


observes_graphs = pytest.mark.skipif(
    not in_graphs.available, reason="this PyTorch cannot be observed inside a graph"
)


def observed(daemon, model, job, steps=1, **options):
    """The last step's rows, by kind and name."""
    with gradwatch.Watch(model, job=job, **options) as watch:
        for step in range(steps):
            model.zero_grad()
            with torch.no_grad():
                model(batch(9))
            loss_of(model, batch(step)).backward()
            watch.step()
    assert daemon.metric("tensors_silent", training_job=job, kind="activation") == 0
    rows = daemon.steps("--tensors", "--job", job)
    return {
        (r["kind"], r["tensor"]): r for r in rows if r["kind"] in KINDS and r["step"] == steps - 1
    }


def assert_alike(got, expected):
    assert got.keys() == expected.keys()
    for key, row in expected.items():
        assert got[key]["count"] == row["count"], key
        for field in ("norm", "abs_mean", "abs_max"):
            assert got[key][field] == pytest.approx(row[field], rel=1e-4), key


class Checkpointed(Model):
    def __init__(self, reentrant):
        super().__init__()
        self.reentrant = reentrant

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=self.reentrant)
        return self.head(self.norm(x))


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_counts_each_activation_once(daemon, reentrant):
    plain = observed(daemon, Model(), "plain", activations="all")
    assert_alike(observed(daemon, Checkpointed(reentrant), "saved", activations="all"), plain)

    model = Checkpointed(reentrant)
    break_backward(model.blocks[2].up)
    with gradwatch.Watch(model) as watch:
        loss_of(model, batch(0)).backward()
        watch.step()
    assert place(daemon.incidents()[0]) == (0, 0, "backward", "blocks.2")


def compile_whole(model):
    return torch.compile(model, fullgraph=True)


def compile_in_place(model):
    for block in model.blocks:
        block.compile(fullgraph=True, backend="aot_eager")
    return model


def compile_wrapped(model):
    for index, block in enumerate(model.blocks):
        model.blocks[index] = torch.compile(block, fullgraph=True, backend="aot_eager")
    return model


@observes_graphs
@pytest.mark.parametrize(
    ("compile_model", "depth"), [(compile_whole, 2), (compile_in_place, 12), (compile_wrapped, 12)]
)
def test_compiled_models_give_the_eager_statistics_from_one_graph(daemon, compile_model, depth):
    torch._dynamo.reset()
    counters.clear()
    got = observed(daemon, compile_model(Model(depth)), "compiled", steps=3)
    assert not counters["graph_break"]
    assert counters["stats"]["unique_graphs"] == 2  # One to train, and one to evaluate.
    assert_alike(got, observed(daemon, Model(depth), "eager", steps=3))


def test_before_pytorch_2_11_a_whole_graph_compiles_and_its_modules_count_as_silent(
    daemon, monkeypatch
):
    monkeypatch.setattr(in_graphs, "available", False)
    torch._dynamo.reset()
    model = compile_whole(Model())
    with gradwatch.Watch(model) as watch:
        loss_of(model, batch(0)).backward()
        norm = float(watch.step().grad_norm)
    assert norm == pytest.approx(total_norm(p.grad for p in model.parameters()))
    assert "blocks.0" not in daemon.tensors("activation")
    assert daemon.metric("tensors_silent", kind="activation") == 7


@observes_graphs
def test_a_compiled_checkpointed_model_is_counted_once(daemon):
    torch._dynamo.reset()
    model = torch.compile(Checkpointed(False), fullgraph=True, backend="aot_eager")
    assert_alike(observed(daemon, model, "compiled"), observed(daemon, Model(), "eager"))


@observes_graphs
def test_a_nan_inside_a_compiled_graph_is_traced(daemon):
    torch._dynamo.reset()
    inner = Model()
    inner.blocks[2].up.register_forward_hook(lambda _, args, y: y + (y * 0).sqrt())
    model = torch.compile(inner, fullgraph=True, backend="aot_eager")
    with gradwatch.Watch(model) as watch:
        loss_of(model, batch(0)).backward()
        watch.step()
    assert place(daemon.incidents()[0]) == (0, 0, "backward", "blocks.2")


def test_blocks_compiled_in_place_share_one_graph_on_any_pytorch(daemon):
    torch._dynamo.reset()
    counters.clear()
    model = compile_in_place(Model(12))
    with gradwatch.Watch(model) as watch:
        loss_of(model, batch(0)).backward()
        norm = float(watch.step().grad_norm)
    assert norm == pytest.approx(total_norm(p.grad for p in model.parameters()))
    assert counters["stats"]["unique_graphs"] == 1 and not counters["graph_break"]


def test_a_training_step_that_is_compiled_whole(daemon, caplog):
    torch._dynamo.reset()
    model = Model()
    with gradwatch.Watch(model) as watch:

        @torch.compile(backend="aot_eager")
        def step(tokens):
            loss = loss_of(model, tokens)
            loss.backward()
            return watch.step(loss)

        for number in range(3):
            norm = float(step(batch(number)).grad_norm)
    assert norm == pytest.approx(total_norm(p.grad for p in model.parameters()))
    assert [record for record in caplog.records if record.name == "gradwatch"] == []
    assert len(daemon.tensors("activation", 2)) == (7 if in_graphs.available else 0)


def test_modules_that_do_not_report_are_counted(daemon):
    model = Model()
    model.unused = nn.Linear(1, 1)
    with gradwatch.Watch(model) as watch:
        loss_of(model, batch(0)).backward()
        watch.step()
    silent = [daemon.metric("tensors_silent", kind=kind) for kind in KINDS]
    assert silent == [1, 0, 2]


class Probing(Block):
    watch = None

    def forward(self, x):
        return x + self.down(self.watch.probe("hidden", self.up(x)).relu())


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=observes_graphs)])
def test_a_probe_observes_a_value_and_its_gradient(daemon, compiled):
    torch._dynamo.reset()
    block = Probing()
    x = torch.randn(3, 16)
    with gradwatch.Watch(block, activations="none") as block.watch:
        run = torch.compile(block, fullgraph=True, backend="aot_eager") if compiled else block
        run(x).sum().backward()
        copy.deepcopy(block)(x).sum().backward()
        block.watch.step()
    hidden = block.up(x)
    assert_close(daemon.tensors("activation")["hidden"], hidden)
    assert_close(
        daemon.tensors("activation_grad")["hidden"], block.down.weight.sum(0) * (hidden > 0)
    )


def test_the_kinds_on_request_with_two_optimizers_under_autocast(daemon):
    model = Model()
    rest = [p for name, p in model.named_parameters() if not name.startswith("head")]
    optimizers = [torch.optim.Adam(model.head.parameters()), torch.optim.SGD(rest, lr=0.1)]
    scaler = torch.amp.GradScaler("cpu", init_scale=256)
    inputs = []
    model.head.register_forward_pre_hook(
        lambda _, args: inputs.append(args[0]) or args[0].retain_grad()
    )
    every = dict.fromkeys(["input", "input_grad", "clipped_grad", "optimizer_state"], 1)
    with gradwatch.Watch(model, optimizers, scaler=scaler, every=every, histogram_every=1) as watch:
        for step in (10, 20):
            model.zero_grad()
            with torch.autocast("cpu", torch.bfloat16):
                loss = loss_of(model, batch(step))
            scaler.scale(loss).backward()
            norm = total_norm(p.grad for p in model.parameters()) / 256
            scaler.unscale_(optimizers[0])
            assert float(watch.step(loss, step).grad_norm) == pytest.approx(norm)
            moment = copy.deepcopy(optimizers[0].state.get(model.head.bias))
            unclipped = model.head.weight.grad.clone()
            scaler.unscale_(optimizers[1])
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            for optimizer in optimizers:
                scaler.step(optimizer)
            scaler.update()
    assert daemon.tensors("activation", 20)["head"]["dtype"] == "bfloat16"
    assert_matches(daemon.tensors("input", 20)["head"], inputs[1])
    assert_matches(daemon.tensors("input_grad", 20)["head"], inputs[1].grad, 256)
    assert_matches(daemon.tensors("optimizer_state", 20)["head.bias.exp_avg"], moment["exp_avg"])
    assert_matches(daemon.tensors("clipped_grad", 20)["embed.weight"], model.embed.weight.grad)
    clipped = daemon.tensors("clipped_grad", 10).values()
    assert math.hypot(*(row["norm"] for row in clipped)) == pytest.approx(0.01, rel=1e-4)

    expected = collections.Counter((unclipped[unclipped != 0].frexp().exponent - 1).tolist())
    assert gradwatch.summarize(unclipped, histogram=True)[0].histogram == expected
    assert expected == {
        row["exponent"]: row["count"]
        for row in daemon.steps("--histograms")
        if (row["step"], row["kind"], row["tensor"]) == (20, "grad", "head.weight")
    }


def test_filters_and_intervals_change_what_is_sent_and_not_the_vote(daemon, caplog):
    model = Model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    options = {"include": ["blocks.*", "haed"], "exclude": ["blocks.[123]*"]}
    with gradwatch.Watch(model, optimizer, every={"grad": 3, "activation": 2}, **options) as watch:
        norms = train(model, optimizer, watch, 5)
    loss_of(model, batch(4)).backward()
    assert norms[4][1] == pytest.approx(total_norm(p.grad for p in model.parameters()))
    rows = [row for row in daemon.steps("--tensors") if row["kind"] in KINDS]
    assert {row["tensor"][:8] for row in rows} == {"blocks.0"}
    steps = [sorted({row["step"] for row in rows if row["kind"] == kind}) for kind in KINDS]
    assert steps == [[0, 2, 4], [0, 1, 2, 3, 4], [0, 3]]
    (warning,) = caplog.messages
    assert "'haed' in include= matches nothing; near names: head" in warning
