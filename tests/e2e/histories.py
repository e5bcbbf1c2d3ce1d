"""Random histories of one job name, each checked against what its checkpoint files hold.

python tests/e2e/histories.py FIRST_SEED COUNT

Ranks are real processes, forked from this one. A file holds its weights, its own number and the
numbers of the saves that it descends from. Nothing that gradwatch says goes into the oracle.
"""

import collections
import contextlib
import dataclasses
import gc
import io
import json
import os
import random
import shutil
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

import gradwatch
from harness import daemon as daemons
from harness import eventually

NOISE = 0.1  # The loss of a healthy model.
BASELINE = 60  # No divergence comes sooner, since nothing could tell it from a hard task.
SHOWS = 15  # Nor so near the attempt's end that no loss could show it.
# A divergence has no sharp start. So a save this shortly before it may be passed over, and so may
# those of an attempt that is resumed from such a save.
MARGIN = 25


class Model(torch.nn.Module):
    """A regression. `rot` adds to its loss, grows once above 0, and cannot be trained away."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(1 + 0.02 * torch.randn(4))
        self.register_buffer("rot", torch.zeros(()))

    def forward(self, x):
        error = x @ self.weight - x.sum(1) + NOISE**0.5 * torch.randn(len(x))
        return error.square().mean() * (1 + self.rot)


def condition(held):
    """Between "safe" and "harmed", a divergence has begun, and has not yet doubled the loss."""
    weights = held["model"]
    if not all(each.isfinite().all() for each in weights.values()) or weights["rot"] >= 1:
        return "harmed"
    return "safe" if weights["rot"] == 0 else "between"


def step_of(save):
    return int(save.split(":")[1])


def excused(out):
    """The saves that may be passed over although they are safe."""
    return (out.parent / "excused").read_text().split()


@dataclasses.dataclass
class Attempt:
    name: str
    seed: int
    source: Path | None
    says_source: bool
    numbered: bool
    ranks: int
    all_declare: bool
    steps: int
    every: int
    pattern: str
    limit: int | None
    fault: str | None
    fault_at: int
    stops: bool
    end: str
    outage: str | None
    outage_at: int

    @classmethod
    def draw(cls, rng, name, files):
        steps = rng.choice((rng.randint(2, 40), rng.randint(20, 80), rng.randint(80, 150)))
        return cls(
            name=name,
            seed=rng.getrandbits(32),
            source=rng.choice(files) if files and rng.random() < 0.75 else None,
            says_source=rng.random() < 0.3,
            numbered=rng.random() < 0.6,
            ranks=2 if rng.random() < 0.1 else 1,
            all_declare=rng.random() < 0.5,
            steps=steps,
            every=rng.choice((20, 20, 30)),
            pattern=rng.choice(("step-{}.pt", "step-{}.pt", name + "-{}.pt", "last.pt")),
            limit=rng.choice((None, None, 1, 2, 3)),
            fault=rng.choice((None, None, None, "nan", "nan", "sudden", "slow")),
            fault_at=rng.randrange(steps),
            stops=rng.random() < 0.3,
            end=rng.choice(("close",) * 4 + ("raise", "kill", "kill", "kill at once", "cut")),
            outage=rng.choice((None,) * 14 + ("short", "to the end")),
            outage_at=rng.randrange(steps),
        )


class Rank:
    def __init__(self, number, attempt, daemon, out):
        self.number, self.attempt, self.daemon, self.out = number, attempt, daemon, out
        self.began = time.time()
        torch.manual_seed(attempt.seed)
        self.model = Model()
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.01, momentum=0.5)
        self.step, self.growth, self.line, self.saved = 0, 0, [], []
        if attempt.source:
            held = torch.load(attempt.source)
            self.model.load_state_dict(held["model"])
            self.optimizer.load_state_dict(held["optimizer"])
            self.step, self.growth, self.line = held["step"], held["growth"], held["line"]
        self.write_line()
        self.from_margin = bool(set(self.line[-1:]) & set(excused(out)))

    def write_line(self):
        if self.number == 0:
            (self.out.parent / "next").write_text(json.dumps(self.line))
            (self.out.parent / "next").rename(self.out.parent / "line")

    def excuse(self, saves):
        with (self.out.parent / "excused").open("a") as file:
            print(*saves, file=file)

    def await_daemon(self, steps):
        """Real steps are slow enough for it. These take a fraction of a millisecond."""
        eventually(lambda: sum(row["time"] > self.began for row in self.daemon.steps()) >= steps)

    def train(self, watch):
        attempt, heard = self.attempt, True
        for index in range(attempt.steps):
            self.step += 1
            x = torch.randn(64, 4)
            if attempt.fault == "nan" and index == attempt.fault_at:
                x[3, 1] = torch.nan
            loss = self.model(x)
            loss.backward()
            result = watch.step(loss, self.step if attempt.numbered else None)
            self.optimizer.step()
            self.optimizer.zero_grad()
            due = attempt.fault_at <= index < attempt.steps - SHOWS and self.step > BASELINE
            if due and not self.growth:
                self.growth = {"sudden": 30, "slow": 0.2}.get(attempt.fault, 0)
                if self.growth:
                    self.excuse(each for each in self.line if step_of(each) > self.step - MARGIN)
            self.model.rot.data.add_(self.growth).clamp_(max=100)
            if index == 0 and self.number == 0:
                self.await_daemon(1)
            if attempt.outage and index == attempt.outage_at:
                heard = attempt.outage == "short"
                if self.number == 0:
                    os.kill(self.daemon.process.pid, signal.SIGKILL)
            if result.stop:
                return
            if self.step % attempt.every == 0:
                self.save(watch)
        if attempt.end in ("kill", "cut") or (attempt.end == "kill at once" and self.growth):
            self.await_daemon(attempt.steps) if heard else time.sleep(0.3)
        if attempt.end == "cut":
            self.save(watch, cut=True)
        if attempt.end == "raise":
            raise InterruptedError
        if attempt.end == "kill at once":  # Word of its saves may not have left the rank.
            self.excuse(each for each in self.line if each.startswith(attempt.name))
        if attempt.end != "close":
            if self.number != attempt.ranks - 1:
                time.sleep(60)
            os.kill(os.getpid(), signal.SIGKILL)

    def save(self, watch, cut=False):
        path = self.out / self.attempt.pattern.format(self.step)
        self.line = [*self.line, f"{self.attempt.name}:{self.step}"]
        self.write_line()
        if self.from_margin:
            self.excuse(self.line[-1:])
        if self.number == 0:
            state = {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}
            story = {"step": self.step, "growth": self.growth, "line": self.line, "path": str(path)}
            torch.save(state | story, whole := io.BytesIO())
            path.write_bytes(whole.getvalue()[: 900 if cut else None])
        if self.attempt.ranks > 1:
            dist.barrier()
        if cut:
            return
        if self.number == 0 or self.attempt.all_declare:
            watch.checkpoint(path)
        self.saved = [*(each for each in self.saved if each != path), path]
        while self.number == 0 and len(self.saved) > (self.attempt.limit or len(self.saved)):
            self.saved.pop(0).unlink()


def run_rank(number, attempt, daemon, out):
    os.dup2(os.open(out.parent / "ranks.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    os.environ["LOCAL_WORLD_SIZE"] = str(attempt.ranks)
    if attempt.ranks > 1:
        meeting = f"file://{out.parent}/{attempt.name}"
        dist.init_process_group("gloo", meeting, rank=number, world_size=attempt.ranks)
    rank = Rank(number, attempt, daemon, out)
    options = {
        "activations": "none",
        "stop_on": "critical" if attempt.stops else None,
        "resumed_from": attempt.source if attempt.says_source else None,
    }
    watch = gradwatch.Watch(rank.model, rank.optimizer, job="j", address=daemon.address, **options)
    with contextlib.suppress(InterruptedError), watch:
        rank.train(watch)


def run_attempt(attempt, daemon, out):
    ranks = []
    for number in range(attempt.ranks):
        if (pid := os.fork()) == 0:
            try:
                run_rank(number, attempt, daemon, out)
                os._exit(0)
            except BaseException:  # noqa: BLE001
                traceback.print_exc()
                os._exit(1)
        ranks.append(pid)
    while ranks:
        pid, status = os.waitpid(ranks[-1], os.WNOHANG)
        assert os.waitstatus_to_exitcode(status) <= 0, (out.parent / "ranks.log").read_text()
        if pid:
            ranks.pop()
            for other in ranks if status else ():  # As a launcher does.
                os.kill(other, signal.SIGKILL)
        elif attempt.outage == "short" and daemon.process.poll() is not None:
            daemon.start()
        else:
            time.sleep(0.005)


def read_files(out):
    held = {}
    for path in sorted(out.iterdir()):
        with contextlib.suppress(RuntimeError, OSError):
            held[path] = torch.load(path)
    return held


def meddle(rng, out):
    files = sorted(out.iterdir())
    how = rng.choice(("delete", "cut", "copy over", "copy") + (None,) * 6) if files else None
    if how == "delete":
        rng.choice(files).unlink()
    elif how == "cut":
        os.truncate(rng.choice(files), 700)
    elif how:
        target = rng.choice(files) if how == "copy over" else out / "copy.pt"
        target.write_bytes(rng.choice(files).read_bytes())
    return how


def judge(answer, out):
    line, held = json.loads((out.parent / "line").read_text()), read_files(out)
    safe = [
        line.index(each["line"][-1])
        for path, each in held.items()
        if each["line"][-1] in line and each["line"][-1] not in excused(out)
        if each["path"] == str(path) and condition(each) == "safe"
    ]
    if answer.returncode == 3:
        return "cannot tell"
    if answer.returncode == 1:
        return "WRONG: missed" if safe else "none is safe"
    named = held.get(Path(answer.stdout.removesuffix("\n")))
    if named is None or condition(named) == "harmed":
        return "WRONG: harmed"
    if named["line"][-1] not in line:
        return "WRONG: foreign"
    return "WRONG: missed" if line.index(named["line"][-1]) < max(safe, default=0) else "named"


def run_history(seed, folder, outcomes):
    rng, daemon, out = random.Random(seed), daemons.Daemon(folder), folder / "out"
    out.mkdir()
    (folder / "excused").touch()
    story = []
    try:
        for number in range(rng.randint(2, 4)):
            if daemon.process is None or daemon.process.poll() is not None:
                daemon.start()
            attempt = Attempt.draw(rng, f"a{number}", list(read_files(out)))
            run_attempt(attempt, daemon, out)
            story += [attempt, meddle(rng, out)]
            answer = daemons.gradwatch("checkpoint", "--data", daemon.data, check=False)
            outcomes[outcome := judge(answer, out)] += 1
            if outcome.startswith("WRONG"):
                files = {path.name: condition(each) for path, each in read_files(out).items()}
                print(
                    f"seed {seed}: {outcome}",
                    *story,
                    files,
                    answer.stdout + answer.stderr,
                    sep="\n",
                )
                return False
        return True
    finally:
        daemon.stop(signal.SIGKILL)


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.optim.SGD(Model().parameters()).step()  # It imports much, which each rank would repeat.
    gc.disable()  # A collection in a rank would copy all of this process's pages.
    outcomes, wrong = collections.Counter(), 0
    for seed in range(first, first + count):
        folder = Path(tempfile.mkdtemp(prefix="gw", dir="/tmp"))
        if run_history(seed, folder, outcomes):
            shutil.rmtree(folder)
        else:
            wrong += 1
            print("its files are in", folder, flush=True)
    print(json.dumps(outcomes))
    sys.exit(wrong > 0)
