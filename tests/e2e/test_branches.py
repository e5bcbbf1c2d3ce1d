"""The origin of a bad gradient, where a tensor has several users."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradwatch
from harness.compiling import observes_graphs
from harness.models import break_backward, break_forward, place

NAMES = ("trunk", "a0", "b0", "a1", "b1", "head")


class Wired(nn.Module):
    def __init__(self, wiring):
        super().__init__()
        self.wiring = wiring
        for name in ("stem", *NAMES):
            self.add_module(name, nn.Linear(4, 4))

    def forward(self, x):
        return self.head(self.wiring(self, self.trunk(self.stem(x))))


def side_by_side(m, x):
    return m.a1(m.a0(x)) + m.b1(m.b0(x))


def interleaved(m, x):
    a, b = m.a0(x.tanh()), m.b0(x[:, :4])
    return m.a1(a) * m.b1(b)


def with_skips(m, x):
    y = x + m.a0(x)
    return m.b1(m.a1(m.b0(y).relu_() + y) + x)


def checkpointed(m, x):
    a, b, c = (checkpoint(each, x, use_reentrant=True) for each in (m.a0, m.b0, m.b1))
    return checkpoint(m.a1, a, use_reentrant=True) + b + c


def origin_in(daemon, model, **options):
    with gradwatch.Watch(model, **options) as watch:
        loss = model(torch.randn(5, 4)).sum()
        loss.backward()
        watch.step(loss)
    return place(daemon.incidents()[-1])[2:]


@pytest.mark.parametrize("wiring", [side_by_side, interleaved, with_skips, checkpointed])
def test_each_module_is_named_for_its_own_fault(daemon, wiring):
    for name in NAMES:
        model = Wired(wiring)
        break_backward(model.get_submodule(name))
        assert origin_in(daemon, model) == ("backward", name)


def test_code_before_one_branch_is_not_blamed_on_the_other(daemon):
    floor = torch.ones(())
    model = Wired(lambda m, x: m.a0(x) + m.b0((x * 0 + floor).sqrt()))
    with gradwatch.Watch(model) as watch:
        for value in (1, 0):
            floor.fill_(value)
            model(torch.randn(5, 4)).sum().backward()
            watch.step()
    assert place(daemon.incidents()[0]) == (1, 0, "backward", "the output of trunk")


class Root(nn.Linear):
    """Its derivative is infinite, after its weights or before them."""

    def __init__(self, before_weights):
        super().__init__(4, 4)
        self.before_weights = before_weights

    def forward(self, x):
        if self.before_weights:
            return super().forward((x * 0).sqrt())
        return (super().forward(x) * 0).sqrt()


@observes_graphs
@pytest.mark.parametrize("name", ["a0", "b0"])
@pytest.mark.parametrize("before_weights", [False, True])
def test_a_compiled_branch_is_named_only_if_its_weights_show_it(daemon, name, before_weights):
    torch.compiler.reset()
    model = Wired(lambda m, x: m.a0(x) + m.b0(x))
    setattr(model, name, Root(before_weights))
    found = origin_in(daemon, torch.compile(model, backend="aot_eager"))
    assert ("or of other code" in daemon.incidents()[-1]["message"]) == before_weights
    assert before_weights or found == ("backward", name)


@pytest.mark.parametrize(
    ("between", "breaks", "doubt"),
    [
        (lambda x: (x * 0).sqrt(), None, "or of other code that makes or uses its input"),
        (lambda x: (x - 100).sqrt(), None, "or of the code that makes its input"),
        (lambda x: x, break_forward, None),
        (lambda x: x, lambda m: m.register_forward_hook(lambda _, __, y: (y * 0).sqrt()), None),
    ],
)
def test_code_between_modules_is_not_ruled_out(daemon, between, breaks, doubt):
    model = Wired(lambda m, x: m.a0(between(x)))
    if breaks:
        breaks(model.a0)
    assert origin_in(daemon, model)[1] == "a0"
    message = daemon.incidents()[-1]["message"]
    assert doubt in message if doubt else ", or of " not in message


class Pair(nn.Module):
    """A block with two outputs. It is given the second of the block before, or None."""

    def __init__(self, wiring):
        super().__init__()
        self.wiring = wiring
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x, other):
        return self.wiring(self, x, x if other is None else other)


def with_a_cache(m, x, other):
    keys = m.first(x).tanh()
    return x + m.second(keys * 2), keys


def with_its_residual(m, x, other):
    residual = m.first(x) + other
    return m.second(residual.tanh()), residual


def two_streams(m, x, other):
    return m.first(x), m.second(other)


def second_stream_first(m, x, other):
    other = m.second(other)
    return m.first(x), other


def halves(m, x, other):
    return torch.cat((m.first(x), m.second(other)), 1).chunk(2, 1)


class Pairs(nn.Module):
    def __init__(self, wiring, hands_on):
        super().__init__()
        self.hands_on = hands_on
        self.stem, self.head = nn.Linear(4, 4), nn.Linear(4, 4)
        self.blocks = nn.ModuleList(Pair(wiring) for _ in range(3))

    def forward(self, x):
        x, other = self.stem(x), None
        for block in self.blocks:
            x, other = block(x, other if self.hands_on else None)
        return self.head(x + other if self.hands_on else x)


@pytest.mark.parametrize("activations", ["blocks", "all"])
@pytest.mark.parametrize(
    "wiring", [with_a_cache, with_its_residual, two_streams, second_stream_first, halves]
)
def test_blocks_with_two_outputs_are_named_for_their_own_faults(daemon, wiring, activations):
    found, planted = [], []
    for block in ("blocks.0", "blocks.1", "blocks.2"):
        for name in (f"{block}.first", f"{block}.second"):
            model = Pairs(wiring, hands_on=wiring is not with_a_cache)
            break_backward(model.get_submodule(name))
            found.append(origin_in(daemon, model, activations=activations))
            planted.append(("backward", block if activations == "blocks" else name))
    assert found == planted


def test_a_loss_on_the_last_second_output_is_not_blamed_on_its_module(daemon):
    model = nn.ModuleDict({"pair": Pair(with_a_cache)})
    with gradwatch.Watch(model, activations=["pair"]) as watch:
        x, keys = model.pair(torch.randn(5, 4), None)
        loss = x.sum() + (keys * 0).sqrt().sum()
        loss.backward()
        watch.step(loss)
    assert place(daemon.incidents()[0])[2:] == ("backward", "loss")
