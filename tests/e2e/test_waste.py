"""Faults that leave every number finite, each beside the healthy loops that look like it."""

import copy
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn

import gradwatch
from harness.daemon import Daemon
from harness.ranks import needs_fsdp2, run_ranks

pytestmark = pytest.mark.usefixtures("never_compiled")


def network(seed=0, dropout=0.0):
    torch.manual_seed(seed)
    layers = nn.Linear(8, 32), nn.Dropout(dropout), nn.Tanh(), nn.Linear(32, 32), nn.Linear(32, 8)
    return nn.Sequential(*layers)


def loss_of(model, inputs=None):
    inputs = torch.randn(32, 8) if inputs is None else inputs
    return (model(inputs).float() - inputs.detach().roll(1, 1)).square().mean()


def train(model, steps, passes=None, after=None, optimizer=None, **options):
    optimizer = optimizer or torch.optim.Adam(model.parameters(), 1e-3)
    with gradwatch.Watch(model, optimizer, **options) as watch:
        for step in range(steps):
            loss = passes(model) if passes else loss_of(model)
            loss.backward()
            watch.step(loss)
            optimizer.step()
            optimizer.zero_grad()
            if after:
                after(step)


def said(daemon):
    return [(each["kind"], each["origin"]["tensor"]) for each in daemon.incidents()]


def clear_before_forward(model):
    for _ in range(3):
        loss_of(model).backward()
        model.zero_grad()
    return loss_of(model)


def zero_after_forward(model):
    loss_of(model).backward()
    loss = loss_of(model)
    for each in model.parameters():
        each.grad.data.zero_()
    return loss


def accumulate(model):
    loss_of(model).backward()
    return loss_of(model)


def nudge_the_weights(model):
    loss_of(model).backward()
    for each in model.parameters():
        each.data += 1e-3 * each.grad
    model.zero_grad()
    return loss_of(model)


def attack_the_input(model):
    inputs = torch.randn(32, 8, requires_grad=True)
    loss_of(model, inputs).backward()
    model.zero_grad()
    return loss_of(model, (inputs + 0.01 * inputs.grad.sign()).detach())


@pytest.mark.parametrize(
    ("passes", "thrown"),
    [
        (clear_before_forward, "3 of each step's 4"),
        (zero_after_forward, "1 of each step's 2"),
        *((each, None) for each in (accumulate, nudge_the_weights, attack_the_input)),
    ],
)
def test_micro_batches_that_are_thrown_away(daemon, passes, thrown):
    train(network(), 30, passes)
    assert said(daemon) == [("discarded_gradients", None)] * bool(thrown)
    assert not thrown or thrown in daemon.incidents()[0]["message"]


def clear_under_ddp(rank):
    model = nn.parallel.DistributedDataParallel(network())
    torch.manual_seed(rank)
    train(model, 30, clear_before_forward)


def test_the_all_reduce_does_not_hide_that_they_are_thrown_away(daemon):
    run_ranks(clear_under_ddp, 2)
    assert said(daemon) == [("discarded_gradients", None)]


def test_a_loop_that_adds_up_the_gradients_itself_throws_none_away(daemon):
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    with gradwatch.Watch(model, optimizer) as watch:
        for _ in range(30):
            parts = []
            for _ in range(3):
                model.zero_grad()
                (loss := loss_of(model)).backward()
                parts.append([each.grad.clamp(-1, 1) for each in model.parameters()])
            for each, *gradients in zip(model.parameters(), *parts, strict=True):
                each.grad.copy_(sum(gradients))
            watch.step(loss)
            optimizer.step()
            model.zero_grad()
    assert said(daemon) == []


def draw_batches(rank, wrapper, seeds, dropout=0.0, addresses=None):
    if addresses:
        os.environ.update(GRADWATCH_ADDRESS=addresses[rank // 2], LOCAL_WORLD_SIZE="2")
    model = nn.Sequential(nn.Embedding(50, 8), *network(dropout=dropout))
    if wrapper == "fsdp":
        from torch.distributed.fsdp import fully_shard

        fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (len(seeds),)))
    else:
        model = nn.parallel.DistributedDataParallel(model)
    data = torch.Generator().manual_seed(seeds[rank])
    torch.manual_seed(rank if dropout else 0)
    train(
        model,
        45,
        lambda model: (model(torch.randint(50, (4, 6), generator=data)) - 1).square().mean(),
    )


