"""The audit on a GPU: its false alarms, what it covers there, and what an audited step costs."""

import functools

from scoreboard import Race, Scoreboard

import gpu_timing
from audit_job import Training
from harness.accelerator import DEVICE, sized
from harness.daemon import Daemon

SIZE = sized((768, 6, (4, 1024)), (16, 2, (4, 8)))
ROUNDS, STEPS_IN_A_ROUND = sized((9, 20), (2, 4))


def measure(board: Scoreboard, daemon: Daemon) -> None:
    audited, plain = Training(DEVICE, *SIZE), Training(DEVICE, *SIZE)
    with audited.watch("audited", 1), plain.watch("plain", 0):
        runs = {"audited": audited.run, "plain": plain.run}
        times = Race(
            {name: functools.partial(run, STEPS_IN_A_ROUND) for name, run in runs.items()}, ROUNDS
        )
    steps, share = (ROUNDS + 1) * STEPS_IN_A_ROUND, daemon.metric("audit_coverage") or 0
    alarms = [each for each in daemon.incidents() if each["kind"] == "corruption"]
    board.note(
        "audit: percent added to an audited step", 100 * (times.ratio("audited", "plain") - 1)
    )
    board.note("audit: share of the layers that it covers", share)
    board.holds("audit: some blocks repeat", share > 0)
    board.note(f"audit: false alarms in {steps} steps", len(alarms))
    board.holds("audit: there is no false alarm", not alarms)


if __name__ == "__main__":
    gpu_timing.run([measure])
