"""The update, attention logits and expert load are those of one float64 process."""

import importlib.util
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import parallel
from torch.nn.parallel import DistributedDataParallel as DDP

import gradwatch
from harness import eventually
from harness.models import (
    Model,
    RoutedBlock,
    at,
    batch,
    break_backward,
    large_batch,
    loss_of,
    routed_model,
    train,
)
from harness.oracle import (
    EVERY_SIGNAL,
    adam_updates,
    assert_reading,
    assert_updates,
    expert_loads,
    logit_bounds,
)
from harness.ranks import needs_fsdp2, run_ranks

needs_transformers = pytest.mark.skipif(
    not importlib.util.find_spec("transformers"), reason="needs transformers"
)


def lay_out(layout):
    model, mesh = routed_model(), init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    if layout in ("ddp", "zero-redundancy"):
        return DDP(model)
    if layout.startswith("fsdp1"):
        return fsdp.FullyShardedDataParallel(
            model,
            auto_wrap_policy=ModuleWrapPolicy([RoutedBlock]),
            device_id=torch.device("cpu"),
            use_orig_params=layout == "fsdp1",
        )
    if layout == "fsdp2":
        for module in (*model.blocks, model):
            fsdp.fully_shard(module, mesh=mesh)
    if layout == "tensor":
        plan = {key: parallel.ColwiseParallel() for key in "qkv"}
        for block in model.blocks:
            parallel.parallelize_module(block.attn, mesh, plan | {"o": parallel.RowwiseParallel()})
    return model


def without_clearing(rank, layout):
    model = lay_out(layout)
    if layout == "zero-redundancy":
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    with gradwatch.Watch(model, optimizer, every=EVERY_SIGNAL) as watch:
        for step in range(6):
            if step < 3:
                optimizer.zero_grad()
            loss_of(model, large_batch(step, 0 if layout == "tensor" else rank)).backward()
            watch.step()
            optimizer.step()


