"""kill -9 at random moments, against a daemon that was left alone."""

import contextlib
import itertools
import math
import random
import re
import signal
import threading
import time

import grpc

from harness import wire
from harness.daemon import Daemon

KILLS, RANKS, TENSORS = 60, 2, 200
ROWS = wire.summaries(TENSORS)


def step_of(rank, number):
    """Every 150 steps have a spike, which only a baseline shows, and 30 overflows in a row."""
    norm = (40 if number % 150 == 60 else 1) + 0.1 * math.sin(number)
    bad = rank == 1 if 100 <= number % 150 < 130 else None
    return wire.step(number, RANKS, ROWS, norm=norm, loss=1 + 1 / (number + 1), bad=bad)


def deliver(daemon, acknowledged, sizes, end=math.inf):
    """Goes on from each rank's first step that was not acknowledged, as a shim does."""
    with contextlib.ExitStack() as stack:
        streams = [stack.enter_context(wire.Stream(daemon.address)) for _ in range(RANKS)]
        for rank, stream in enumerate(streams):
            stream.send(hello=wire.hello(rank, RANKS), tensors=wire.table(TENSORS, rank))
        while min(acknowledged) < end:
            rank = acknowledged.index(min(acknowledged))
            numbers = range(acknowledged[rank], min(acknowledged[rank] + next(sizes), end))
            streams[rank].send(steps=[step_of(rank, number) for number in numbers])
            acknowledged[rank] = numbers.stop
        for stream in streams:
            stream.send(goodbye={})


def contents(daemon):
    steps = [{**row, "time": None} for row in daemon.steps()]
    counters = [daemon.metric(name) for name in ("steps_total", "overflow_steps_total")]
    # Each daemon gets its steps at another time.
    incidents = [
        {key: value for key, value in each.items() if not key.endswith("time")}
        | {"message": re.sub(r"[\d:]+ UTC|, last seen .*? UTC", "", each["message"])}
        for each in daemon.incidents()
    ]
    return steps, counters, incidents


def test_no_acknowledged_step_or_incident_is_lost_or_counted_twice(stopped_daemon, folder):
    victim, chance = stopped_daemon, random.Random(6)
    sizes = (chance.randint(1, 4) for _ in itertools.count())
    acknowledged = [0] * RANKS
    killed_while_open = 0
    for kill in range(3 * KILLS):
        # A slow daemon, as under a sanitizer, needs more and longer lives to reach the incidents.
        if kill >= KILLS and min(acknowledged) >= 150:
            break
        life = chance.uniform(0, 0.08) * 3 ** (kill // KILLS)
        victim.start()
        timer = threading.Timer(life, victim.process.kill)
        timer.start()
        with contextlib.suppress(grpc.RpcError):
            deliver(victim, acknowledged, sizes)
        timer.join()
        victim.stop(signal.SIGKILL)
        if kill % 6 == 0:  # Also in the middle of its recovery.
            victim.launch()
            time.sleep(chance.uniform(0, 0.05))
            victim.stop(signal.SIGKILL)

        closed = min(acknowledged)
        assert [row["step"] for row in victim.steps()][:closed] == list(range(closed))
        incidents = victim.incidents()
        # The spikes are one series.
        onsets = [number for number in range(closed) if number == 60 or number % 150 == 100]
        assert [each["first_step"] for each in incidents][: len(onsets)] == onsets
        killed_while_open += any(each["open"] for each in incidents)

    end = max(acknowledged) + 20
    deliver(victim.start(), acknowledged, sizes, end)
    with Daemon(folder / "control") as control:
        deliver(control, [0] * RANKS, itertools.repeat(50), end)
        assert contents(victim) == contents(control)
        assert {each["kind"] for each in control.incidents()} == {"grad_spike", "overflow"}
    assert victim.metric("steps_total") == end
    assert killed_while_open > 0
