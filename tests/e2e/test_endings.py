"""The verdict is "finished" only if the job was."""

import os
import resource
import signal
import subprocess
import sys
import textwrap
import time

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

import gradwatch
from harness import eventually, wire
from harness.daemon import BINARY, Daemon
from harness.daemon import gradwatch as command
from harness.models import Model, batch, loss_of, train
from harness.ranks import Ranks

SCRIPT = """
import os, signal, sys, time, torch, gradwatch
model = torch.nn.Linear(2, 2)
def main():
    watch = gradwatch.Watch(model)
    for step in range(5):
        model(torch.ones(2)).sum().backward()
        watch.step(step=step)
{}
{}
"""
HYDRA = "try:\n    main()\nexcept Exception:\n    sys.exit(1)"
IN_A_THREAD = "import threading; t = threading.Thread(target=main); t.start(); t.join(); exit(1)"


def script(ending, call="main()"):
    return [sys.executable, "-c", SCRIPT.format(textwrap.indent(ending, "    "), call)]


def summary(daemon):
    kinds = [(each["severity"], each["kind"]) for each in daemon.incidents()]
    return daemon.steps()[-1]["verdict"], kinds


@pytest.mark.parametrize(
    ("ending", "call", "said"),
    [
        ("raise KeyError('a key')", "main()", "KeyError: 'a key'"),
        ("raise OSError('first\\nsecond')", HYDRA, "exited with status 1"),
        ("sys.exit(3)", "main()", "exited with status 3"),
        ("raise KeyError('a key')", IN_A_THREAD, "KeyError: 'a key'"),
    ],
)
def test_a_script_that_never_closes_its_watch_and_fails(daemon, ending, call, said):
    assert subprocess.run(script(ending, call), capture_output=True).returncode > 0
    (crash,) = daemon.incidents()
    assert (crash["first_step"], crash["last_clean_step"], crash["origin"]["rank"]) == (5, 4, 0)
    assert said in crash["message"]
    assert summary(daemon) == ("crashed", [("critical", "crash")])
    assert daemon.metric("verdict", verdict="crashed") == 1


@pytest.mark.parametrize(
    ("error", "verdict"),
    [
        (KeyboardInterrupt(), "interrupted"),
        (SystemExit(0), "finished"),
        (SystemExit(143), "interrupted"),
        (SystemExit(2), "crashed"),
        (ValueError(), "crashed"),
    ],
)
def test_closing_while_an_exception_passes(daemon, error, verdict):
    model, exit_before = Model(), sys.exit
    watch = gradwatch.Watch(model)
    with pytest.raises(type(error)):
        try:
            watch.step(1.0)
            raise error
        finally:
            watch.close()
    assert sys.exit is exit_before
    daemon.stop()
    assert summary(daemon) == (verdict, [("critical", "crash")] * (verdict == "crashed"))


def test_an_exception_that_training_survived_is_no_crash(daemon):
    try:
        raise MemoryError
    except MemoryError:  # As a retry with a smaller batch.
        watch = gradwatch.Watch(Model())
        watch.step(1.0)
        watch.close()
    assert summary(daemon) == ("finished", [])


def failing(rank, how):
    model = DDP(Model())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with gradwatch.Watch(model, optimizer) as watch:
        train(model, optimizer, watch, 4, rank)
        if rank == 1 and how == "is killed":
            time.sleep(0.5)
            os.kill(os.getpid(), signal.SIGKILL)
        if rank == 1 or how == "both raise":
            time.sleep(0.3 * (1 - rank))
            raise torch.OutOfMemoryError(f"on rank {rank}")
        time.sleep(100 if how == "peer is stopped" else 0)
        train(model, optimizer, watch, range(4, 8), rank)


@pytest.mark.parametrize("how", ["peer fails", "peer is stopped", "both raise", "is killed"])
def test_the_first_rank_to_fail_is_named_and_no_other(daemon, how):
    with Ranks(failing, 2, how) as ranks:
        for process in ranks.processes[how == "peer is stopped" :]:
            process.join(100)
    eventually(daemon.incidents)
    daemon.stop()  # It waits for ranks that have just gone.
    (incident,) = daemon.incidents()
    assert incident["kind"] == ("rank_lost" if how == "is killed" else "crash")
    assert (incident["severity"], incident["origin"]["ranks"]) == ("critical", [1])
    assert how == "is killed" or "OutOfMemoryError: on rank 1" in incident["message"]


def test_another_nodes_ranks_are_not_blamed_for_being_stopped(folder):
    steps = [wire.step(n, 2) for n in range(3)]
    crash = {"error": b"ValueError: bad", "time": time.time(), "sequence": 3}
    for rank, goodbye in ((1, {"crash": crash}), (0, None)):
        with Daemon(folder / f"node{rank}") as node:
            with wire.Stream(node.address) as stream:
                stream.send(hello=wire.hello(rank, 2, local_ranks=1), steps=steps, goodbye=goodbye)
            eventually(node.incidents)
    said = command("incidents", "--data", folder / "node0/data", "--data", folder / "node1/data")
    assert "crash" in said.stdout and "rank_lost" not in said.stdout


