"""The page's Headroom view, in a real browser."""

import contextlib
import math
import shutil

import pytest
import torch

import gradwatch
from harness.browser import browser_page
from harness.models import Model, at, batch, break_forward, gated_model, loss_of, train

pytest.importorskip("playwright")
pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")

INNER = {"inner_activation": 10}


@pytest.fixture(scope="module")
def page():
    with browser_page() as page:
        yield page


def run(model, steps, dtype=None, fault=None, **options):
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    with (
        gradwatch.Watch(model, optimizer, **options) as watch,
        torch.autocast("cpu", dtype) if dtype else contextlib.nullcontext(),
    ):
        train(model, optimizer, watch, steps, fault=fault, skip_bad=True)


def show(page, daemon, format=""):
    page.goto("about:blank")
    page.goto(f"http://{daemon.http}/#format={format}")
    return page.inner_text("#headroom")


def rows(page, title="activations"):
    lines = page.locator(f"#headroom table:has(caption:has-text('{title}')) tr").all_inner_texts()
    return [line.split("\t") for line in lines[1:]]


@pytest.mark.parametrize(
    ("dtype", "activations"), [(None, "blocks"), (torch.bfloat16, "blocks"), (None, "all")]
)
def test_the_product_in_a_gated_mlp_would_overflow(page, daemon, dtype, activations):
    run(gated_model(512), 12, dtype, every=INNER, activations=activations)
    assert "were read in 2 of them" in show(page, daemon, "float16")
    name, *_, doublings = rows(page)[0]
    assert name == "blocks.1.down[input]" and float(doublings) == pytest.approx(-2, abs=0.05)


def test_what_was_not_measured_is_said_first(page, daemon):
    run(gated_model(512), 12)
    assert 'every={"inner_activation": 10}' in show(page, daemon, "float16")
    assert rows(page)[0][::5] == ["inside the blocks", "not measured"]


def test_a_value_that_did_overflow_has_no_headroom(page, daemon):
    run(gated_model(512), 3, torch.float16)
    show(page, daemon)
    assert rows(page)[0] == [
        *("blocks.1.down[input]", "inner_activation", "float16"),
        *("0", "Inf", "overflowed"),
    ]


def test_the_worst_step_stands_while_the_job_goes_on_and_afterwards(page, daemon):
    model = Model(depth=1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    with gradwatch.Watch(model, optimizer, every=INNER) as watch:

        def take(first, last, spike, value):
            fault = at(spike, break_forward, model.blocks[0].down, value)
            train(model, optimizer, watch, range(first, last), fault=fault)

        def worst():
            (row,) = [row for row in rows(page) if row[0] == "blocks.0"]
            return int(row[3]), round(float(row[5]))

        take(0, 20, 7, 2.0**12)
        show(page, daemon, "float16")
        for first, spike, value, expected in [(20, 33, 2.0**18, (33, -2)), (200, 0, 0, (33, -2))]:
            take(first, first + 180, spike, value)
            page.wait_for_selector(f"text=of the {first + 180} steps")
            assert worst() == expected
    assert "The worst of 380 of the 380 steps" in show(page, daemon, "float8_e4m3fn")
    assert worst() == (33, round(math.log2(448) - 18))


def test_a_mask_is_not_a_value_near_the_top(page, daemon):
    model = Model(depth=1)
    with gradwatch.Watch(model, every=INNER) as watch:
        model.embed.register_forward_hook(
            lambda *_: (watch.probe("mask", torch.tensor([0, torch.finfo().min])), None)[1]
        )
        loss_of(model, batch(0)).backward()
        watch.step()
    assert "mask" in daemon.run("export", "--tensors")
    assert "mask" not in show(page, daemon, "float16")


SHARES = {"float16": "25%", "float8_e5m2": "50%", "float8_e4m3fn": "75%"}


@pytest.mark.parametrize("counted", SHARES)
def test_underflow_is_that_of_the_chosen_format_or_not_measured(page, daemon, counted):
    model = Model(depth=1)
    model.norm.weight.data = torch.tensor([1e-9, 2e-6, 1e-4, 1]).repeat(4)
    run(model, 3, underflow=getattr(torch, counted))
    for format, share in SHARES.items():
        text = show(page, daemon, format)
        assert (f"underflow=torch.{format}" in text) == (format != counted)
        found = [row[3] for row in rows(page, "underflow") if row[:2] == ["norm.weight", "param"]]
        assert found == ([share] if format == counted else [])
