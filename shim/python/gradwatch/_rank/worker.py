"""A thread for a function of the user's, so that the job goes on if that function hangs."""

import threading
from collections.abc import Callable

_POLL = 0.05  # Seconds.


class Worker:
    """Calls `work` again and again. `work` does whatever is waiting, and must not raise."""

    def __init__(self, name: str, work: Callable[[], None]) -> None:
        self._work = work
        self._changed = threading.Condition()
        self._asked = self._done = 0
        self._ending = False
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def _run(self) -> None:
        ending = False
        while not ending:
            with self._changed:
                self._changed.wait_for(lambda: self._asked > self._done, _POLL)
                asked, ending = self._asked, self._ending
            self._work()
            with self._changed:
                self._done = asked
                self._changed.notify_all()

    @property
    def is_behind(self) -> bool:
        return self._asked > self._done

    def finish(self, patience: float, *, last: bool = False) -> bool:
        """Waits up to `patience` seconds for the pending work. Returns whether it is done."""
        with self._changed:
            self._asked, self._ending = self._asked + 1, last
            self._changed.notify_all()
            is_inside = self._thread is threading.current_thread()
            return is_inside or self._changed.wait_for(lambda: not self.is_behind, patience)
