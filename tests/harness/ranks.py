"""Runs a function on real PyTorch ranks: processes joined by gloo on loopback."""

import atexit
import datetime
import gc
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

# Ranks are forked from a server that has imported these, which saves seconds for each.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch", "torch._dynamo", "gradwatch", "pytest"])


def _main(function, arguments, rank, size, folder, environment):
    os.environ.clear()
    os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    os.dup2(os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    torch.set_num_threads(1)
    try:
        dist.init_process_group(
            "gloo",
            init_method=f"file://{folder}/store",
            rank=rank,
            world_size=size,
            timeout=datetime.timedelta(seconds=120),
        )
        result = function(rank, *arguments)
        gc.collect()  # Closes a Watch that is left, as exit would.
        torch.save(result, folder / f"{rank}.result")
    except BaseException:
        traceback.print_exc()
        atexit._run_exitfuncs()  # As a script that ends in an exception would.
        sys.stderr.flush()
        os._exit(1)


class Ranks:
    """`function(rank, *arguments)`, running on `size` ranks."""

    def __init__(self, function, size, *arguments):
        self._folder = tempfile.TemporaryDirectory()
        self.folder = Path(self._folder.name)
        self.processes = [
            _context.Process(
                target=_main, args=(function, arguments, rank, size, self.folder, dict(os.environ))
            )
            for rank in range(size)
        ]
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

    def results(self, timeout=240):
        deadline = time.monotonic() + timeout
        while any(process.is_alive() for process in self.processes):
            if time.monotonic() > deadline or any(process.exitcode for process in self.processes):
                break
            time.sleep(0.01)
        ranks = range(len(self.processes))
        codes = [process.exitcode for process in self.processes]
        assert set(codes) == {0}, "\n".join([f"exit codes {codes}", *map(self.log, ranks)])
        return [torch.load(self.folder / f"{rank}.result", weights_only=False) for rank in ranks]


def run_ranks(function, size, *arguments):
    """The ranks' results. gradwatch must have had nothing to complain of."""
    with Ranks(function, size, *arguments) as ranks:
        results = ranks.results()
        assert [line for rank in range(size) for line in ranks.messages(rank)] == []
        return results
