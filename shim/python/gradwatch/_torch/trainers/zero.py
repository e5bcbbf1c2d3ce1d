"""Where DeepSpeed's ZeRO stages 1 and 2 keep this rank's part of each parameter."""

import bisect
import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

from torch import Tensor


class _Partition:
    """Stages 1 and 2 flatten each group of parameters, and give each rank a run of the result."""

    def __init__(self, optimizer: Any, group: int) -> None:
        self._optimizer = optimizer
        self._group = group
        self._starts: list[int] = []  # Of the tensors that hold the gradient, padding among them.

    def gradient(self, start: int, length: int) -> Tensor | None:
        if self._optimizer.cpu_offload:
            whole = self.master().grad
            return None if whole is None else whole.narrow(0, start, length)
        # Looked up each time, since older releases replace this table when they skip a step.
        tensors = self._optimizer.averaged_gradients.get(self._group)
        if tensors is None:
            return None
        if len(self._starts) != len(tensors) + 1:
            self._starts = [0, *itertools.accumulate(tensor.numel() for tensor in tensors)]
        index = bisect.bisect_right(self._starts, start) - 1
        gradient: Tensor = tensors[index].flatten().narrow(0, start - self._starts[index], length)
        return gradient

    def master(self) -> Tensor:
        master: Tensor = self._optimizer.single_partition_of_fp32_groups[self._group]
        return master

    def state(self, start: int, length: int) -> dict[str, Tensor]:
        master = self.master()
        return {
            key: value.narrow(0, start, length)
            for key, value in self._optimizer.optimizer.state.get(master, {}).items()
            if isinstance(value, Tensor) and value.shape == master.shape
        }


@dataclasses.dataclass(frozen=True)
class Fragment:
    """What a partition holds of one parameter, which may be nothing."""

    parameter: Tensor
    partition: _Partition
    in_parameter: int
    in_partition: int
    length: int

    def value(self) -> Tensor:
        return self.parameter.detach().flatten()[self.in_parameter :][: self.length]

    def grad(self) -> Tensor | None:
        if self.length == 0:
            return self.value()
        return self.partition.gradient(self.in_partition, self.length)

    def master(self) -> tuple[Tensor, slice]:
        return self.partition.master(), slice(self.in_partition, self.in_partition + self.length)

    def state(self) -> dict[str, Tensor]:
        return self.partition.state(self.in_partition, self.length) if self.length else {}


def fragments_of(optimizer: Any, rank: int) -> Iterator[tuple[int, Fragment]]:
    """By the parameter's id. DeepSpeed's own `_hp_mapping` ignores `round_robin_gradients`."""
    padded = getattr(optimizer, "round_robin_bit16_offsets", None)
    for group, parameters in enumerate(optimizer.round_robin_bit16_groups):
        partition, size = _Partition(optimizer, group), int(optimizer.partition_size[group])
        packed = itertools.accumulate((each.numel() for each in parameters), initial=0)
        for parameter, offset in zip(parameters, padded[group] if padded else packed, strict=False):
            offset -= rank * size
            start, end = max(offset, 0), min(offset + parameter.numel(), size)
            length = max(end - start, 0)
            yield id(parameter), Fragment(parameter, partition, start - offset, start, length)
