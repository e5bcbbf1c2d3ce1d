"""Finds what keeps the optimizers from moving a weight, and whether they are rivals."""

from torch.optim import Optimizer

from gradwatch._core import SHED, Kind
from gradwatch._torch import private
from gradwatch._torch.model import devices
from gradwatch._torch.model.tensors import parameters_of
from gradwatch._torch.model.updates import rate_of
from gradwatch._torch.readers.reader import Reader

_REVIEW_EVERY = 10
# In an optimizer's state, these hold what a 16-bit weight cannot.
_REMAINDERS = ("master", "kahan", "compensation", "shift")


class Obstacles(Reader):
    what = "the optimizers' groups"

    def start(self) -> None:
        self._steps = -1
        self._busy: set[int] = set()  # The ids of those that have stepped since the last review.
        # Those that stepped after each of the last backward passes. Networks that are trained in
        # turn, as in a GAN, alternate. Optimizers that share a loss do not.
        self._rounds: list[set[int]] = [set(), set(), set()]
        self._versions: dict[int, int] = {}  # Of the weights that no optimizer held, by id.

    def place(self) -> None:
        ids = (
            (self.rank.id_of(Kind.grad, each.name, where), each) for each, where in self.job.placed
        )
        self._trained = [(i, each.parameter) for i, each in ids if each.parameter.requires_grad]

    def begin_step(self) -> None:
        self._steps += 1

    def before_backward(self) -> None:
        first, second, last = self._rounds
        if last and last == second:
            last.clear()
        elif last:
            self.job.has_rival |= last == first and last.isdisjoint(second)
            self._rounds = [second, last, set()]

    def after_update(self, optimizer: Optimizer) -> None:
        self._busy.add(id(optimizer))
        if private.graph_task_id() == -1:
            self._rounds[-1].add(id(optimizer))

    def after_vote(self, tally: object) -> None:
        job = self.job
        if self._steps == 0 or self._steps % _REVIEW_EVERY or not job.placed or devices.capturing():
            return
        ours, busy, self._busy = job.optimizers(), self._busy, set()
        job.has_rival |= bool(ours) and any(
            id(each) in busy and each not in ours and parameters_of(each)
            for each in job.updates.seen
        )
        holders, idle = _holders(ours), job.updates.all_rates_zero()
        unheld: dict[int, int] = {}
        zero_rate, indirect = [], []
        for grad_id, parameter in self._trained:
            if grad_id == SHED:
                continue
            if id(parameter) not in job.masters:
                indirect.append(grad_id)
                zero_rate += [grad_id] if idle else []
            elif (holder := holders.get(id(parameter))) is None:
                unheld[grad_id] = private.version(parameter)
            else:
                zero_rate += [] if holder[0] else [grad_id]
                indirect += [grad_id] if holder[1] else []
        if len(unheld) == len(self._trained):  # The loop keeps master copies, or updates by hand.
            job.obstacles = [], [], list(unheld)
        else:
            versions, self._versions = self._versions, unheld
            no_optimizer = [i for i, version in unheld.items() if versions.get(i) == version]
            job.obstacles = no_optimizer, zero_rate, indirect


def _holders(optimizers: list[Optimizer]) -> dict[int, tuple[bool, bool]]:
    """By a parameter's id: whether its rate may be above zero, and whether it has a master."""
    entries = []
    for optimizer in optimizers:
        keys = " ".join(map(str, next(iter(optimizer.state.values()), ())))
        has_master = any(word in keys for word in _REMAINDERS) or bool(
            getattr(optimizer, "master_weights", False)
        )
        entries += [((rate_of(g) != 0, has_master), g["params"]) for g in optimizer.param_groups]
    entries.sort(key=lambda each: each[0])
    return {id(parameter): entry for entry, parameters in entries for parameter in parameters}
