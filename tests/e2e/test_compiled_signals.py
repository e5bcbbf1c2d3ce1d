"""Attention logits and expert load in compiled code are those of one eager float64 process."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters
from torch.distributed import fsdp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import parallel
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils import checkpoint as checkpointing

import gradwatch
from gradwatch._torch.readers import attention, graphs
from harness.compiling import (
    KINDS,
    MARKS,
    WHOLE,
    Attention,
    Router,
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
from harness.models import Model, large_batch, routed_model
from harness.oracle import EVERY_SIGNAL, assert_reading, expert_loads, logit_bounds
from harness.ranks import needs_fsdp2, run_ranks

pytestmark = MARKS


def assert_oracle(daemon, step, batches, depth=2, name="blocks.{}", copies=1):
    model, values = routed_model(depth).double(), {kind: {} for kind in KINDS}
    for number, block in enumerate(model.blocks):
        block.keeps, kept = True, []
        for tokens in batches:
            model(tokens)
            kept.append(block.kept)
        own = name.format(number)
        values["attention_logit"][own] = torch.cat([logit_bounds(*each[:2]) for each in kept])
        values["expert_load"][own] = torch.cat([expert_loads(each[2], 4) for each in kept])
    for kind, expected in values.items():
        rows = daemon.tensors(kind, step)
        assert rows.keys() == expected.keys(), kind
        for own, row in rows.items():
            assert_reading(row, expected[own], copies if kind == "expert_load" else 1)


def in_place(model):
    model.compile(**WHOLE)
    return model


def forward_alone(model):
    model.forward = whole(model.forward)
    return model


@observes_graphs
@pytest.mark.parametrize(
    ("compile_model", "depth"),
    [
        pytest.param(whole, 2, id="model"),
        pytest.param(in_place, 2, id="model in place"),
        pytest.param(forward_alone, 2, id="forward"),
        pytest.param(each_block(whole), 10, id="blocks"),
        pytest.param(each_block(in_place), 10, id="blocks in place"),
        pytest.param(lambda model: whole(model, backend="eager"), 2, id="no AOTAutograd"),
    ],
)
def test_one_graph_gives_the_oracles_values_and_the_same_gradients(daemon, compile_model, depth):
    model = compile_model(routed_model(depth))
    with gradwatch.Watch(model, every=EVERY_SIGNAL) as watch:
        assert run(model, watch, 4) == [1] * 4 and not counters["graph_break"]
    assert_oracle(daemon, 3, [large_batch(3)], depth)
    assert unseen(daemon) == []
    bare = compile_model(routed_model(depth))
    run(bare, None, 4)
    for ours, theirs in zip(model.parameters(), bare.parameters(), strict=True):
        assert torch.equal(ours.grad, theirs.grad)


@observes_graphs
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_dynamic_shapes_in_a_model_that_is_compiled_after_the_watch(daemon, backend):
    def tokens(step):
        return torch.cat([large_batch(step)] * (step + 1)).repeat(1, step + 1)

    model = routed_model()
    with gradwatch.Watch(model, every=EVERY_SIGNAL) as watch:
        assert run(whole(model, dynamic=True, backend=backend), watch, 3, tokens) == [1] * 3
    assert_oracle(daemon, 2, [tokens(2)])


@observes_graphs
def test_only_training_passes_of_steps_that_are_due_are_reduced(daemon, monkeypatch):
    bound, calls = attention.logit_bound, []
    monkeypatch.setattr(attention, "logit_bound", lambda *given: calls.append(0) or bound(*given))
    model = whole(routed_model())
    with gradwatch.Watch(model) as watch:
        for step in range(22):
            with torch.no_grad():
                model(large_batch(99))
            assert run(model, watch, 1, lambda _, step=step: large_batch(step)) == [2]
    assert len(calls) == 4
    assert_oracle(daemon, 20, [large_batch(20)])


def selective():
    return checkpointing.create_selective_checkpoint_contexts([torch.ops.aten.mm.default])


@observes_graphs
@pytest.mark.parametrize("where", ["in the graph", "around the graph"])
@pytest.mark.parametrize(
    "options",
    [
        {"use_reentrant": True},
        {"use_reentrant": False},
        {"use_reentrant": False, "context_fn": selective},
    ],
    ids=["reentrant", "non-reentrant", "selective"],
)
def test_checkpointing_counts_each_call_once(daemon, where, options):
    def build():
        model = routed_model()
        for block in model.blocks:
            forward = block.forward if where == "in the graph" else whole(block.forward)
            block.forward = lambda x, f=forward: checkpointing.checkpoint(f, x, **options)
        return whole(model) if where == "in the graph" else model

    model, bare = build(), build()
    with gradwatch.Watch(model, every=EVERY_SIGNAL) as watch:
        assert len(set(run(model, watch))) == 1
    assert_oracle(daemon, 2, [large_batch(2)])
    torch.compiler.reset()
    run(bare, None)
    for ours, theirs in zip(model.parameters(), bare.parameters(), strict=True):
        assert torch.equal(ours.grad, theirs.grad)


@observes_graphs
def test_a_graph_break_inside_a_block(daemon):
    model = routed_model()
    for block in model.blocks:
        block.router.forward = torch.compiler.disable(block.router.forward)
    model = whole(model, fullgraph=False)
    with gradwatch.Watch(model, every=EVERY_SIGNAL) as watch:
        assert len(set(run(model, watch))) == 1
    assert_oracle(daemon, 2, [large_batch(2)])


def laid_out(rank, layout):
    model, mesh = routed_model(), init_device_mesh("cpu", (2,))
    if layout == "ddp":
        torch.distributed._DEFAULT_FIRST_BUCKET_BYTES = 1024  # So that the graph is cut in pieces.
        model = torch.compile(DDP(model, bucket_cap_mb=0.002), backend="aot_eager")
    elif layout == "fsdp2":
        model = each_block(lambda block: whole(checkpoint_wrapper(block)))(model)
        for module in (*model.blocks, model):
            fsdp.fully_shard(module, mesh=mesh)
    else:
        plan = {key: parallel.ColwiseParallel() for key in "qkv"}
        for block in model.blocks:
            parallel.parallelize_module(block.attn, mesh, plan | {"o": parallel.RowwiseParallel()})
        model = each_block(whole)(model)
    with gradwatch.Watch(model, every=EVERY_SIGNAL) as watch:
        made = run(model, watch, 3, lambda step: large_batch(step, rank * (layout != "tensor")))
    assert made[1] == made[2]


@observes_graphs
@pytest.mark.parametrize("layout", ["ddp", pytest.param("fsdp2", marks=needs_fsdp2), "tensor"])
def test_on_two_ranks(daemon, layout):
    run_ranks(laid_out, 2, layout)
    copies = 2 if layout == "tensor" else 1
    assert_oracle(daemon, 2, [large_batch(2, rank) for rank in range(2 // copies)], copies=copies)


class Layer(nn.Module):
    def __init__(self, need_weights):
        super().__init__()
        self.attn, self.need_weights = nn.MultiheadAttention(8, 2, batch_first=True), need_weights

    def forward(self, x):
        rows = x.flatten(1, 2)
        return self.attn(rows, rows, rows, need_weights=self.need_weights)[0].view_as(x)


@observes_graphs
@pytest.mark.parametrize(
    ("activations", "count"), [("blocks", 10), ("all", 10), (["1", "7"], 2), ("none", 0)]
)
def test_each_way_to_write_it_has_the_eager_name_and_values(daemon, activations, count):
    torch.manual_seed(0)
    model = nn.Sequential(
        Attention(attend),
        Attention(lambda x: F.softmax(x @ x.mT, dim=-1) @ x),
        Attention(nn.Softmax(3)),
        Attention(lambda x: torch.softmax(x - x.amax(-1, keepdim=True), -1)),
        Layer(need_weights=False),
        Layer(need_weights=True),
        Router(lambda scores: scores.argmax(-1)),
        Router(lambda scores: scores.max(dim=-1).values),
        Router(lambda scores: torch.topk(scores, k=2)[0].sum(-1) + scores.argmax(-1)),
        Attention(lambda x: x.softmax(1) + x.softmax(-1)),
    )
    call = whole(model, dynamic=True)
    got, output = readings(daemon, model, call, "compiled", activations=activations)
    expected, eager = readings(daemon, model, model, "eager", activations=activations)
    assert len(got) >= count and got.keys() == expected.keys()
    assert all(got[key] == pytest.approx(expected[key], rel=1e-5) for key in got)
    assert torch.allclose(output, eager, atol=1e-6)


def masked_in_place(x):
    logits = x @ x.mT
    logits.masked_fill_(torch.eye(x.shape[-2]) > 0, -torch.inf)
    return logits


def causal(x):
    return torch.ones(x.shape[-2], x.shape[-2]).triu() > 0


@observes_graphs
@pytest.mark.parametrize("autocast", [False, True])
def test_logits_that_are_made_again_are_the_eager_ones(daemon, autocast):
    ways = [
        lambda x: torch.matmul(x, x.sin().transpose(-2, -1)).div(3.0),
        lambda x: (0.2 * (x @ x.permute([0, 1, 3, 2]))).masked_fill(causal(x), -torch.inf),
        lambda x: torch.add((x / 7) @ x.mT, causal(x), alpha=-30).to(dtype=torch.float64),
        lambda x: 1 - (x @ x.mT).float() * x.mean() + x @ x.cos().mT,
        lambda x: x.flatten(0, 1).bmm(x.flatten(0, 1).mT).view(3, 2, 20, 20),
        lambda x: 5 * torch.tanh(x @ x.mT / 50),
        masked_in_place,
    ]
    model = nn.Sequential(
        *(Attention(lambda x, way=way: x + way(x).softmax(-1).float() @ x) for way in ways)
    )
    with torch.autocast("cpu", enabled=autocast):
        got = readings(daemon, model, whole(model), "compiled")[0]
        assert got == readings(daemon, model, model, "eager")[0] and len(got) == len(ways)


@observes_graphs
def test_inductor_still_fuses_attention_that_is_written_out(daemon):
    def work(x):
        return torch.matmul(x.sin(), x.cos().transpose(-2, -1)).div(3.0).softmax(dim=-1).matmul(x)

    model = nn.Sequential(Attention(work))
    with torch._inductor.config.patch(fx_graph_cache=False):  # A cached graph counts no fusion.
        got = readings(daemon, model, whole(model, backend="inductor"), "compiled")[0]
    assert counters["inductor"]["fuse_attention"] > 0
    ((key, expected),) = readings(daemon, model, model, "eager")[0].items()
    assert got[key] == pytest.approx(expected, rel=1e-5)


class AttentionPooling(nn.Sequential):
    def forward(self, x):
        return attend(super().forward(x))


@observes_graphs
def test_attention_outside_the_blocks_of_a_model_that_a_compiled_function_calls(daemon):
    model = AttentionPooling(nn.Linear(8, 8), nn.Linear(8, 8))
    got = readings(daemon, model, whole(lambda x: 2 * model(x)), "compiled")[0]
    assert got == readings(daemon, model, model, "eager")[0]
    assert list(got) == [("attention_logit", "model")]


def more_tokens(step):
    return large_batch(step).repeat(2, 1)


@observes_graphs
@pytest.mark.parametrize("how", ["eager", "function", "function, Inductor", "model"])
def test_flex_attention(daemon, how):
    backend = "inductor" if "Inductor" in how else "aot_eager"
    model = flex_model(
        whole(flex_attention, backend=backend) if "function" in how else flex_attention
    )
    with gradwatch.Watch(model, every=EVERY_SIGNAL) as watch:
        assert run(whole(model) if how == "model" else model, watch, 4, more_tokens) == [1] * 4
    assert unseen(daemon) == []
    x = model.double().embed(more_tokens(3))
    for number, block in enumerate(model.blocks):
        query, key = block.heads(x)
        mixed = (0.3 * query @ key.mT).softmax(-1).matmul(key).sum(1)[..., :8]
        bounds, loads = (daemon.tensors(kind, 3)[f"blocks.{number}"] for kind in KINDS)
        assert_reading(bounds, logit_bounds(query, key, 0.3))
        assert_reading(loads, expert_loads(block.moe.router(mixed).argmax(-1), 3))
        x = x + block.moe(mixed).repeat(1, 1, 2)


@observes_graphs
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("build", [routed_model, lambda: flex_model(flex_attention)])
def test_an_exported_program_has_no_operator_of_ours(build, strict):
    model = build()
    with gradwatch.Watch(model, every=EVERY_SIGNAL) as watch:
        run(model, watch, 2)
        program = torch.export.export(model, (large_batch(0),), strict=strict)
    assert "gradwatch" not in program.graph_module.code


@observes_graphs
def test_operators_go_only_where_something_is_read():
    def operators(graph, inputs):
        names = [str(node.target) for node in graph.graph.nodes]
        made.append([names.count(f"gradwatch.{name}.default") for name in ("mark", "see")])
        return graph.forward

    made, model, plain = [], routed_model(), Model()
    other = copy.deepcopy(model)
    with gradwatch.Watch(model), gradwatch.Watch(plain, job="plain"):
        for each in (model, plain, other):
            whole(each, backend=operators)(large_batch(0))
    with gradwatch.Watch(model, every=dict.fromkeys(KINDS, 0)):
        torch.compiler.reset()
        whole(model, backend=operators)(large_batch(0))
    assert made == [[4, 4], [0, 0], [0, 0], [0, 0]]
    assert torch._dynamo.symbolic_convert.OutputGraph is torch._dynamo.output_graph.OutputGraph


@observes_graphs
def test_an_error_in_editing_a_graph_costs_only_these_signals(daemon, monkeypatch, caplog):
    monkeypatch.setattr(graphs, "_add_choices", lambda *_: 1 / 0)
    model = whole(routed_model())
    with gradwatch.Watch(model, every=EVERY_SIGNAL) as watch:
        assert run(model, watch) == [1] * 3
    assert "attention and routing are no longer read" in caplog.text
    assert "blocks.1" in daemon.tensors("activation", 2)
    caplog.clear()


@observes_graphs
def test_a_graph_that_raises_in_a_block_leaves_no_trace(daemon):
    model = routed_model()
    index = torch.zeros(1, dtype=torch.long)
    model.blocks[0].router.register_forward_hook(lambda _, x, y: y + 0 * y[index])
    model = whole(model)
    with gradwatch.Watch(model, every=EVERY_SIGNAL) as watch:
        run(model, watch, 2)
        index += 99
        with pytest.raises(IndexError):
            model(large_batch(0))
        index.zero_()
        with torch.no_grad():
            model(large_batch(0))
        watch.step()
    assert list(daemon.tensors("attention_logit", 2)) == ["blocks.0"]
    assert daemon.tensors("expert_load", 2) == {}