@pytest.mark.parametrize(
    ("wrapper", "seeds", "dropout", "ranks"),
    [
        ("ddp", [0, 1, 0], 0.2, "ranks 0 and 2"),
        ("ddp", [0, 1], 0, None),
        pytest.param("fsdp", [0, 0], 0, "ranks 0 and 1", marks=needs_fsdp2),
    ],
)
def test_ranks_that_draw_the_same_batches(daemon, wrapper, seeds, dropout, ranks):
    run_ranks(draw_batches, len(seeds), wrapper, seeds, dropout)
    assert said(daemon) == [("duplicate_data", None)] * bool(ranks)
    assert not ranks or ranks in daemon.incidents()[0]["message"]


class Masked(nn.Linear):
    def forward(self, x, *others, **more):
        return super().forward(x)


def give_odd_inputs(rank):
    torch.manual_seed(rank)
    odd = [torch.ones(3, dtype=each) for each in (torch.bool, torch.uint16, torch.cfloat)]
    odd += [torch.tensor(3), torch.arange(9)[::2], torch.ones(0), "text"]
    model = nn.parallel.DistributedDataParallel(Masked(8, 8))
    train(model, 25, lambda model: model(torch.randn(4, 8), more=odd).square().mean())


def test_no_type_of_input_troubles_the_comparison_of_batches(daemon):
    run_ranks(give_odd_inputs, 2)
    assert said(daemon) == [] and "batch" not in daemon.run("explain")


@pytest.mark.parametrize(("seeds", "alike"), [([0, 1, 0, 1], True), ([0, 1, 2, 3], False)])
def test_nodes_that_draw_the_same_batches(folder, seeds, alike):
    with Daemon(folder / "a") as first, Daemon(folder / "b") as second:
        run_ranks(draw_batches, 4, "ddp", seeds, 0, [first.address, second.address])
        assert said(first) == [("duplicate_data", None)] * alike


def test_a_loss_that_compares_the_model_with_itself(daemon):
    def against_itself(model):
        scores = model(torch.randn(32, 8))
        return -nn.functional.logsigmoid(scores - scores.detach()).mean()

    train(network(), 120, against_itself)
    assert ("not_learning", None) in said(daemon)
    assert "stayed at 0.69315 for 100 steps; that is chance among 2" in daemon.run(
        "incidents", "--json"
    )


class WithMasters(torch.optim.SGD):
    def __init__(self, model):
        super().__init__(model.parameters(), 1e-3)
        self.masters = [each.detach().clone() for each in model.parameters()]

    @torch.no_grad()
    def step(self):
        for each, master in zip(self.param_groups[0]["params"], self.masters, strict=True):
            each.copy_(master.sub_(1e-3 * each.grad))


@pytest.mark.parametrize("stale", [True, False])
def test_master_weights_from_before_the_checkpoint(daemon, stale):
    model = network()
    optimizer = WithMasters(model)
    for each in model.parameters():
        each.data += 0.1 * torch.randn_like(each)
    train(model, 5, optimizer=optimizer if stale else WithMasters(model))
    found = [each for each in daemon.incidents() if "master weights" in each["message"]]
    assert [(each["kind"], each["first_step"]) for each in found] == [("update_spike", 0)] * stale


def test_clipping_the_weights_does_not_replace_them(daemon):
    model = network()
    optimizer = torch.optim.RMSprop(model.parameters(), 5e-5)
    train(
        model,
        5,
        after=lambda step: [p.data.clamp_(-0.01, 0.01) for p in model.parameters()],
        optimizer=optimizer,
    )
    assert said(daemon) == []


@pytest.mark.parametrize(
    ("dtype", "decay", "stuck"),
    [
        (torch.bfloat16, 0.999, True),
        (torch.float32, 0.999, False),
        (torch.bfloat16, 0, False),
        (torch.bfloat16, 1, False),
    ],
)
def test_an_average_in_buffers_that_is_written_through_data(daemon, dtype, decay, stuck):
    model = network()
    pairs = [(each, each.detach().to(dtype, copy=True)) for each in model.parameters()]
    for (name, _), (_, kept) in zip(model.named_parameters(), pairs, strict=True):
        model.register_buffer(f"ema_{name.replace('.', '_')}", kept)
    train(
        model, 320, after=lambda step: [k.data.lerp_(p.data.to(dtype), 1 - decay) for p, k in pairs]
    )
    assert [(kind, name[:4]) for kind, name in said(daemon)] == [("stuck_weights", "ema_")] * stuck


