"""Follows non-finite values from operator to operator, to find the one that began the trouble.

Many such values are harmless: a mask of -inf, or an overflow that is clamped. So each one carries
the blame of the operator that made it, and only blame that reaches a gradient or the loss counts.
"""

import dataclasses
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_LIBRARIES = tuple(
    str(each) + "/" for each in (Path(torch.__file__).parent, Path(__file__).parent.parent)
)
# They put a given number in place, so an infinity from them is meant.
_FILLS = ("full", "fill", "where", "scalar_tensor", "pad", "scatter", "lift_fresh")
# They do not read what their first argument held.
_OVERWRITES = ("copy_", "fill_", "zero_", "_foreach_copy_", "_foreach_zero_")


@dataclasses.dataclass(frozen=True, order=True)
class Blame:
    order: int
    operator: str
    only_read: bool  # No operator made the value: it was in the data, a weight or a buffer.
    module: str
    source: str


def _floating(values: object) -> Iterator[Tensor]:
    for value in tree_leaves(values):
        if (
            isinstance(value, Tensor)
            and value.dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)
            and value.layout is torch.strided
            and not (value.is_meta or value.is_nested)
            and value.untyped_storage().nbytes() > 0
        ):
            yield value


def _is_bad(tensor: Tensor) -> bool:
    return not tensor.isfinite().all()


def _may_be_mask(tensor: Tensor) -> bool:
    return bool((tensor < math.inf).all())


class Tracer(TorchDispatchMode):
    """`names` has each module's name, by its id. It waits for the device at every operator."""

    def __init__(self, names: dict[int, str]) -> None:
        super().__init__()
        self._names = names
        self._count = 0
        self._blames: dict[StorageWeakRef, Blame | None] = {}  # None for a mask.
        self._places: dict[int, tuple[str, str]] = {}  # By the number of the autograd node.
        self._arrived: list[Blame] = []

    def verdict(self, loss: object) -> Blame | None:
        self._arrive(list(_floating(loss)))
        return min(self._arrived, default=None)

    def _arrive(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            blame = self._blames.get(StorageWeakRef(tensor.untyped_storage()))
            if blame is not None and _is_bad(tensor):
                self._arrived.append(blame)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(each.__torch_dispatch__ is not Tensor.__torch_dispatch__ for each in types):
            return NotImplemented  # A DTensor comes back as its local tensor.
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        node = torch._C._current_autograd_node()
        if node is not None and node.name().endswith("AccumulateGrad"):
            self._arrive(list(_floating(args)))
        if torch.is_grad_enabled() or node is None:
            # Autograd has just made this operator's node, if it has one.
            number = torch.autograd._get_sequence_nr() - 1
            if number not in self._places:
                self._places[number] = self._place()
        is_view = func.is_view and name != "lift_fresh"
        if is_view or "empty" in name or "c10d" in func.namespace or name in ("set_", "resize_"):
            return func(*args, **kwargs)

        self._count += 1
        read = args[1:] if name in _OVERWRITES else args
        inputs = _floating((read, [value for key, value in kwargs.items() if key != "out"]))
        bad = (
            []
            if name == "lift_fresh"
            else [(each, _may_be_mask(each)) for each in inputs if _is_bad(each)]
        )
        output = func(*args, **kwargs)
        for tensor in _floating(args[:1] if output is None else output):
            if _is_bad(tensor):
                blame = self._blame(name, node, bad, tensor)
                self._blames[StorageWeakRef(tensor.untyped_storage())] = blame
        return output

    def _blame(
        self, name: str, node: Any, bad: list[tuple[Tensor, bool]], output: Tensor
    ) -> Blame | None:
        known: list[tuple[bool, Blame]] = []
        unexplained = masked = False
        for tensor, may_be_mask in bad:
            key = StorageWeakRef(tensor.untyped_storage())
            if (blame := self._blames.get(key)) is not None:
                known.append((may_be_mask, blame))
            elif may_be_mask or key in self._blames:
                masked = True
            else:
                unexplained = True
        if known and not (unexplained and min(known)[0]):
            return min(known)[1]
        is_meant = any(word in name for word in _FILLS) or (masked and _may_be_mask(output))
        if is_meant and not unexplained and not output.isnan().any():
            return None
        module, source = self._place()
        operator = f"aten.{name}"
        if node is not None and not source:
            operator = node.name()
            module, source = self._places.get(node._sequence_nr(), ("", ""))
        return Blame(self._count, operator, unexplained, module, source)

    def _place(self) -> tuple[str, str]:
        """The user's innermost module and line. In a backward pass, only those inside it."""
        module = source = ""
        frame: FrameType | None = sys._getframe()
        while frame is not None and not (module and source):
            code = frame.f_code
            if not code.co_filename.startswith(_LIBRARIES):
                source = source or f"{code.co_filename}:{frame.f_lineno}"
            elif code.co_name == "_call_impl":
                module = module or self._names.get(id(frame.f_locals.get("self")), "")
            elif code.co_name == "_engine_run_backward":
                break
            frame = frame.f_back
        return module, source
