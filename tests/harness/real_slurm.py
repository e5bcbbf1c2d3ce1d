"""A real Slurm of two nodes, and SeaweedFS's S3, in a network namespace of the test's own."""

import contextlib
import json
import os
import platform
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from harness import ROOT, eventually, run

SLURM = ROOT / ".venv/slurm"
LIBRARIES = SLURM / f"usr/lib/{platform.machine()}-linux-gnu"
NODES = ("n0", "n1")
KILL_WAIT = 8

needs_slurm = pytest.mark.skipif(
    os.geteuid() != 0 or not (SLURM / "usr/sbin/slurmctld").exists(),
    reason="needs root, and the Slurm that `make test-cluster` unpacks",
)

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
PluginDir={libraries}/slurm-wlm
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
TaskProlog={folder}/prolog
MpiDefault=none
MailProg=/bin/true
SelectType=select/linear
SchedulerParameters=sched_interval=1,batch_sched_delay=0,bf_interval=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait={kill_wait}
SlurmdTimeout=10
ReturnToService=2
NodeName=n0 NodeHostname={host} NodeAddr=127.0.0.1 Port=6820 CPUs=32
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port=6821 CPUs=32
PartitionName=low Nodes=ALL Default=YES PriorityTier=1
PartitionName=high Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""

# Each start of a job finds its node's disk empty.
PROLOG = """#!/bin/sh
rm -rf {folder}/disk-$SLURMD_NODENAME
echo export XDG_STATE_HOME={folder}/disk-$SLURMD_NODENAME
echo export GRADWATCH_HOST=$SLURMD_NODENAME
"""


class Namespace:
    """Its servers are in a process namespace too, so nothing that they start outlives it."""

    def __init__(self, folder):
        self.folder, self._servers = folder, []
        command = ["unshare", "--net", "--pid", "--mount-proc", "--fork", "--kill-child"]
        self._holder = subprocess.Popen([*command, "sh", "-c", "sleep 3000 & wait"])
        children = Path(f"/proc/{self._holder.pid}/task/{self._holder.pid}/children")
        first = eventually(children.read_text).strip()
        eventually(lambda: Path(f"/proc/{first}/comm").read_text() == "sh\n")
        self.prefix = ["nsenter", "--target", first, "--net", "--pid", "--mount", f"--wd={folder}"]
        self.run("sh", "-c", "ip link set lo up && ip address add 127.0.0.2/8 dev lo")

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for process in (self._holder, *self._servers):
            process.kill()
            process.wait()

    def run(self, *command):
        return run(*self.prefix, *command)

    def succeeds(self, *command):
        return subprocess.run([*self.prefix, *command], capture_output=True).returncode == 0

    def start(self, name, *command):
        with (self.folder / f"{name}.log").open("a") as log:
            self._servers.append(subprocess.Popen([*self.prefix, *command], stdout=log, stderr=log))
        return self._servers[-1]

    def kill(self, is_chosen):
        """Kills, as a power cut would, the processes in here for which `is_chosen(pid)` holds."""
        own = os.readlink(f"/proc/{self.prefix[2]}/ns/pid")
        chosen = []
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with contextlib.suppress(OSError):
                if os.readlink(f"/proc/{pid}/ns/pid") == own and is_chosen(pid):
                    chosen.append(int(pid))
        assert chosen
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for pid in chosen:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)


def _words_of(pid, file):
    return Path(f"/proc/{pid}/{file}").read_bytes().split(b"\0")


def _is_on(node, pid):
    """Whether it is the node's slurmd or slurmstepd, or descends from one."""
    for each in filter(Path.exists, Path(f"/proc/{pid}/fd").iterdir()):
        if os.readlink(each).endswith(f"/slurmd-{node}.log"):
            return True
    parent = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1]
    return parent != "0" and _is_on(node, parent)


class Slurm:
    def __init__(self, namespace, monkeypatch):
        self.namespace, self.run, folder = namespace, namespace.run, namespace.folder
        monkeypatch.setenv("PATH", f"{SLURM}/usr/bin:{SLURM}/usr/sbin", prepend=":")
        monkeypatch.setenv("LD_LIBRARY_PATH", f"{LIBRARIES}:{LIBRARIES}/slurm-wlm")
        monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
        host = socket.gethostname().split(".")[0]
        config = CONFIG.format(host=host, folder=folder, libraries=LIBRARIES, kill_wait=KILL_WAIT)
        (folder / "slurm.conf").write_text(config + f"SlurmdLogFile={folder}/slurmd-%n.log\n")
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # It only skips a probe.
        (folder / "prolog").write_text(PROLOG.format(folder=folder))
        (folder / "prolog").chmod(0o755)
        (folder / "munge.key").write_bytes(os.urandom(64))
        (folder / "munge.key").chmod(0o600)
        files = (f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed"))
        namespace.start(
            "munged", "munged", "-F", "--force", f"--socket={folder}/munge.socket", *files
        )
        eventually((folder / "munge.socket").exists)
        namespace.start("slurmctld", "slurmctld", "-D")
        for node in NODES:
            self.start_node(node)
        eventually(lambda: self.run("sinfo", "-h", "-p", "low", "-o", "%D %t") == "2 idle\n", 60)

    def start_node(self, node):
        stepd = SLURM / "usr/sbin/slurmstepd"
        self.namespace.start(f"slurmd-{node}", "slurmd", "-D", "-c", "-N", node, "-d", stepd)

    def lose_node(self, node):
        self.namespace.kill(lambda pid: _is_on(node, pid))

    def submit(self, *arguments):
        return self.run("sbatch", "--parsable", "--nodes=2", *arguments).strip()

    def job(self, number):
        words = self.run("scontrol", "--oneliner", "show", "job", number).split()
        return dict(word.split("=", 1) for word in words if "=" in word)


class SeaweedFS:
    """It checks each request's signature."""

    def __init__(self, namespace, monkeypatch):
        self.namespace, self.folder = namespace, namespace.folder / "seaweedfs"
        self.folder.mkdir()
        key, secret = "the-test", os.urandom(20).hex()
        user = {"credentials": [{"accessKey": key, "secretKey": secret}], "actions": ["Admin"]}
        (self.folder / "s3.json").write_text(json.dumps({"identities": [{"name": key, **user}]}))
        self._curl = [
            "curl",
            "--fail",
            "--aws-sigv4",
            "aws:amz:us-east-1:s3",
            "-u",
            f"{key}:{secret}",
        ]
        self._curl += ["--noproxy", "*", "-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD"]
        self.url = "http://127.0.0.1:8333"
        monkeypatch.setenv("AWS_ENDPOINT_URL", self.url)
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", key)
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", secret)
        self.start()

    def start(self):
        flags = [
            "-ip=127.0.0.1",
            f"-dir={self.folder}",
            "-master.volumeSizeLimitMB=64",
            "-volume.max=64",
        ]
        flags += ["-master.telemetry=false", "-s3", f"-s3.config={self.folder}/s3.json"]
        self.namespace.start("weed", shutil.which("weed"), "server", *flags)

        def takes_objects():
            self.namespace.succeeds(*self._curl, "-X", "PUT", f"{self.url}/runs")
            return self.namespace.succeeds(
                *self._curl, "-X", "PUT", "-d", "1", f"{self.url}/runs/up"
            )

        eventually(takes_objects, 120)

    def kill(self):
        self.namespace.kill(lambda pid: _words_of(pid, "cmdline")[0].endswith(b"/weed"))
