"""The incidents that the daemon has told this rank of, and the user's callback for them."""

import collections
import dataclasses
import json
import threading
from collections.abc import Callable, Iterable

import torch

from gradwatch._log import describe, warn
from gradwatch._model import devices
from gradwatch._record import Record

_SEVERITIES = ("info", "warning", "critical")
_MOST_INCIDENTS = 10_000
_MOST_WAITING = 100
_MOST_COMPLAINTS = 3
_PATIENCE = 5.0  # Seconds.


@dataclasses.dataclass(frozen=True)
class _News:
    incident: Record
    stops: bool
    pending: bool


class Inbox:
    def __init__(self, stop_on: str | None) -> None:
        self._least = _SEVERITIES.index(stop_on) if stop_on else len(_SEVERITIES)
        self._news: dict[str, _News] = {}
        self.reason_to_stop: Record | None = None

    def read(self, mail: Iterable[tuple[bytes, bool, bool]]) -> list[Record]:
        """Returns the warnings and critical incidents that are new, or have become worse."""
        fresh = []
        for text, *flags in mail:
            news = _News(json.loads(text, object_hook=Record), *flags)
            known = self._news.get(news.incident.id)
            if known is None and len(self._news) == _MOST_INCIDENTS:
                del self._news[next(iter(self._news))]
            self._news[news.incident.id] = news
            severity = _SEVERITIES.index(news.incident.severity)
            if severity > (_SEVERITIES.index(known.incident.severity) if known else 0):
                fresh.append(news.incident)
            if news.stops and severity >= self._least:
                self.reason_to_stop = self.reason_to_stop or news.incident
        return fresh

    @property
    def incidents(self) -> list[Record]:
        return [news.incident for news in self._news.values()]

    def in_doubt(self) -> bool:
        """Whether a spike is under way, which may yet prove to have harmed the weights."""
        return any(news.pending for news in self._news.values())


class Callback:
    """Runs the user's function on a thread, so that the step can go on if it hangs."""

    def __init__(self, function: Callable[[Record], object], device: torch.device) -> None:
        self._function = function
        self._device = device
        self._waiting: collections.deque[Record] = collections.deque(maxlen=_MOST_WAITING)
        self._thread: threading.Thread | None = None
        self._complaints = 0

    def call(self, incidents: list[Record]) -> None:
        self._waiting.extend(incidents)
        if not self._waiting or (self._thread is not None and self._thread.is_alive()):
            return
        try:
            self._thread = threading.Thread(target=self._run, name="on_incident", daemon=True)
            self._thread.start()
        except RuntimeError:  # Python starts no thread once it is exiting.
            self._run()
            return
        self._thread.join(_PATIENCE)
        if self._thread.is_alive():
            self._complain(f"has not returned in {_PATIENCE:g} s")

    def _run(self) -> None:
        while self._waiting:
            try:
                if devices.is_gpu(self._device):
                    torch.cuda.set_device(self._device)
                self._function(self._waiting.popleft())
            except BaseException as error:
                self._complain(f"raised {describe(error)}")

    def _complain(self, what: str) -> None:
        self._complaints += 1
        if self._complaints <= _MOST_COMPLAINTS:
            warn(f"on_incident {what}. Training goes on; to end it, use stop_on.")
