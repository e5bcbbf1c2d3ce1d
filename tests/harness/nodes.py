"""A job of several nodes, each a real daemon, whose ranks are streams of the test's own."""

import contextlib
import shutil
import signal

from harness import wire
from harness.daemon import Daemon


class Nodes(contextlib.ExitStack):
    """With `only`, just those nodes are there."""

    def __init__(self, folder, count, *flags, ranks=2, only=None):
        super().__init__()
        folder.mkdir(exist_ok=True)
        self.daemons = [Daemon(folder / f"node-{n}", *flags) for n in only or range(count)]
        self._by_node = dict(zip(only or range(count), self.daemons, strict=True))
        self.ranks, self.size, self.streams, self.steps = ranks, count * ranks, {}, 0

    def __enter__(self):
        for daemon in self.daemons:
            self.enter_context(daemon)
        return self

    def begin(self, tensors=4, **who):
        self.steps, self.rows = 0, wire.summaries(tensors)
        for rank in range(self.size):
            if (node := rank // self.ranks) not in self._by_node:
                continue
            stream = self.streams[rank] = self.enter_context(
                wire.Stream(self._by_node[node].address)
            )
            names = {"owner": b"ada", "host": b"node-%d" % node, **who}
            hello = wire.hello(rank, self.size, local_ranks=self.ranks, **names)
            stream.send(hello=hello, tensors=wire.table(tensors, rank))
        return self

    def step(self, count=1, culprit=None, **values):
        for rank, stream in self.streams.items():
            bad = None if culprit is None else rank == culprit
            numbers = range(self.steps, self.steps + count)
            stream.send(
                steps=[wire.step(n, self.size, self.rows, bad=bad, **values) for n in numbers]
            )
        self.steps += count

    def save(self, path, ranks=(0,)):
        path.write_text(f"the weights after step {self.steps - 1}")
        saved = {"path": bytes(path), "step": self.steps - 1, "sequence": self.steps - 1}
        for rank in ranks:
            self.streams[rank].send(checkpoints=[saved])

    def end(self, **goodbye):
        while self.streams:
            _, stream = self.streams.popitem()
            stream.send(goodbye=goodbye).close()

    def lose(self, node):
        self.daemons[node].stop(signal.SIGKILL)
        for rank in range(node * self.ranks, (node + 1) * self.ranks):
            self.streams.pop(rank).close()

    def vanish(self):
        """Ends the daemons, and deletes their stores."""
        self.close()
        for daemon in self.daemons:
            shutil.rmtree(daemon.data)

    def night(self, checkpoints, culprit, **who):
        """It saves after steps 19 and 39, has a NaN at step 30, and ends."""
        self.begin(**who).step(20)
        self.save(checkpoints / "19")
        self.step(10)
        self.step(culprit=culprit)
        self.step(9, culprit=culprit)
        self.save(checkpoints / "39")
        self.end()