@pytest.mark.parametrize(
    ("layout", "size"),
    [
        ("alone", 1),
        ("ddp", 2),
        ("zero-redundancy", 2),
        ("fsdp1", 2),
        ("fsdp1-flat", 2),
        pytest.param("fsdp2", 3, marks=needs_fsdp2),
        ("tensor", 2),
    ],
)
def test_under_each_layout(daemon, layout, size):
    run_ranks(without_clearing, size, layout)
    batches = 1 if layout == "tensor" else size
    model = routed_model().double()
    block = model.blocks[1]
    block.keeps = True
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for step in range(3):
        optimizer.zero_grad()
        bounds, loads = [], []
        for rank in range(batches):
            (loss_of(model, large_batch(step, rank)) / batches).backward()
            bounds.append(logit_bounds(*block.kept[:2]))
            loads.append(expert_loads(block.kept[2], 4))
        optimizer.step()
    assert_updates(daemon, 2, adam_updates(model, optimizer))
    assert_reading(daemon.tensors("attention_logit", 2)["blocks.1"], torch.cat(bounds))
    assert_reading(daemon.tensors("expert_load", 2)["blocks.1"], torch.cat(loads), size // batches)
    found = [(each["kind"], each["first_step"]) for each in daemon.incidents()]
    assert found == [("uncleared_gradients", 3)]


def without_the_head(rank, layout):
    model = lay_out(layout)
    held = [p for name, p in model.named_parameters() if not name.endswith("head.weight")]
    optimizer = torch.optim.AdamW(held, lr=0.003)
    with gradwatch.Watch(model, optimizer, every={"param": 10}) as watch:
        train(model, optimizer, watch, 52, rank)


@pytest.mark.parametrize("layout", ["fsdp1", pytest.param("fsdp2", marks=needs_fsdp2)])
def test_a_sharded_weight_that_no_optimizer_holds(daemon, layout):
    run_ranks(without_the_head, 2, layout)
    (incident,) = daemon.incidents()
    assert (incident["kind"], incident["origin"]["tensor"]) == ("stuck_weights", "head.weight")
    assert "no optimizer" in incident["message"]


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {"amsgrad": True, "betas": (0.8, 0.5), "eps": 1e-4}),
        (torch.float32, {"fused": True, "lr": torch.tensor(0.02)}),
        (torch.bfloat16, {"foreach": True}),
    ],
)
def test_the_update_of_an_optimizer_that_the_watch_was_not_given(daemon, dtype, options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 5, 2), nn.Tanh(), nn.Conv2d(5, 2, 2))
    model.to(dtype, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    with gradwatch.Watch(model, exclude="2.bias") as watch:
        for _ in range(20):
            optimizer.zero_grad()
            model(torch.randn(2, 3, 4, 4, dtype=dtype)).square().mean().backward()
            watch.step()
            optimizer.step()
    expected = adam_updates(model, optimizer)
    del expected["2.bias"]
    assert_updates(daemon, 19, expected)
    assert len(daemon.steps("--updates")) == 3 and len(daemon.steps()) == 20


def test_a_step_that_a_fused_optimizer_skips_has_no_update(daemon):
    model = Model(depth=1)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    scaler = torch.amp.GradScaler("cpu", init_scale=64)
    with gradwatch.Watch(model, optimizer, scaler=scaler, every=EVERY_SIGNAL) as watch:
        for step in range(3):
            optimizer.zero_grad()
            fault = at(1, break_backward, model.blocks[0].up)(step)
            scaler.scale(loss_of(model, batch(step))).backward()
            watch.step()
            scaler.step(optimizer)
            scaler.update()
            if fault:
                fault.remove()
    assert {row["step"] for row in daemon.steps("--updates")} == {0, 2}
    assert_updates(daemon, 2, adam_updates(model, optimizer))


class Attention(nn.Module):
    def __init__(self, work):
        super().__init__()
        self.work = work

    def forward(self, *args):
        return self.work(*args)


def readings(daemon, model, work, kind="attention_logit", **options):
    """Of the second of two steps."""
    with gradwatch.Watch(model, every=EVERY_SIGNAL, **options) as watch:
        for _ in range(2):
            work()
            watch.step()
    return daemon.tensors(kind, 1)


def random_attention(seed):
    chance = random.Random(seed)
    torch.manual_seed(seed)
    shared, group, width = chance.randint(1, 3), chance.randint(1, 3), chance.choice([1, 8, 257])
    key = torch.randn(2, shared, chance.randint(1, 9), width) * 10 ** chance.uniform(-3, 3)
    key *= torch.rand(shared, 1, 1)
    query = torch.randn(2, shared * group, 5, width) * 10 ** chance.uniform(-3, 3)
    if seed % 2:  # The bound is tight.
        query = key.repeat_interleave(group, 1)
    dtype = chance.choice([torch.float32, torch.float32, torch.bfloat16, torch.float64])
    return query.to(dtype), key.to(dtype), chance.choice([None, 1.0, 0.03, -0.5])


def test_the_bound_is_never_below_the_true_logit(daemon):
    def attend(query, key, scale):
        return F.scaled_dot_product_attention(
            query, key=key, value=key, scale=scale, enable_gqa=True
        )

    cases = [random_attention(seed) for seed in range(200)]
    model = nn.ModuleList(Attention(attend) for _ in cases)
    rows = readings(daemon, model, lambda: [m(*c) for m, c in zip(model, cases, strict=True)])
    for number, (query, key, scale) in enumerate(cases):
        row = rows[str(number)]
        assert_reading(row, logit_bounds(query, key, scale))
        key = key.double().repeat_interleave(query.shape[1] // key.shape[1], 1)
        true = (query.double() @ key.mT * (scale or query.shape[-1] ** -0.5)).abs().amax((0, 2, 3))
        assert row["max"] >= true.max() and row["min"] >= true.min()


@pytest.mark.parametrize("activations", ["blocks", "all"])
@pytest.mark.parametrize(
    "softmax",
    [
        lambda x: F.softmax(x, dim=-1, dtype=torch.float32),
        lambda x: x.softmax(3),
        nn.Softmax(-1),
        lambda x: torch.softmax(x - x.max(dim=-1, keepdim=True).values, -1),
    ],
)
def test_a_softmax_that_is_written_out_gives_the_true_logit(daemon, softmax, activations):
    torch.manual_seed(0)
    logits = (50 * torch.randn(2, 3, 5, 5)).masked_fill(torch.ones(5, 5).triu(1) > 0, -torch.inf)
    model = nn.Sequential(Attention(softmax))
    rows = readings(daemon, model, lambda: model(logits), activations=activations)
    assert list(rows) == ["0"]
    assert_reading(rows["0"], logits.amax((0, 2, 3)))


@pytest.mark.parametrize("need_weights", [False, True])
def test_multihead_attention(daemon, need_weights):
    torch.manual_seed(0)
    layer, x = nn.MultiheadAttention(8, 2, batch_first=True), torch.randn(3, 5, 8)
    model, outputs = nn.ModuleDict({"layer": layer}), []
    rows = readings(daemon, model, lambda: outputs.append(layer(x, x, x, None, need_weights)[0]))
    assert torch.equal(*outputs)
    projected = F.linear(x, layer.in_proj_weight, layer.in_proj_bias).detach().double()
    query, key, _ = projected.unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
    true = (query @ key.mT / 2).max()
    assert_reading(rows["layer"], true if need_weights else logit_bounds(query, key))


SMALL = {
    "vocab_size": 23,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.5,
}


@needs_transformers
def test_transformers_attention_of_either_kind(daemon):
    import transformers

    torch.manual_seed(0)
    model = nn.ModuleDict(
        {
            kind: transformers.LlamaModel(
                transformers.LlamaConfig(**SMALL, attn_implementation=kind)
            )
            for kind in ("sdpa", "eager")
        }
    )
    model["eager"].load_state_dict(model["sdpa"].state_dict())
    work = lambda: [each(large_batch(0)) for each in model.values()]  # noqa: E731
    rows = readings(daemon, model, work, activations=["*.layers.?"])
    assert len(rows) == 4
    for layer in range(2):
        bound, true = (rows[f"{kind}.layers.{layer}"] for kind in model)
        assert bound["count"] == true["count"] == 4
        assert all(0 < true[key] <= bound[key] < 3 * true[key] for key in ("min", "max"))


@needs_transformers
@pytest.mark.parametrize("activations", ["blocks", "all"])
def test_a_transformers_mixture_of_experts(daemon, activations):
    import transformers

    torch.manual_seed(0)
    config = transformers.MixtralConfig(**SMALL, num_local_experts=4, output_router_logits=True)
    model, outputs = transformers.MixtralForCausalLM(config), []
    work = lambda: outputs.append(model(large_batch(0)))  # noqa: E731
    rows = readings(daemon, model, work, "expert_load", activations=activations)
    for layer, (name, row) in zip(range(2), sorted(rows.items()), strict=True):
        assert name.startswith(f"model.layers.{layer}")
        assert_reading(row, expert_loads(outputs[1].router_logits[layer].topk(2).indices, 4))


class GroupedExperts(nn.Module):
    """It chooses two of three groups first, as DeepSeek-V3 does. It also has three children."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(4, 12)
        self.experts = nn.ModuleList(nn.Identity() for _ in range(12))
        self.shared_expert = nn.Identity()

    def forward(self, x):
        scores = self.gate(x)
        groups = scores.view(-1, 3, 4).topk(2)[0].sum(-1).topk(2).indices
        allowed = torch.zeros(len(x), 3).scatter(1, groups, 1).repeat_interleave(4, 1)
        self.chosen = (scores.sigmoid() * allowed).topk(2).indices
        return scores


def test_groups_of_experts_are_not_taken_for_experts(daemon):
    model = nn.Sequential(GroupedExperts(), GroupedExperts())
    rows = readings(daemon, model, lambda: model[0](torch.randn(200, 4)), "expert_load")
    assert_reading(rows["0"], expert_loads(model[0].chosen, 12))


def test_what_cannot_be_seen_is_silent(daemon):
    model = Model(depth=2)
    model.blocks.append(Attention(torch.tanh))  # As a fused kernel of another library would be.
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with gradwatch.Watch(model, optimizer, every=EVERY_SIGNAL) as watch:
        train(model, optimizer, watch, 3)
        eventually(lambda: daemon.metric("steps_total") == 3)
        assert daemon.metric("tensors_silent", kind="attention_logit") == 1
        assert daemon.metric("tensors_silent", kind="update") == 1
    assert daemon.tensors("attention_logit", 2) == {} and daemon.steps("--updates") == []
