"""JSON objects that can also be read by attribute."""

from typing import Any


class Record(dict[str, Any]):
    """A dict whose keys are also attributes: `incident.origin.rank`."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None
