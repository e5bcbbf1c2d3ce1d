"""Finds what keeps the optimizers from moving a weight."""

from torch.optim import Optimizer

from gradwatch._core import SHED, Kind
from gradwatch._torch import private
from gradwatch._torch.model import devices
from gradwatch._torch.model.updates import rate_of
from gradwatch._torch.readers.reader import Reader

# In an optimizer's state, these hold what a 16-bit weight cannot.
_REMAINDERS = ("master", "kahan", "compensation", "shift")


class Obstacles(Reader):
    what = "the optimizers' groups"

    def start(self) -> None:
        self._versions: dict[int, int] = {}  # Of the weights that no optimizer may hold, by id.

    def place(self) -> None:
        ids = (
            (self.rank.id_of(Kind.grad, each.name, where), each) for each, where in self.job.placed
        )
        self._trained = [(i, each.parameter) for i, each in ids if each.is_trained()]
        self._versions = {i: private.version(parameter) for i, parameter in self._trained}

    def every_tenth_step(self, number: int) -> None:
        job = self.job
        if number == 0 or not job.placed or devices.capturing():
            return
        holders, idle = (
            _holders(job.optimizers(), job.updates.wraps_another),
            job.updates.all_rates_zero(),
        )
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


def _holders(optimizers: list[Optimizer], wraps_another: bool) -> dict[int, tuple[bool, bool]]:
    """By a parameter's id: whether its rate may be above zero, and whether it has a master."""
    entries = []
    for optimizer in optimizers:
        keys = " ".join(map(str, next(iter(optimizer.state.values()), ())))
        kept = (value for key, value in vars(optimizer).items() if "master" in key)
        keeps = (bool(each) for each in kept if isinstance(each, (bool, list, dict)))
        has_master = wraps_another or any(word in keys for word in _REMAINDERS) or any(keeps)
        entries += [((rate_of(g) != 0, has_master), g["params"]) for g in optimizer.param_groups]
    entries.sort(key=lambda each: each[0])
    return {id(parameter): entry for entry, parameters in entries for parameter in parameters}
