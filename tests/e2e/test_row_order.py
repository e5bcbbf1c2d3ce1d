"""A row of a batch that the model has reordered is another sample than the caller's."""

import pytest
import torch
from torch import nn

import gradwatch
from harness.compiling import observes_graphs, unseen

ORDER = torch.tensor([3, 0, 5, 1, 7, 2, 4, 6])
BAD_TOKEN, BAD_ROW = 9, 2


class Model(nn.Module):
    def __init__(self, on_tokens, on_values):
        super().__init__()
        self.on_tokens, self.on_values = on_tokens, on_values
        self.embed, self.head = nn.Embedding(10, 4), nn.Linear(4, 1)
        self.blocks = nn.ModuleList([Inverse(), nn.Linear(4, 4)])

    def forward(self, tokens):
        x = self.on_values(self.embed(self.on_tokens(tokens)))
        for block in self.blocks:
            x = block(x)
        return self.head(x).mean()


class Inverse(nn.Module):
    def forward(self, x):
        return x / x.norm(dim=-1, keepdim=True)


def same(x):
    return x


def sample_named(daemon, model, call=None, watched=None):
    model.embed.weight.data[BAD_TOKEN] = 0
    tokens = torch.randint(BAD_TOKEN, (8, 5))
    tokens[BAD_ROW, 0] = BAD_TOKEN
    with gradwatch.Watch(watched or model) as watch:
        watch.note(id=range(100, 108))
        loss = (call or model)(tokens)
        loss.backward()
        watch.step(loss)
    origin = daemon.incidents()[-1]["origin"]
    assert origin["tensor"].endswith("blocks.0")
    return origin["sample"], origin["notes"]


MOVES = {
    "by a tensor": lambda x: x[ORDER],
    "by a list": lambda x: x[ORDER.tolist(), :],
    "index_select": lambda x: x.index_select(0, ORDER),
    "flip": lambda x: torch.flip(x, [0]),
    "roll": lambda x: x.roll(1, 0),
}


@pytest.mark.parametrize("move", MOVES)
def test_no_row_is_named_if_the_tokens_are_reordered(daemon, monkeypatch, move):
    monkeypatch.setattr("gradwatch._torch.private.may_compile", lambda: False)
    assert sample_named(daemon, Model(MOVES[move], same)) == (None, None)
    assert "the model reorders its batch" in str(unseen(daemon))


@pytest.mark.parametrize("move", MOVES)
def test_nor_beside_compiled_code(daemon, monkeypatch, move):
    monkeypatch.setattr("gradwatch._torch.private.may_compile", lambda: True)
    assert sample_named(daemon, Model(same, MOVES[move])) == (None, None)


def test_nor_in_a_model_that_is_called_inside_a_container(daemon, monkeypatch):
    monkeypatch.setattr("gradwatch._torch.private.may_compile", lambda: False)
    model = Model(MOVES["flip"], same)
    assert sample_named(daemon, model, watched=nn.ModuleDict({"net": model})) == (None, None)


@observes_graphs
@pytest.mark.parametrize(
    ("move", "named"), [(same, (2, "id=102")), (MOVES["by a tensor"], (None, None))]
)
def test_in_a_compiled_model(daemon, move, named):
    torch.compiler.reset()
    model = Model(move, same)
    assert sample_named(daemon, model, torch.compile(model, backend="aot_eager")) == named


@pytest.mark.parametrize(
    "keeps_order",
    [lambda x: x[torch.arange(8), ORDER % 5], lambda x: x.flip(1), lambda x: x[:, ORDER % 5]],
)
def test_other_indexing_costs_no_row(daemon, monkeypatch, keeps_order):
    monkeypatch.setattr("gradwatch._torch.private.may_compile", lambda: False)
    assert sample_named(daemon, Model(same, lambda x: keeps_order(x[:, :1].repeat(1, 5, 1)))) == (
        2,
        "id=102",
    )