@pytest.mark.parametrize(("as_list", "is_held"), [(False, False), (True, False), (False, True)])
def test_an_average_in_parameters_that_nobody_has_frozen(daemon, as_list, is_held):
    """One that an optimizer holds may be an expert that has had no token so far."""
    model = nn.ModuleDict({"net": network()})
    kept = copy.deepcopy(model.net).bfloat16()
    model["ema"] = nn.ParameterList(kept.parameters()) if as_list else kept

    def average(step):
        for old, new in zip(kept.parameters(), model.net.parameters(), strict=True):
            old.data.lerp_(new.data.bfloat16(), 0.001)

    optimizer = torch.optim.Adam((model if is_held else model.net).parameters())
    train(model, 320, lambda model: loss_of(model.net), average, optimizer)
    assert [name[:4] for kind, name in said(daemon) if kind == "stuck_weights"] == ["ema."] * (
        not is_held
    )


class Cast(nn.Module):
    def __init__(self, scale_of):
        super().__init__()
        self.scale_of = scale_of

    def forward(self, x):
        scale = self.scale_of(x.detach())
        rounded = (x.detach() * scale).clamp_(min=-448, max=448).to(torch.float8_e4m3fn)
        return x + (rounded.float() / scale - x).detach()


@pytest.mark.parametrize(
    ("scale_of", "saturates"),
    [(lambda x: 1000, True), (lambda x: 448 / x.abs().amax(-1, keepdim=True), False)],
)
def test_casts_to_fp8_that_saturate(daemon, scale_of, saturates):
    model = network()
    model[2] = Cast(scale_of)
    train(model, 45)
    assert said(daemon) == [("headroom", "2")] * saturates


def test_a_cast_in_a_hook_whose_values_are_clamped_in_some_other_way(daemon):
    def cast(layer, args):
        clamped = nn.functional.hardtanh(args[0].detach() * 1000, -448, 448)
        return args[0] + (clamped.to(torch.float8_e4m3fn).float() / 1000 - args[0]).detach()

    model = nn.Sequential(network(), network())
    model[1][3].register_forward_pre_hook(cast)
    train(model, 70)
    assert said(daemon) == [("headroom", "1")]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_nan_in_one_of_many_evaluation_batches(daemon, mode):
    model = network()
    model[3].register_forward_pre_hook(lambda layer, args: args[0] / (args[0].shape[0] != 3))

    def evaluate(step):
        with mode():
            for rows in [4] * 200 + [3 if step == 19 else 4, 4] if step % 10 == 9 else ():
                model(torch.randn(rows, 8))

    train(model, 35, after=evaluate)
    (incident,) = daemon.incidents()
    assert (incident["severity"], incident["first_step"], incident["open"]) == (
        "warning",
        19,
        False,
    )
    assert said(daemon) == [("overflow", "3")] and "evaluation" in incident["message"]


def test_an_evaluation_that_is_too_long_to_read_is_said_to_be_unseen(daemon):
    model, inputs = network(), torch.ones(1, 8)
    train(model, 1, after=torch.no_grad()(lambda step: [model(inputs) for _ in range(4000)]))
    assert "not seen NaNs in some evaluation passes" in daemon.run("explain")


def test_a_nan_that_an_evaluation_masks_again_is_no_fault(daemon):
    model = network()
    model[0].register_forward_hook(lambda layer, args, x: x if torch.is_grad_enabled() else x / 0)
    train(model, 5, after=torch.no_grad()(lambda step: model(torch.randn(4, 8))))
    assert said(daemon) == []


def split_by_hand(rank, summed):
    model = nn.Sequential(nn.Linear(8, 8), nn.RMSNorm(8), nn.Linear(8, 8, bias=False))
    model[0].load_state_dict(copy.deepcopy(network()[4].state_dict() | {"weight": torch.eye(8)}))
    torch.manual_seed(rank)
    model[2].reset_parameters()
    model[2].weight.tensor_model_parallel = True
    for each in [*model[0].parameters(), *([model[1].weight] if summed else [])]:
        each.register_post_accumulate_grad_hook(lambda each: dist.all_reduce(each.grad))
    torch.manual_seed(0)
    train(model, 105)


@pytest.mark.parametrize("summed", [False, True])
def test_gains_that_begin_at_one_and_are_not_summed_over_tensor_parallel_ranks(daemon, summed):
    run_ranks(split_by_hand, 2, summed)
    assert said(daemon) == [("replica_mismatch", "1.weight")] * (not summed)
    assert summed or "tensor-parallel group" in daemon.incidents()[0]["message"]