def under_run(daemon, *words, **options):
    return subprocess.Popen(
        [BINARY, "run", "--data", daemon.data, "--http", "127.0.0.1:0", "--", *words],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **options,
    )


@pytest.mark.parametrize(
    ("ending", "status", "kinds", "said"),
    [
        ("watch.close(); os._exit(7)", 7, ["crash"], "exited with status 7"),
        ("time.sleep(1); os.kill(os.getpid(), 9)", 137, ["rank_lost", "crash"], "signal 9"),
    ],
)
def test_run_knows_that_its_command_failed(stopped_daemon, ending, status, kinds, said):
    run = under_run(stopped_daemon, *script(ending))
    log = run.communicate()[1]
    assert run.returncode == status and said in log and "preempt" not in log
    assert summary(stopped_daemon) == ("crashed", [("critical", kind) for kind in kinds])


def test_a_job_that_run_was_told_to_stop_has_not_crashed(stopped_daemon):
    run = under_run(stopped_daemon, *script("time.sleep(1); print(flush=True); time.sleep(100)"))
    run.stdout.readline()
    run.terminate()
    run.communicate()
    assert summary(stopped_daemon) == ("interrupted", [])


def test_run_outlives_its_command_when_the_daemon_aborts(stopped_daemon):
    run = under_run(
        stopped_daemon,
        *("sh", "-c", "trap 'exit 5' TERM; sleep 0.2; echo; while :; do sleep 0.05; done"),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_CORE, (0, 0)),
    )
    run.stdout.readline()
    run.send_signal(signal.SIGABRT)
    eventually(lambda: "The command goes on" in run.stderr.readline())
    run.terminate()
    assert run.wait(30) == 5


def leaving_out_a_step(rank):
    model = DDP(Model())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with gradwatch.Watch(model, optimizer) as watch:
        train(model, optimizer, watch, 3, rank)
        dist.group.WORLD._get_backend(torch.device("cpu"))._set_default_timeout(
            dist.distributed_c10d.timedelta(seconds=5)
        )
        for step in range(3, 6):
            loss_of(model, batch(step, rank)).backward()
            if (rank, step) != (1, 3):
                watch.step(step=step)


def test_a_stall_that_the_job_dies_of_stands_and_names_its_cause(stopped_daemon):
    stopped_daemon.flags = ("--stall-after", "1.5s")
    daemon = stopped_daemon.start()
    with Ranks(leaving_out_a_step, 2) as ranks:
        for process in ranks.processes:
            process.join(100)
    stall = [each for each in daemon.incidents() if each["kind"] == "stall"][-1]
    assert stall["open"] and stall["origin"]["ranks"] == [1]
    assert "without calling watch.step" in stall["message"]
    assert daemon.steps()[-1]["verdict"] == "crashed"


def test_no_progress_while_paused_is_no_stall(stopped_daemon):
    stopped_daemon.flags = ("--stall-after", "1.5s")
    daemon = stopped_daemon.start()
    with gradwatch.Watch(Model()) as watch:
        watch.step(1.0)
        with watch.paused():
            with watch.paused():
                pass
            time.sleep(3)
        assert daemon.incidents() == []
        (stall,) = eventually(daemon.incidents)
    assert "watch.paused()" in stall["message"]


ELASTIC = """
import os, time, torch, torch.distributed as dist, gradwatch
restarts = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
dist.distributed_c10d._world.group_count = restarts  # Or Gloo itself may read an old address.
dist.init_process_group("gloo")
if restarts == 0 and dist.get_rank() == {}:
    time.sleep(1)
    os._exit(1)
with gradwatch.Watch(torch.nn.Linear(2, 2), timeout=20) as watch:
    watch.step(1.0)
"""


@pytest.mark.parametrize("dying", [0, 1])
def test_an_elastic_restart_after_a_rank_died_before_its_watch(daemon, folder, dying):
    (folder / "job.py").write_text(ELASTIC.format(dying))
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    flags = ["--local-addr=127.0.0.1", "--max-restarts=1"]
    done = subprocess.run([*launch, *flags, folder / "job.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert summary(daemon) == ("finished", [])


def test_collection_that_stops_is_a_warning_and_never_finished(daemon):
    model = Model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with gradwatch.Watch(model, optimizer) as watch:
        train(model, optimizer, watch, 3)
        watch._session.readers.fail(MemoryError("planted"))
        train(model, optimizer, watch, range(3, 6))
    assert summary(daemon) == ("unwatched", [("warning", "unwatched")])
    assert "MemoryError: planted" in daemon.incidents()[0]["message"]
