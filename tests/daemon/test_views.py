"""explain, show, export and the page, on one stored run."""

import html
import re
import shutil
import subprocess

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel as DDP

import gradwatch as library
from harness.daemon import gradwatch
from harness.models import Model, batch, break_backward, loss_of
from harness.ranks import run_ranks

HOSTILE = "</script><img src=x onerror=document['title']='owned'>{{data}}"


def eventful(rank, name):
    inner = Model()
    model = DDP(inner)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with library.Watch(torch.nn.ModuleDict({name: model}), optimizer, job=name) as watch:
        for step in range(1400):
            handle = break_backward(inner.blocks[2].up) if (rank, step) == (1, 207) else None
            loss = loss_of(model, batch(step, rank))
            loss.backward()
            for layer, start in ((inner.blocks[3], 50), (inner.embed, 52)):
                for parameter in layer.parameters():
                    parameter.grad *= 100 if start <= step < 54 else 1
            if not watch.step(loss, step).overflow and not 50 <= step < 54:
                optimizer.step()
            optimizer.zero_grad()
            if handle:
                handle.remove()


def test_after_job_and_daemon_are_gone(daemon, folder):
    run_ranks(eventful, 2, "net")
    daemon.stop()
    spike, overflow = daemon.incidents()

    story = daemon.run("explain")
    assert story == daemon.run("explain", overflow["id"][:5]) and "\x1b" not in story
    around = re.findall(r"^(.) (\S+) +activation_grad +(\d+)", story, re.MULTILINE)
    assert [(mark, name, nan != "0") for mark, name, nan in around][2:5] == [
        (" ", "net.blocks.3", False),
        (">", "net.blocks.2", False),
        (" ", "net.blocks.1", True),
    ]
    movers = re.findall(r"^. (net\S+) +(\d+) ", daemon.run("explain", spike["id"]), re.MULTILINE)
    assert movers == [("net.blocks.3", "50"), ("net.embed", "52")]

    kept = {
        row["step"] for row in daemon.steps("--tensors", "--from-step", "107", "--to-step", "400")
    }
    assert kept >= set(range(107, 208)) and 397 not in kept

    tree = daemon.run("show", "--step", "51", "--depth", "3", "--sort", "norm", "net.blocks")
    assert re.findall(r"^ +(\d) ", tree, re.MULTILINE)[0] == "3"
    own = daemon.run("show", "--step", "207", "--rank", "0", "--kind", "local_grad")
    assert "head" in own and ">" not in own
    for arguments, hint in (
        (["show", "net.haed.bias"], "near names: net.head.bias"),
        (["show", "--step", "399"], "the nearest is 400"),
        (["show", "--rank", "5"], "only of ranks 0 and 1"),
        (["explain", "nothing"], "no incident matches"),
    ):
        assert hint in gradwatch(*arguments, "--data", daemon.data, check=False).stderr

    rows = daemon.steps()
    epochs = daemon.steps("--summarize", "500")
    assert [(each["steps"], each["overflow_steps"]) for each in epochs] == [
        (500, 1),
        (500, 0),
        (400, 0),
    ]
    assert epochs[1]["loss_mean"] == pytest.approx(sum(row["loss"] for row in rows[500:1000]) / 500)
    assert epochs[2]["grad_norm_max"] == max(row["grad_norm"] for row in rows[1000:])

    accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    daemon.run(
        "export", "--format", "tensorboard", "--tensors", "--from-step", "1390", "-o", folder / "tb"
    )
    events = accumulator.EventAccumulator(str(folder / "tb")).Reload()
    for tag in ("loss", "grad_norm"):
        found = [(event.step, event.value) for event in events.Scalars(tag)]
        assert found == [(row["step"], pytest.approx(row[tag])) for row in rows[1390:]]
    last = events.Scalars("grad/net.head.bias/abs_max")[-1]
    (stored,) = [
        row["abs_max"]
        for row in daemon.steps("--tensors", "--from-step", "1399")
        if (row["kind"], row["tensor"]) == ("grad", "net.head.bias")
    ]
    assert (last.step, last.value) == (1399, stored)


def drawn(url, folder):
    """The page's markup once its script has run. No host name resolves, so it can fetch nothing."""
    command = [
        *("chromium", "--headless", "--no-sandbox", "--disable-gpu", "--no-proxy-server"),
        *(
            "--disable-background-networking",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        ),
        *(f"--user-data-dir={folder}/browser", "--enable-logging=stderr", "--dump-dom", url),
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    assert "CONSOLE" not in done.stderr
    return done.stdout


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_page_in_a_browser_with_hostile_names(daemon, folder):
    assert ">no data</span>" in drawn(f"http://{daemon.http}/", folder)
    run_ranks(eventful, 2, HOSTILE)
    daemon.run("report", "-o", folder / "report.html")
    assert not re.search(r"(src|href)=\"(?!data:)", (folder / "report.html").read_text())
    for url in (f"file://{folder}/report.html", f"http://{daemon.http}/"):
        page = drawn(url, folder)
        body = page[page.index("<main>") : page.index("</main>")]
        shown = html.escape(HOSTILE, quote=False)
        assert f"<title>{shown}: recovered</title>" in page and f"<h1>{shown}</h1>" in body
        assert "<img" not in body
        assert f'the backward pass of module "{shown}.blocks.2" (' in body
        assert body.count('class="incident ') == 2
        assert body.count('class="mark critical"') == body.count("<h2>") - 2  # On every chart.
        heat = body[body.index('id="heat"') : body.index('id="signals"')]
        assert heat.count("z") > 7 * 100 and 'fill="#7b1fa2"' in heat
        assert "doublings left" in body
