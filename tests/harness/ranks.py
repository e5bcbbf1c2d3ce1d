"""Runs a function on real PyTorch ranks: processes joined on loopback, by gloo or NCCL."""

import atexit
import datetime
import faulthandler
import functools
import gc
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

_context = multiprocessing.get_context("forkserver")

needs_fsdp2 = pytest.mark.skipif(
    torch.__version__ < "2.7.0", reason="this PyTorch's FSDP2 does not run on a CPU"
)


def join(backend, rank, size, folder):
    """Makes the default group. With NCCL it also takes a GPU, which it shares if it must."""
    if backend == "nccl":
        os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_NET="Socket")
        if torch.cuda.device_count() < size:
            # NCCL refuses two ranks on one GPU, unless it takes them to be on different hosts.
            os.environ["NCCL_HOSTID"] = f"host-of-rank-{rank}"
        torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group(
        backend,
        init_method=f"file://{folder}/store",
        rank=rank,
        world_size=size,
        timeout=datetime.timedelta(seconds=120),
    )


def _main(function, arguments, backend, rank, size, folder, environment):
    os.environ.clear()
    os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    os.dup2(os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    faulthandler.register(signal.SIGUSR1, 2)
    torch.set_num_threads(1)
    try:
        join(backend, rank, size, folder)
        result = function(rank, *arguments)
        gc.collect()  # Closes a Watch that is left, as exit would.
        torch.save(result, folder / f"{rank}.result")
    except BaseException:  # noqa: BLE001
        traceback.print_exc()
        atexit._run_exitfuncs()  # As a script that ends in an exception would.
        sys.stderr.flush()
        os._exit(1)


@functools.cache
def _server(*frameworks):
    """Ranks are forked from a server that has imported what they need, which saves seconds."""
    server = forkserver.ForkServer()
    server.set_forkserver_preload(["torch", "torch._dynamo", "gradwatch", "pytest", *frameworks])
    return server


class Ranks:
    """`function(rank, *arguments)`, running on `size` ranks.

    The function's module may list, as PRELOAD, what takes long to import.
    """

    def __init__(self, function, size, *arguments, backend="gloo"):
        self._folder = tempfile.TemporaryDirectory()
        self.folder = Path(self._folder.name)
        self.processes = [
            _context.Process(
                target=_main,
                args=(function, arguments, backend, rank, size, self.folder, dict(os.environ)),
            )
            for rank in range(size)
        ]
        server = _server(*getattr(sys.modules[function.__module__], "PRELOAD", ()))
        with mock.patch.object(forkserver, "connect_to_new_process", server.connect_to_new_process):
            for process in self.processes:
                process.start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for process in self.processes:
            process.kill()
            process.join()
        self._folder.cleanup()

    def log(self, rank):
        return (self.folder / f"{rank}.log").read_text()

    def messages(self, rank):
        return [line for line in self.log(rank).splitlines() if line.startswith("gradwatch:")]

    def _log_stacks(self):
        for process in self.processes:
            if process.is_alive():
                os.kill(process.pid, signal.SIGUSR1)
        time.sleep(1)

    def wait(self):
        for process in self.processes:
            process.join(120)

    def results(self, timeout=240):
        deadline = time.monotonic() + timeout
        while any(process.is_alive() for process in self.processes):
            if time.monotonic() > deadline:
                self._log_stacks()
                break
            if any(process.exitcode for process in self.processes):
                break
            time.sleep(0.01)
        ranks = range(len(self.processes))
        codes = [process.exitcode for process in self.processes]
        assert set(codes) == {0}, "\n".join([f"exit codes {codes}", *map(self.log, ranks)])
        return [torch.load(self.folder / f"{rank}.result", weights_only=False) for rank in ranks]


def run_ranks(function, size, *arguments, backend="gloo", timeout=240):
    """The ranks' results. gradwatch must have had nothing to complain of."""
    with Ranks(function, size, *arguments, backend=backend) as ranks:
        results = ranks.results(timeout)
        said = [line for rank in range(size) for line in ranks.messages(rank)]
        # On a busy machine, one rank may be seconds later than another in making its Watch.
        assert [line for line in said if "created a Watch; waiting up to" not in line] == []
        return results
