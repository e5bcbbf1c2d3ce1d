"""A mock of Slurm with proctrack/cgroup, on one machine. As a program, it is one of its commands.

As in Slurm, a signal reaches only the batch shell or the tasks, and none of their children; srun
inherits sbatch's --export but not its --cpus-per-task; and srun answers TERM by killing its tasks.
"""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path


def _signal_tasks(folder, number):
    for pid in (Path(folder) / "tasks").read_text().split():
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(pid), number)


class Job:
    """What sbatch starts. On leaving, its process group is killed."""

    def __init__(self, folder, script, *arguments, nodes=1, export="ALL", number=7):
        self.folder, self.log = folder, folder / "job.log"
        (folder / "bin").mkdir(exist_ok=True)
        for name in ("srun", "scancel", "scontrol"):
            program = folder / "bin" / name
            program.write_text(f'#!/bin/sh\nexec {sys.executable} -I {__file__} {name} "$@"\n')
            program.chmod(0o755)
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        cpus = re.search(r"^#SBATCH --cpus-per-task=(\d+)", script.read_text(), re.MULTILINE)
        environment = {
            **os.environ,
            "PATH": f"{folder}/bin:{os.environ['PATH']}",
            "MASTER_PORT": str(port),
            "SLURM_JOB_ID": str(number),
            "SLURM_JOB_NAME": "train",
            "SLURM_JOB_NODELIST": "mock",
            "SLURM_NNODES": str(nodes),
            "SLURM_EXPORT_ENV": export,
            "SLURM_SUBMIT_DIR": str(folder),
            **({"SLURM_CPUS_PER_TASK": cpus[1]} if cpus else {}),
        }
        with self.log.open("w") as log:
            self.shell = subprocess.Popen(
                ["bash", script, *arguments],
                cwd=folder,
                env=environment,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.shell.pid, signal.SIGKILL)
        self.shell.wait()

    def signal(self, number, *, batch, tasks):
        if tasks:
            _signal_tasks(self.folder, number)
        if batch:
            self.shell.send_signal(number)


def _srun(*arguments):
    options = {"--export": os.environ["SLURM_EXPORT_ENV"], "--cpus-per-task": "1"}
    while arguments[0].startswith("--"):
        options.update([arguments[0].split("=")])
        arguments = arguments[1:]
    kept = "" if options["--export"] == "ALL" else "SLURM_"
    environment = {name: value for name, value in os.environ.items() if name.startswith(kept)}
    environment["SLURM_CPUS_PER_TASK"] = options["--cpus-per-task"]
    tasks = [
        subprocess.Popen(
            arguments, env={**environment, "SLURM_NODEID": str(n), "SLURMD_NODENAME": f"node{n}"}
        )
        for n in range(int(os.environ["SLURM_NNODES"]))
    ]
    folder = os.environ["SLURM_SUBMIT_DIR"]
    (Path(folder) / "tasks").write_text(" ".join(str(task.pid) for task in tasks))
    for got, sent in ((signal.SIGTERM, signal.SIGKILL), (signal.SIGUSR1, signal.SIGUSR1)):
        signal.signal(got, lambda *_, sent=sent: _signal_tasks(folder, sent))
    return max(status if (status := task.wait()) >= 0 else 128 - status for task in tasks)


def _scancel(option, job):
    assert job == os.environ["SLURM_JOB_ID"]
    number = signal.Signals["SIG" + option.removeprefix("--signal=")]
    _signal_tasks(os.environ["SLURM_SUBMIT_DIR"], number)


def _scontrol(*arguments):
    if arguments[0] == "requeue":
        print("scontrol", *arguments)
        return
    assert arguments == ("show", "hostnames", "mock")
    print("127.0.0.1")


if __name__ == "__main__":
    sys.exit(
        {"srun": _srun, "scancel": _scancel, "scontrol": _scontrol}[sys.argv[1]](*sys.argv[2:])
    )
