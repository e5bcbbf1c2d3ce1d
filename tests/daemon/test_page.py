"""The page, in a real browser."""

import shutil

import pytest
import torch
from torch import nn

import gradwatch
from harness.browser import browser_page, click_on, drag
from harness.daemon import gradwatch as command
from harness.models import at, break_backward, routed_model, train

pytest.importorskip("playwright")
pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")


def start(job):
    """Returns a Watch, and a function that takes steps. The names are as under PEFT."""
    model = routed_model(3)
    optimizer = torch.optim.Adam(model.parameters())
    wrapped = nn.ModuleDict({"base_model": nn.ModuleDict({"model": model})})
    watch = gradwatch.Watch(wrapped, optimizer, job=job)
    fault = at(150, break_backward, model.blocks[1].router)
    return watch, lambda *steps: train(model, optimizer, watch, range(*steps), fault=fault)


def ticks(page, chart):
    return [
        int(each.replace(",", "")) for each in page.locator(f"{chart} .step").all_text_contents()
    ]


def explore(page):
    """Zooms, opens a layer and overlays the other run. Returns the view's link."""
    drag(page, "#curves svg", 0.3, 0.6)
    page.wait_for_selector("#unzoom")
    shown = set(ticks(page, "#curves"))
    assert shown == set(ticks(page, "#signals")) and 25 < min(shown) < max(shown) < 100
    assert all(tick % 5 == 0 for tick in shown) and min(ticks(page, "#heat")) > 25

    assert page.locator("#heat .layer").all_text_contents()[:2] == ["embed", "blocks.0"]
    click_on(page, "#heat .layer:nth-last-of-type(4)")
    page.wait_for_selector("#layer >> text=blocks.1.router.weight")

    page.select_option("#with", index=1)
    page.wait_for_selector("#curves .legend >> text=earlier (")
    assert page.locator("#curves section:first-child .line").count() == 2
    page.select_option("#format", "float8_e4m3fn")
    page.wait_for_selector("text=Nearest to the top of float8_e4m3fn")
    return page.url


def test_it_follows_a_running_job_and_the_report_keeps_the_rest(daemon, folder):
    watch, take = start("earlier")
    take(120)
    watch.close()
    watch, take = start("running")
    take(50)
    with browser_page() as page:
        page.goto(f"http://{daemon.http}/")
        page.wait_for_selector("text=steps: 50")
        take(50, 150)
        page.wait_for_selector("text=steps: 150", timeout=3000)
        take(150, 151)
        page.wait_for_selector(".incident >> text=overflow at step 150", timeout=3000)
        assert page.inner_text("#verdict").lower() == "diverged"
        titles = " ".join(page.locator("#signals h2").all_text_contents())
        assert all(
            word in titles for word in ("activations", "attention", "Update", "Learning rate")
        )
        page.click(".incident summary")
        link = explore(page)

        page.goto("about:blank")
        page.goto(link)
        page.wait_for_selector("#curves .legend >> text=earlier (")
        assert page.locator("#unzoom, #layer").count() == 2
        page.click("#others summary")
        page.click("#others a")
        page.wait_for_selector("h1 >> text=earlier")

        watch.close()
        daemon.stop()
        page.wait_for_selector("#lost")
        daemon.run("report", "-o", folder / "report.html")
        page.goto((folder / "report.html").as_uri())
        page.click(".incident summary")
        explore(page)
        light = page.evaluate("getComputedStyle(document.body).backgroundColor")
        page.select_option("#scheme", "dark")
        assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light

        page.set_content(gradwatch.load(daemon.data)._repr_html_())
        page.frame_locator("iframe").locator("#heat").wait_for()


def test_replay_writes_one_too(folder):
    rows = [f"{step},{'nan' if step > 4000 else 2 + 1 / (1 + step)}\n" for step in range(5000)]
    (folder / "log.csv").write_text("".join(["step,loss\n", *rows[:900], *rows[500:]]))
    command("replay", folder / "log.csv", "-o", folder / "report.html")
    with browser_page() as page:
        page.goto((folder / "report.html").as_uri())
        assert "overflow at step 4001" in page.inner_text(".incident summary")
        assert ticks(page, "#curves") == [1000, 2000, 3000, 4000]
        page.select_option("#with", "log (1)")
        assert page.locator("#curves .line").count() == 2


def test_it_has_each_groups_rate_and_says_what_was_not_seen(daemon):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    groups = [{"params": each.parameters(), "lr": 0.01 / (i + 1)} for i, each in enumerate(model)]
    optimizer = torch.optim.SGD(groups)
    with gradwatch.Watch(model, optimizer, every={"attention_logit": 0}) as watch:
        for _ in range(22):
            optimizer.zero_grad()
            (loss := model(torch.ones(2)).square().sum()).backward()
            watch.step(loss)
            optimizer.step()
    with browser_page() as page:
        page.goto(f"http://{daemon.http}/")
        assert 'attention logits: every={"attention_logit": 0}' in page.inner_text("#unseen")
        signals = page.inner_text("#signals")
    assert "group 1" in signals and "Update, as a share" in signals
