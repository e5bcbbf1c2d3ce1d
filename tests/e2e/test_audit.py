"""The comparison of activation checkpointing's two runs."""

import functools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import gradwatch
from harness.ranks import run_ranks


class Model(nn.Module):
    def __init__(self, **how):
        super().__init__()
        torch.manual_seed(0)
        self.how = how
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.2), nn.Tanh(), nn.Linear(8, 8))
            for _ in range(3)
        )

    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, **self.how) if self.how else block(x)
        return x


def train(model, flips=(), every=10, rank=0):
    """Each flip is a step, and which of that step's runs of blocks.1.0 has its lowest bit wrong."""
    now = [0, 0]

    def flip(module, args, output):
        now[1] += 1
        if tuple(now) in flips:
            output.data.view(torch.int32)[1, 2] ^= 1

    model.blocks[1][0].register_forward_hook(flip)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    torch.manual_seed(rank)
    with gradwatch.Watch(model, optimizer, audit_every=every) as watch:
        for step in range(35):
            now[:] = step, 0
            losses = [model(torch.randn(4, 8, requires_grad=True)).square().mean() for _ in "ab"]
            sum(losses).backward()
            watch.step(losses[0])
            optimizer.step()
            optimizer.zero_grad()
    return torch.cat([each.flatten() for each in model.parameters()])


def corruptions(daemon):
    found = (each for each in daemon.incidents() if each["kind"] == "corruption")
    return [
        (each["first_step"], each["origin"]["ranks"], each["origin"]["tensor"]) for each in found
    ]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_wrong_bit_in_either_run_of_an_audited_step_is_found(daemon, reentrant):
    train(Model(use_reentrant=reentrant), flips=[(10, 1), (15, 1), (30, 4)])
    assert corruptions(daemon) == [(10, [0], "blocks.1"), (30, [0], "blocks.1")]
    assert daemon.metric("audit_coverage") == (1 if reentrant else 0.5)


def test_the_audit_changes_nothing_and_leaves_no_hook(daemon):
    model = Model(use_reentrant=False)
    assert train(model, every=1).equal(train(Model(use_reentrant=False), every=0))
    assert not any(each._forward_pre_hooks for each in model.modules())
    assert corruptions(daemon) == []


def test_a_block_that_never_repeats_is_left_out_by_name(daemon):
    model, noise = Model(use_reentrant=True), torch.Generator()
    model.blocks[2][0].register_forward_hook(
        lambda module, args, output: output + 1e-4 * torch.rand(8, generator=noise)
    )
    train(model, flips=[(20, 2)])
    assert corruptions(daemon) == [(20, [0], "blocks.1")]
    assert "covers 4 of 6 layers that multiply by a matrix (67%)" in daemon.log.read_text()
    assert "it leaves out what does not repeat: blocks.2" in daemon.run("explain")


def test_with_no_checkpointing_it_says_that_it_covers_nothing(daemon):
    train(Model())
    assert "(0%); it needs activation checkpointing" in daemon.run("explain")


def test_products_that_selective_checkpointing_keeps_are_not_called_covered(daemon):
    contexts = functools.partial(
        create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default]
    )
    train(Model(use_reentrant=False, context_fn=contexts))
    assert "selective checkpointing does not compute all products again" in daemon.run("explain")
    assert corruptions(daemon) == []


def on_ranks(rank):
    train(Model(use_reentrant=False), flips=[(20, 1)] * rank, rank=rank)


def test_the_rank_is_named(daemon):
    run_ranks(on_ranks, 2)
    assert corruptions(daemon) == [(20, [1], "blocks.1")]
