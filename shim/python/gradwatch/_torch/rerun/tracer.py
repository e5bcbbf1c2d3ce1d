"""Follows non-finite values from operator to operator, to find the one that began the trouble.

Many such values are harmless: a mask of -inf, or an overflow that is clamped. So each one carries
the blame of the operator that made it, and only blame that reaches a gradient or the loss counts.
"""

import dataclasses
import inspect
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from gradwatch._torch import private
from gradwatch._torch.model.tensors import extremes

_LIBRARIES = tuple(
    str(each) + "/" for each in (Path(torch.__file__).parent, Path(__file__).parents[2])
)
_CUSTOM = "a custom kernel"
# These operators put a given number in place, so an infinity from them is meant.
_FILLS = ("full", "fill", "where", "scalar_tensor", "pad", "scatter", "lift_fresh")
# These operators do not read what their first argument held.
_OVERWRITES = ("copy_", "fill_", "zero_", "_foreach_copy_", "_foreach_zero_")


@dataclasses.dataclass(frozen=True, order=True)
class Blame:
    order: int
    operator: str
    only_read: bool  # No operator made the value: it was in the data, a weight or a buffer.
    module: str
    source: str


def _floating(values: object) -> Iterator[Tensor]:
    for value in private.tree_leaves(values):
        if (
            isinstance(value, Tensor)
            and value.dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)
            and value.layout is torch.strided
            and not (value.is_meta or value.is_nested)
            and value.untyped_storage().nbytes() > 0
        ):
            yield value


def _is_bad(tensor: Tensor) -> bool:
    return not all(map(math.isfinite, extremes(tensor)))


def _may_be_mask(tensor: Tensor) -> bool:
    return extremes(tensor)[1] < math.inf


def _key(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


class Tracer:
    """`names` has each module's name, by its id. It waits for the device at every operator."""

    def __init__(self, names: dict[int, str]) -> None:
        self._names = names
        self._count = 0
        self._blames: dict[StorageWeakRef, Blame | None] = {}  # None for a mask.
        self._places: dict[int, tuple[str, str]] = {}  # By the number of the autograd node.
        self._arrived: list[Blame] = []
        self._gradients: set[StorageWeakRef] = set()  # Of those with blame.
        # What `empty` has made, and no operator has written to. Only a custom kernel can have
        # written to it.
        self._blank: dict[StorageWeakRef, Blame] = {}

    def mode(self) -> Any:
        """The context in which it sees every operator."""
        run = self._run

        class Mode(private.DispatchMode):  # type: ignore[misc]
            supports_higher_order_operators = True

            def __torch_dispatch__(
                self, func: Any, types: Any, args: Any = (), kwargs: Any = None
            ) -> Any:
                if any(each.__torch_dispatch__ is not Tensor.__torch_dispatch__ for each in types):
                    return NotImplemented  # A DTensor comes back as its local tensor.
                return run(func, args, kwargs or {})

        return Mode()

    def verdict(self, loss: object) -> Blame | None:
        self._arrive(list(_floating(loss)))
        return min(self._arrived, default=None)

    def _arrive(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            blame = self._blames.get(_key(tensor), self._blank.get(_key(tensor)))
            if blame is not None and _is_bad(tensor):
                self._arrived.append(blame)

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = getattr(func, "overloadpacket", func).__name__  # FlexAttention has no packet.
        node = private.current_node()
        if node is not None and node.name().endswith("AccumulateGrad"):
            self._arrive(list(_floating(args)))
        if torch.is_grad_enabled() or node is None:
            # Autograd has just made this operator's node, if it has one.
            number = private.next_sequence_number() - 1
            if number not in self._places:
                self._places[number] = self._place()
        is_view = getattr(func, "is_view", False) and name != "lift_fresh"
        if is_view or "c10d" in func.namespace or name in ("set_", "resize_"):
            return func(*args, **kwargs)

        self._count += 1
        if "empty" in name:
            output = func(*args, **kwargs)
            blame = self._new_blame(_CUSTOM, node, only_read=False)
            self._blank.update((_key(each), blame) for each in _floating(output))
            return output
        read = () if name == "lift_fresh" else args[1:] if name in _OVERWRITES else args
        inputs = _floating((read, [value for key, value in kwargs.items() if key != "out"]))
        bad = [(each, _may_be_mask(each)) for each in inputs if _is_bad(each)]
        output = func(*args, **kwargs)
        for position, tensor in enumerate(_floating(args[:1] if output is None else output)):
            if _is_bad(tensor):
                # Attention's further outputs serve its backward, and are padded with infinities.
                is_aside = position > 0 and "attention" in name and "backward" not in name
                self._blames[_key(tensor)] = (
                    None if is_aside else self._blame(name, node, bad, tensor)
                )
                if node is not None and not torch.is_grad_enabled():
                    self._gradients.add(_key(tensor))
            self._blank.pop(_key(tensor), None)
        return output

    def _blame(
        self, name: str, node: Any, bad: list[tuple[Tensor, bool]], output: Tensor
    ) -> Blame | None:
        known: list[tuple[bool, bool, Blame]] = []
        unexplained = masked = False
        for tensor, may_be_mask in bad:
            key = _key(tensor)
            if (blame := self._blames.get(key, self._blank.get(key))) is not None:
                # An incoming gradient's blame goes before that of a tensor saved for this operator.
                known.append((may_be_mask, key not in self._gradients, blame))
            elif may_be_mask or key in self._blames:
                masked = True
            else:
                unexplained = True
        if known and not (unexplained and min(known)[0]):
            return min(known)[2]
        is_meant = any(word in name for word in _FILLS) or (masked and _may_be_mask(output))
        if is_meant and not unexplained and not math.isnan(extremes(output)[1]):
            return None
        return self._new_blame(name if "flex" in name else f"aten.{name}", node, unexplained)

    def _new_blame(self, operator: str, node: Any, only_read: bool) -> Blame:
        module, source = self._place()
        if node is not None and not source:
            operator = node.name()
            module, source = self._places.get(private.sequence_number(node), ("", ""))
        return Blame(self._count, operator, only_read, module, source)

    def _place(self) -> tuple[str, str]:
        """The user's innermost module and line. In a backward pass, only those inside it."""
        module = source = ""
        frame = inspect.currentframe()
        while frame is not None and not (module and source):
            code = frame.f_code
            if not code.co_filename.startswith(_LIBRARIES):
                source = source or f"{code.co_filename}:{frame.f_lineno}"
            elif code.co_name == private.MODULE_CALL:
                module = module or self._names.get(id(frame.f_locals.get("self")), "")
            elif code.co_name == private.BACKWARD_CALL:
                break
            frame = frame.f_back
        return module, source
