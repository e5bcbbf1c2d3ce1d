"""Where attention or routing cannot be read, the job runs, and the verdict says why."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.nn.attention.flex_attention import flex_attention

import gradwatch
from gradwatch._torch.readers import compiled
from harness.compiling import (
    MARKS,
    Attention,
    attend,
    each_block,
    flex_model,
    observes_graphs,
    readings,
    run,
    unseen,
    whole,
)
from harness.compiling import nothing_compiled_and_nothing_said as nothing_compiled_and_nothing_said
from harness.models import RoutedBlock, routed_model
from harness.oracle import EVERY_SIGNAL
from harness.ranks import run_ranks

pytestmark = MARKS


@observes_graphs
def test_a_nested_region_keeps_its_gradients_and_the_verdict_says_that_it_is_not_read(daemon):
    class Region(RoutedBlock):
        @torch.compiler.nested_compile_region
        def forward(self, x):
            return RoutedBlock.forward(self, x)

    model = routed_model(0)
    model.blocks.extend(Region() for _ in range(2))
    with gradwatch.Watch(model, every=EVERY_SIGNAL) as watch:
        assert run(whole(model), watch) == [1] * 3
    assert all(each.grad.any() for each in model.parameters()) and len(unseen(daemon)) == 2


@observes_graphs
@pytest.mark.parametrize(
    "work",
    [
        lambda x: torch.func.vmap(attend)(x[None])[0],
        lambda x: torch.func.grad(lambda y: y.softmax(-1).square().sum())(x),
        lambda x: torch.cond(x.sum() > 0, lambda y: y.softmax(-1), torch.sin, (x,)),
    ],
    ids=["vmap", "grad", "cond"],
)
def test_where_no_operator_may_go_the_model_runs_and_the_verdict_says_so(daemon, work):
    model = nn.Sequential(Attention(work), nn.Identity())
    assert readings(daemon, model, whole(model))[0] == {}
    assert [line[:22] for line in unseen(daemon)] == ["attention logits: in 0"]


@pytest.mark.parametrize("compile_model", [whole, each_block(whole)], ids=["model", "blocks"])
@pytest.mark.parametrize(
    "why", ["from PyTorch 2.11", pytest.param("before the Watch", marks=observes_graphs)]
)
def test_the_verdict_says_why_a_graph_is_not_read(daemon, monkeypatch, compile_model, why):
    model = compile_model(routed_model())
    if why == "before the Watch":
        run(model, None, 1)
    else:
        monkeypatch.setattr(compiled, "available", False)
    with gradwatch.Watch(model, every=EVERY_SIGNAL) as watch:
        run(model, watch, 4)
    lines = unseen(daemon)
    assert [line.partition(",")[0] for line in lines] == [
        f"{signal}: in blocks.0 and 1 more" for signal in ("attention logits", "expert load")
    ]
    assert all(why in line for line in lines)


@observes_graphs
def test_the_verdict_names_flex_attention_that_was_compiled_before_the_watch(daemon):
    model = flex_model(whole(flex_attention))
    run(model, None, 1)
    with gradwatch.Watch(model, every=EVERY_SIGNAL) as watch:
        run(model, watch, 4)
    (line,) = unseen(daemon)
    assert line.startswith("attention logits: in blocks.0 and 1") and "before the Watch" in line


@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=observes_graphs)])
def test_the_verdict_names_a_fused_kernel_and_not_a_module_that_never_runs(daemon, is_compiled):
    model = nn.Sequential(Attention(attend), Attention(torch.tanh), Attention(torch.tanh))
    readings(daemon, model, whole(model[:2]) if is_compiled else model[:2])
    (line,) = unseen(daemon)
    assert line.startswith("attention logits: in 1, ") and "fused kernel" in line


def split_by_token(rank, is_compiled):
    def work(x):
        return DTensor.from_local(x, mesh, [Shard(2)], run_check=False).softmax(-1).to_local()

    mesh = init_device_mesh("cpu", (2,))
    model = nn.Sequential(Attention(work), Attention(work))
    call = whole(model) if is_compiled else model
    with gradwatch.Watch(model, every=EVERY_SIGNAL) as watch:
        for _ in range(4):
            call(torch.ones(2, 2, 4, 4))
            watch.step()


@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=observes_graphs)])
def test_the_verdict_names_context_parallelism(daemon, is_compiled):
    run_ranks(split_by_token, 2, is_compiled)
    (line,) = unseen(daemon)
    assert "context parallelism" in line
