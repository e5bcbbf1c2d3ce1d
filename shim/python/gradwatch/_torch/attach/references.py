"""Tells whether a script has dropped its model, so that only gradwatch keeps it in memory."""

import collections
import gc
import sys
import types
from collections.abc import Sequence

_CONTAINERS = (dict, list, tuple, set, collections.deque, types.CellType, types.MethodType)


def _is_ours(value: object) -> bool:
    owner = value if type(value) is types.FunctionType else type(value)
    return str(owner.__module__).startswith(("gradwatch.", "functools", "contextlib"))


def are_held_only_by(holder: object, targets: Sequence[object]) -> bool:
    """Whether every reference to the targets comes from another target, or from gradwatch's objects
    below `holder`. A reference that cannot be traced counts as the script's."""
    traced = dict.fromkeys(map(id, targets), 0)
    queue, seen = [holder], {id(holder)}
    while queue:
        for each in _referents_of(queue.pop()):
            if id(each) in traced:
                traced[id(each)] += 1
            if id(each) not in seen and (
                id(each) in traced or issubclass(type(each), _CONTAINERS) or _is_ours(each)
            ):
                seen.add(id(each))
                queue.append(each)
    each = None
    # The two others are in `targets`, and in the call that counts.
    return all(
        count <= traced[key] + 2
        for key, count in zip(map(id, targets), map(sys.getrefcount, targets), strict=True)
    )


def _referents_of(value: object) -> Sequence[object]:
    """A function's globals are everybody's."""
    if type(value) is types.FunctionType:
        return value.__closure__ or ()
    return gc.get_referents(value)
