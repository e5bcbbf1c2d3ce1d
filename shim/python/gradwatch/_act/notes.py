"""The user's notes on a step, as the text that travels with it."""

from typing import Any

from gradwatch import _core

# The daemon gets MAX_NOTE_BYTES of a step's notes. The shim holds more, to pick the sample's.
MOST_NOTES = 256
_MOST_ITEMS = 4096


def texts_of(value: Any) -> tuple[list[str], int | None]:
    """The items, and how many there are if it is a list."""
    if hasattr(value, "tolist"):
        is_list = getattr(value, "ndim", 0) > 0
        length = len(value) if is_list else None
        if is_list and value.ndim > 1:  # A batch for `capture`, which would not fit.
            return [f"<{' x '.join(map(str, value.shape))}>"], None
        items = value[:_MOST_ITEMS].tolist() if is_list else [value.tolist()]
    elif isinstance(value, (list, tuple, range)):
        length, items = len(value), value[:_MOST_ITEMS]
    else:
        length, items = None, [value]
    return [str(item)[: _core.MAX_NOTE_BYTES] for item in items], length
