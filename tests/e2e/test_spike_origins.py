"""Where a finite spike began: the rank, the micro-batch, the row or the block."""

import os

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradwatch
from harness.daemon import Daemon
from harness.daemon import gradwatch as command
from harness.ranks import run_ranks

ROWS = 8


class Model(nn.Module):
    def __init__(self, folds=False):
        super().__init__()
        torch.manual_seed(0)
        self.folds = folds
        self.tokens, self.head = nn.Embedding(32, 16), nn.Linear(16, 32)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 16), nn.GELU()) for _ in range(3)
        )
        # Near the best answer to random labels, so that the usual gradient is small.
        self.head.weight.data.mul_(0.3)
        self.head.bias.data.zero_()

    def forward(self, ids):
        x = self.tokens(ids.flatten() if self.folds else ids)
        for block in self.blocks:
            x = block(x)
        return self.head(x).view(-1, 32)


def train(model, steps, odd=(), parts=1, fault=None, rank=0):
    """`odd` has the step, the micro-batch and the row of each text that is one token, repeated."""
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    torch.manual_seed(1 + rank)
    with gradwatch.Watch(model, optimizer) as watch:
        for step in range(steps):
            undo = fault and fault(step)
            for part in range(parts):
                ids, labels = torch.randint(32, (2, ROWS, 2048))
                sources = ["code" if row % 4 == 1 else "web" for row in range(ROWS)]
                for row in (row for row in range(ROWS) if (step, part, row) in odd):
                    ids[row], labels[row] = 3, 7
                watch.note(
                    id=[f"{step}-{part}-{row}" for row in range(ROWS)], source=sources, epoch=0
                )
                loss = F.cross_entropy(model(ids), labels.flatten())
                loss.backward()
            watch.step(loss, step)
            if undo:
                undo()
            optimizer.step()
            optimizer.zero_grad()


@pytest.fixture
def daemon(folder):
    (folder / "config.yml").write_text("grad_spike_factor: 1.2")
    with Daemon(folder, "--config", folder / "config.yml") as daemon:
        yield daemon


def spike_of(daemon):
    (incident,) = [each for each in daemon.incidents() if each["spikes"]]
    return incident


@pytest.mark.parametrize("folds", [False, True])
def test_each_spike_of_a_series_has_its_row_and_their_source_is_said(daemon, folds):
    train(Model(folds), 90, odd=[(60, 1, 5), (75, 0, 1), (79, 1, 1)], parts=2)
    incident = spike_of(daemon)
    origins = {each["step"]: each["origin"] for each in incident["spikes"]}
    assert {step: (each["micro_batch"], each["sample"]) for step, each in origins.items()} == {
        60: (1, 5),
        75: (0, 1),
        79: (1, 1),
    }
    assert origins[75]["notes"] == "epoch=0; id=75-0-1; source=code"
    assert (incident["origin"]["rank"], incident["origin"]["sample"]) == (0, 5)
    assert "lower the learning rate" not in incident["message"]
    for text in (daemon.run("explain"), daemon.run("report")):
        assert "3 of 3 spikes have source=code, as 25% of the data" in text


def test_damaged_weights_name_no_row(daemon):
    model = Model()
    train(model, 40, fault=lambda step: step == 30 and (model.head.weight.data.mul_(30), None)[1])
    incident = spike_of(daemon)
    assert (incident["origin"]["tensor"], incident["origin"]["sample"]) == ("head", None)
    assert "no row stands out, so look at the optimizer" in incident["message"]


def test_the_hard_rows_of_a_shaken_model_are_not_named(folder):
    """The model is sure of clean rows, so after the bad one some of those stand out too."""
    model, planted = Model(), {150: 2}
    optimizer = torch.optim.AdamW(model.parameters(), 0.03)
    with Daemon(folder) as daemon:
        with gradwatch.Watch(model, optimizer) as watch:
            for step in range(220):
                labels = (ids := torch.randint(32, (ROWS, 4))).clone()
                if step in planted:
                    labels[planted[step]] = 31 - ids[planted[step]]
                (loss := F.cross_entropy(model(ids), labels.flatten())).backward()
                watch.step(loss)
                optimizer.step()
                optimizer.zero_grad()
        spikes = [spike for each in daemon.incidents() for spike in each["spikes"]]
    named = {each["step"]: each["origin"]["sample"] for each in spikes}
    assert {step: row for step, row in named.items() if row is not None} == planted


def test_garbage_in_a_forward_pass_is_not_blamed_on_its_row(daemon):
    model = Model()

    def garble(module, args, output):
        return output + (torch.arange(ROWS) == 2)[:, None, None] * 1e3 * torch.randn(16)

    train(
        model,
        35,
        fault=lambda at: at == 30 and model.blocks[2][2].register_forward_hook(garble).remove,
    )
    incident = spike_of(daemon)
    origin = incident["origin"]
    assert (origin["tensor"], origin["phase"], origin["sample"]) == ("blocks.2", "forward", 2)
    assert "filter out" not in incident["message"]


def test_a_bad_micro_batch_is_named_without_a_row(daemon):
    train(Model(), 35, odd=[(30, 2, row) for row in range(ROWS)], parts=4)
    origin = spike_of(daemon)["origin"]
    assert (origin["micro_batch"], origin["sample"]) == (2, None)


def on_ranks(rank, faulty, addresses=None):
    if addresses:
        os.environ.update(GRADWATCH_ADDRESS=addresses[rank], LOCAL_WORLD_SIZE="1")
    model = Model()

    def fault(step):
        def garble(module, args, output):
            output.register_hook(lambda gradient: gradient + 1e-2 * torch.randn_like(gradient))

        if step == 30 and rank in faulty:
            return model.blocks[1][1].register_forward_hook(garble).remove

    odd = [(30, 0, 6)] if rank == 1 and not faulty else []
    train(nn.parallel.DistributedDataParallel(model), 35, odd, fault=fault, rank=rank)


@pytest.mark.parametrize(
    ("faulty", "expected"),
    [([], ([1], 6, None)), ([1], ([1], None, "backward")), ([0, 1], ([], None, None))],
)
def test_a_rank_is_named_only_if_it_stands_out(daemon, faulty, expected):
    run_ranks(on_ranks, 2, faulty)
    origin = spike_of(daemon)["origin"]
    assert (origin["ranks"], origin["sample"], origin["phase"]) == expected
    assert faulty != [1] or origin["tensor"] == "blocks.1"


def test_a_node_with_one_rank_leaves_the_naming_to_all_nodes_together(folder):
    with Daemon(folder / "a") as first, Daemon(folder / "b") as second:
        run_ranks(on_ranks, 2, [1], [first.address, second.address])
        assert [spike_of(each)["origin"]["rank"] for each in (first, second)] == [None, None]
        text = command("explain", "--data", first.data, "--data", second.data).stdout
    assert "rank 1 on" in text and 'in the backward pass of "blocks.1"' in text
