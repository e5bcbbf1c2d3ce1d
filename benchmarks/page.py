"""The page of a run with a million steps and 2,000 tensors: how long each thing takes."""

import shutil
import sqlite3
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from scoreboard import Race, Scoreboard
from torch import nn

import gradwatch
from harness import wire
from harness.browser import browser_page, click_on, drag
from harness.daemon import Daemon

STEPS, RECORDED = 1_000_000, 400


def store_long_runs(daemon: Daemon) -> None:
    """Two runs of real records, spread over a million rows as thinning would leave them."""
    model = nn.ModuleList(nn.Sequential(*(nn.Linear(2, 2) for _ in range(10))) for _ in range(100))
    for job in ("before", "after"):
        with gradwatch.Watch(model, job=job, address=daemon.address, activations="none") as watch:
            for step in range(0, STEPS, STEPS // RECORDED):
                for parameter in model.parameters():
                    parameter.grad = torch.randn_like(parameter)
                watch.step(1.0, step)
                time.sleep(0.002)
    daemon.stop()
    with sqlite3.connect(daemon.data / "gradwatch.db") as database:
        database.executescript(f"""
            UPDATE filed_records SET sequence = -sequence * {STEPS // RECORDED};
            UPDATE filed_records SET sequence = -sequence;
            WITH RECURSIVE n(i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM n WHERE i < {STEPS - 1})
            INSERT OR REPLACE INTO steps
                SELECT id, i, i, 0, id + 1e4 / (1e3 + i), 1 + i % 7, NULL, NULL, 0, 1
                FROM attempts, n;
            UPDATE attempts SET steps = {STEPS} - 10, next_sequence = {STEPS} - 10;
            UPDATE ranks SET next_sequence = {STEPS};
        """)


def seconds(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def explore(page: Any, board: Scoreboard, where: str, live: bool) -> None:
    """Each is timed until it is drawn, with the daemon's detail if there is a daemon."""

    def until(condition: str) -> None:
        page.wait_for_function(f"() => {condition}")
        page.evaluate("() => new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")

    def overlay() -> None:
        page.select_option("#with", index=1)
        until("document.querySelector('#curves .legend')")

    def zoom() -> None:
        drag(page, "#curves svg", 0.4, 0.6)
        until("zoomed" if live else "view.from")

    def open_layer() -> None:
        click_on(page, "#heat .layer")
        until("document.querySelector('#layer svg')")

    for name, action in (("overlay a run", overlay), ("zoom", zoom), ("open a layer", open_layer)):
        board.at_most(f"{where}: seconds to {name}", seconds(action), 1)


def show_new_steps(page: Any, daemon: Daemon) -> None:
    with sqlite3.connect(daemon.data / "gradwatch.db") as database:
        database.execute(f"UPDATE attempts SET steps = {STEPS}, next_sequence = {STEPS}")
    page.wait_for_selector(f"text=steps: {STEPS:,}")


def poll_a_long_line(board: Scoreboard) -> None:
    """40 attempts of 1,000 checkpoints, of which only the first is left, and then a NaN."""
    attempts, saves = 40, 1000
    with tempfile.TemporaryDirectory() as folder, Daemon(Path(folder)) as daemon:
        (Path(folder) / "0").write_text("weights")
        for attempt in range(attempts):
            first = attempt * saves
            steps = [wire.step(n, step=first + n) for n in range(saves)]
            steps[0] += wire.Step(
                resumed_from=f"{folder}/{first - 1}".encode() * (first > 0)
            ).SerializeToString()
            saved = [
                {"path": f"{folder}/{first + n}".encode(), "step": first + n, "sequence": n}
                for n in range(saves)
            ]
            with wire.Stream(daemon.address) as stream:
                stream.send(hello=wire.hello(attempt=b"%d" % attempt), steps=steps)
                for part in range(4):
                    stream.send(checkpoints=saved[part * saves // 4 : (part + 1) * saves // 4])
                stream.send(
                    steps=[
                        wire.step(
                            saves, step=first + saves, bad=True if attempt == attempts - 1 else None
                        )
                    ],
                    goodbye={},
                )
        race = Race({"poll": lambda: daemon.get(f"/_page?first={saves}&columns=2")}, 5)
        board.at_most(
            f"live: seconds of a poll, on a line of {attempts * saves:,} checkpoints",
            race.seconds("poll"),
            0.3,
        )


def measure(board: Scoreboard) -> None:
    poll_a_long_line(board)
    with tempfile.TemporaryDirectory() as folder:
        daemon = Daemon(Path(folder)).start()
        store_long_runs(daemon)
        report = Path(folder) / "report.html"
        race = Race({"report": lambda: daemon.run("report", "-o", report)}, 3)
        board.note("seconds to write the report, with the other run", race.seconds("report"))
        board.note("its size in KiB", report.stat().st_size / 1024)
        if not shutil.which("chromium"):
            board.skip("the page in a browser", "needs Chromium")
            return
        with daemon, browser_page() as page:
            board.note("report: seconds to open it", seconds(lambda: page.goto(report.as_uri())))
            explore(page, board, "report", live=False)
            board.note(
                "live: seconds to open it", seconds(lambda: page.goto(f"http://{daemon.http}/"))
            )
            board.at_most(
                "live: seconds to show new steps", seconds(lambda: show_new_steps(page, daemon)), 1
            )
            explore(page, board, "live", live=True)


if __name__ == "__main__":
    Scoreboard.run(measure)
